import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import Trainer

from rehearse.callbacks.gradients import GradientGuard, compute_total_norm
from rehearse.datamodules.boring import BoringData
from rehearse.errors import UserError
from run_files import NOISY, TEMPLATE


@pytest.mark.parametrize(
    ("fault", "precision"),
    [("loss", "32-true"), ("gradient", "32-true"), ("gradient", "bf16-mixed"), ("loss", "16-mixed")],
)
def test_non_finite_step_fails_run_before_any_checkpoint(run_cli, monkeypatch, fault, precision):
    monkeypatch.setenv("PROBE_FAULT", f"{fault}@6")
    result = run_cli("fit", *NOISY, "--checkpoint.every_n_steps=1", f"--trainer.precision={precision}")
    assert result.exit_code == 1
    assert f"The {fault} is non-finite (NaN or infinite) at step 6" in result.output
    assert (result.run.record["status"], result.run.checkpoint["global_step"]) == ("failed", 5)
    assert all(value.isfinite().all() for value in result.run.checkpoint["state_dict"].values())


def test_update_that_overflows_is_not_saved(run_cli):
    result = run_cli("fit", *TEMPLATE, "--model.lr=1e39", "--checkpoint.every_n_steps=1")
    assert (result.run.record["status"], result.run.checkpoint["global_step"]) == ("failed", 0)


def test_step_that_fp16_scaler_skips_is_no_failure(fit, monkeypatch):
    monkeypatch.setenv("PROBE_FAULT", "gradient@6")
    run = fit(*NOISY, "--trainer.precision=16-mixed")
    assert run.record["status"] == "finished"
    assert not math.isfinite(run.rows[5]["grad_norm"])
    assert run.checkpoint["optimizer_states"][0]["state"][0]["step"] < 16
    assert all(value.isfinite().all() for value in run.checkpoint["state_dict"].values())


def test_skipping_on_device_spares_weights_until_host_looks():
    gradients = GradientGuard()
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.AdamW([weight], fused=True)
    history = []
    for step, value in enumerate([1.0, math.nan, 1.0], 1):
        weight.grad = torch.full((2,), value)
        gradients.skip_on_device(optimizer, weight.grad.norm(), step)
        optimizer.step()
        history.append(weight.tolist())
    assert history[0] == history[1] == history[2] != [0, 0]
    with pytest.raises(UserError, match="at step 2"):
        gradients.require_finite(Trainer(logger=False))


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 2e-2)])
def test_update_and_log_match_plain_clipped_loop(fit, precision, tolerance):
    flags = ["--data.batch_size=6", "--trainer.accumulate_grad_batches=2", "--trainer.log_every_n_steps=1"]
    run = fit(
        *TEMPLATE,
        *flags,
        "--trainer.gradient_clip_val=0.5",
        "--trainer.max_steps=3",
        f"--trainer.precision={precision}",
    )
    torch.manual_seed(2)
    network = torch.nn.Conv1d(8, 2, 5, padding="same")
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, eps=1e-8 if precision == "32-true" else 1e-4)
    samples = BoringData(size=12, length=64).samples("train")
    signals, targets = map(torch.stack, zip(*(samples[index] for index in range(12)), strict=True))
    for row in run.rows:
        optimizer.zero_grad()
        loss = F.mse_loss(network(signals), targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        assert norm > 0.5
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=tolerance)
    moment = run.checkpoint["optimizer_states"][0]["state"][0]["exp_avg"]
    torch.testing.assert_close(moment, optimizer.state[network.weight]["exp_avg"], rtol=tolerance, atol=tolerance / 100)


def test_gradient_norm_works_on_mps():
    with torch._subclasses.FakeTensorMode():
        assert compute_total_norm([torch.empty(3, device="mps"), torch.empty(2, 2, device="mps")]).is_mps
