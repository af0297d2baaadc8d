import pytest
import torch
import torch.nn.functional as F

from rehearse.datamodules.boring import BoringData, hidden_filter
from run_files import TEMPLATE


def test_model_finds_hidden_filter_and_stops_early(fit):
    run = fit(*TEMPLATE, "--data.size=64", "--data.length=256", "--model.lr=0.02")
    torch.testing.assert_close(run.checkpoint["state_dict"]["network.weight"], hidden_filter(2), atol=1e-3, rtol=0)
    assert run.record["status"] == "finished"
    assert run.checkpoint["epoch"] < 15


def test_rate_falls_on_plateau(fit):
    run = fit(*TEMPLATE, "--model.lr=2e-7", "--trainer.log_every_n_steps=6", "--trainer.max_epochs=8")
    assert [row["learning_rate"] for row in run.rows] == pytest.approx([2e-7] * 8 + [2e-8])


@pytest.mark.parametrize(("precision", "eps"), [("bf16-mixed", 1e-8), ("16-mixed", 1e-4)])
def test_under_mixed_precision_scores_and_predictions_are_fp32(fit, run_cli_ok, precision, eps):
    flag = f"--trainer.precision={precision}"
    run = fit(*TEMPLATE, "--trainer.max_steps=3", flag)
    assert run.checkpoint["optimizer_states"][0]["param_groups"][0]["eps"] == eps

    def reference(split):
        samples = BoringData(size=12, length=64).samples(split)
        signals, targets = map(torch.stack, zip(*(samples[index] for index in range(12)), strict=True))
        return F.conv1d(signals, *run.checkpoint["state_dict"].values(), padding=2), targets

    for command, split in (("validate", "val"), ("test", "test")):
        run_cli_ok(command, "--ckpt_path", run.last, flag)
        assert run.results["loss"] == pytest.approx(F.mse_loss(*reference(split)).item(), rel=1e-6)
    run_cli_ok("predict", "--ckpt_path", run.last, flag)
    predictions = torch.cat([torch.load(path) for path in sorted(run.path.glob("epoch0/*/predictions/*.pt"))])
    torch.testing.assert_close(predictions, reference("predict")[0])


def test_splits_share_no_signal():
    data = BoringData(size=5, length=8)
    assert (
        len({data.samples(split)[index][0].sum().item() for split in ("train", "val", "test") for index in range(5)})
        == 15
    )


def test_checkpoints_move_between_compiled_and_uncompiled_runs(fit):
    torch._dynamo.utils.counters.clear()
    plain = fit(*TEMPLATE, "--trainer.max_steps=6")
    assert not torch._dynamo.utils.counters["stats"]
    run = fit(*TEMPLATE, "--trainer.max_steps=2", "--model.compile=true")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    fit("--ckpt_path", run.last, "--trainer.max_steps=4", "--model.compile=false")
    fit("--ckpt_path", run.last, "--trainer.max_steps=6", "--model.compile=true")
    torch.testing.assert_close(run.checkpoint["state_dict"], plain.checkpoint["state_dict"])
