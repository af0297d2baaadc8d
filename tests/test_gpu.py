"""What only a GPU can show. CUDA and ROCm take the same path."""

import json
from pathlib import Path

import numpy as np
import pytest

import rehearse
from lane_data import TINY_LANES, generate_road_frames, write_roads
from poetry_data import TINY_POETRY, write_poems
from rehearse.models.act.module import ACT
from run_files import NOISY, TEMPLATE, TINY_ACT

pytestmark = pytest.mark.gpu

EVERY_STEP = "--trainer.log_every_n_steps=1"
ON_CPU = "--trainer.accelerator=cpu"


@pytest.fixture(params=["act", "lanes", "poetry", "template"])
def workload(request, dataset):
    """Without dropout or noise, so that devices can be compared."""
    if request.param == "lanes":
        write_roads("roads", "VIL-100", [("train", 40), ("test", 3)])
    return {
        "act": [
            *TINY_ACT,
            f"--data.root={dataset}",
            "--model.dropout=0",
            "--model.use_vae=false",
            "--model.backbone_width=64",
        ],
        "lanes": [*TINY_LANES, "--data.root=roads", "--model.dropout=0"],
        "poetry": [*TINY_POETRY, f"--data.path={write_poems('poems.json')}", "--data.batch_size=4"],
        "template": [*TEMPLATE, "--data.size=40"],
    }[request.param]


def get_losses(run):
    return [row["loss"] for row in run.rows]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_run_starts_as_on_cpu_resumes_and_moves_to_it(workload, precision, fit, fit_until_sigterm, run_cli_ok):
    flags = [*workload, "--trainer.max_steps=4", EVERY_STEP]
    expected = fit(*flags, ON_CPU)
    run = fit_until_sigterm(2, *flags, f"--trainer.precision={precision}")
    fit("--ckpt_path", run.last)
    assert run.record["gpu_name"]
    assert run.record["peak_gpu_memory_gb"] > 0
    assert run.record["status"] == "finished"
    compared = 1 if precision == "16-mixed" else 4  # fp16's scaler skips its first steps
    assert get_losses(run)[:compared] == pytest.approx(get_losses(expected)[:compared], rel=0.05)
    scores = []
    for device in ([], [ON_CPU]):
        run_cli_ok("test", "--ckpt_path", run.last, "--trainer.precision=32-true", *device)
        scores.append(run.results.get("loss", run.results.get("miou")))
    assert scores[0] == pytest.approx(scores[1], rel=0.01, abs=0.01)


def test_host_does_not_wait_between_logged_steps(workload, fit):
    probe = json.dumps({"class_path": "fault_injection.ForbidHostSync", "init_args": {"first": 13, "last": 18}})
    run = fit(*workload, "--trainer.max_steps=40", "--trainer.log_every_n_steps=20", f"--trainer.callbacks+={probe}")
    assert run.record["step"] == 40


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("workload", ["act", "lanes"], indirect=True)
def test_graph_replay_matches_eager_training(workload, fit, accumulation):
    flags = [*workload, "--model.lr=1e-4", "--trainer.max_steps=40", EVERY_STEP]
    flags += [f"--trainer.accumulate_grad_batches={accumulation}", "--trainer.val_check_interval=14"]
    run = fit(*flags)
    assert run.record["step_path"] == "graph"
    assert get_losses(run) == pytest.approx(get_losses(fit(*flags, "--model.compile=false")), rel=0.05)


@pytest.mark.parametrize("workload", ["act"], indirect=True)
def test_failed_capture_continues_eagerly(workload, run_cli_ok, monkeypatch):
    compute_losses = ACT.compute_losses

    def compute_with_host_sync(*args):
        outputs = compute_losses(*args)
        outputs["loss"].item()
        return outputs

    monkeypatch.setattr(ACT, "compute_losses", compute_with_host_sync)
    result = run_cli_ok("fit", *workload, "--model.dropout=0.1", "--trainer.max_steps=40")
    assert "stays on the eager path" in result.output
    assert result.run.record["step"] == 40


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_non_finite_step_reaches_no_checkpoint(run_cli, monkeypatch, fault):
    monkeypatch.setenv("PROBE_FAULT", f"{fault}@6")
    result = run_cli("fit", *NOISY, "--checkpoint.every_n_steps=1", "--trainer.accelerator=cuda")
    assert result.exit_code == 1
    assert "non-finite (NaN or infinite) at step 6" in result.output
    assert (result.run.record["status"], result.run.checkpoint["global_step"]) == ("failed", 5)


def test_running_out_of_memory_names_flags_that_help(run_cli_error):
    wide = {"class_path": "torch.nn.Conv1d", "init_args": {"in_channels": 8, "out_channels": 10**6, "kernel_size": 1}}
    assert "--data.batch_size" in run_cli_error(
        "fit", *TEMPLATE, "--data.length=400000", f"--model.network={json.dumps(wide)}"
    )


def test_lanes_streamed_from_python_equal_cpus(fit):
    write_roads("roads", "VIL-100")
    run = fit(*TINY_LANES, "--data.root=roads")
    detectors = [rehearse.load(run.last, device, bf16=False) for device in ("cuda", "cpu")]
    for image, _ in generate_road_frames(9, 4):
        found, expected = (detector.detect(image) for detector in detectors)
        np.testing.assert_allclose(found.all_difficulties, expected.all_difficulties, atol=0.02)


def test_poems_are_written(fit, run_cli_ok):
    run = fit(*TINY_POETRY, f"--data.path={write_poems('poems.json')}")
    run_cli_ok("predict", "--ckpt_path", run.last, "--data.form=五绝", "--data.count=3")
    assert len(next(run.path.glob("epoch*/*/poems.jsonl")).read_text("utf-8").splitlines()) == 3
    assert len(rehearse.load(run.last, "cuda").write(form="七绝", title="春", count=2)) == 2


def test_ddp_runs_on_gpus_own_backend(workload, start_process):
    process = start_process(
        "fit", *workload, "--trainer.max_steps=24", "--config=configs/ddp.yaml", "--trainer.devices=1"
    )
    assert process.wait(400) == 0, process.communicate()[0]
    assert list(Path("logs").glob("*/version_0/checkpoints/best.ckpt"))
