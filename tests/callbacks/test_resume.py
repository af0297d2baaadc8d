import shutil
from pathlib import Path

import pytest
import torch
import yaml

from lerobot_data import edit_column, make_image, write_video
from run_files import NOISY, TEMPLATE, TINY_ACT, RunDirectoryReader, assert_same_run, assert_same_state

BY_STEP = ["--trainer.val_check_interval=3", "--trainer.check_val_every_n_epoch=null"]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ([], 16),
        (["--data.num_workers=1"], 16),
        (["--trainer.accumulate_grad_batches=2"], 8),
        (["--trainer.accumulate_grad_batches=2", "--data.num_workers=2", *BY_STEP], 8),
        (["--trainer.max_epochs=-1", "--trainer.max_steps=14", *BY_STEP], 14),
        (["--trainer.limit_train_batches=3", "--trainer.check_val_every_n_epoch=2"], 12),
        (["--trainer.max_epochs=2", "--trainer.precision=16-mixed"], 8),
    ],
    ids=["plain", "workers", "accumulation", "all", "by step", "short epochs", "fp16"],
)
def test_stopping_at_every_step_gives_uninterrupted_run(fit, fit_until_sigterm, flags, steps):
    uninterrupted = fit(*NOISY, *flags)
    assert [row["step"] for row in uninterrupted.rows] == list(range(1, steps + 1))
    run = fit_until_sigterm(1, *NOISY, *flags)
    resume = ["--ckpt_path", run.last, "--trust=fault_injection.NoisyModel", "--trust=fault_injection.NoisyData"]
    for step in range(2, steps):
        assert fit_until_sigterm(step, *resume).path == run.path
    assert_same_run(fit(*resume), uninterrupted)


@pytest.mark.parametrize("step", [2, 4, 7])
def test_higher_max_steps_extends_run_exactly(fit, step):
    uninterrupted = fit(*NOISY, "--trainer.max_steps=13")
    assert len({row["learning_rate"] for row in uninterrupted.rows}) > 2
    run = fit(*NOISY, f"--trainer.max_steps={step}")
    assert_same_state(fit(*NOISY, "--ckpt_path", run.last, "--trainer.max_steps=13"), uninterrupted)
    assert [row["loss"] for row in run.rows] == [row["loss"] for row in uninterrupted.rows]


def test_act_resumes_exactly(fit, dataset):
    flags = [*TINY_ACT, "--data.root", dataset, "--trainer.log_every_n_steps=1"]
    uninterrupted = fit(*flags, "--trainer.max_steps=8")
    run = fit(*flags, "--trainer.max_steps=3", "--data.num_workers=1")
    assert_same_state(fit("--ckpt_path", run.last, "--trainer.max_steps=8"), uninterrupted)


def test_steps_after_checkpoint_leave_no_trace(fit, run_cli, monkeypatch):
    uninterrupted = fit(*NOISY)
    monkeypatch.setenv("PROBE_FAULT", "crash@8")
    with pytest.raises(RuntimeError, match="a crash"):
        run_cli("fit", *NOISY)
    monkeypatch.delenv("PROBE_FAULT")
    run = RunDirectoryReader(uninterrupted.path.with_name("version_1"))
    assert (run.record["status"], run.checkpoint["global_step"], len(run.rows)) == ("failed", 4, 7)
    for name in ("training_metrics.csv", "events.out.*"):
        with next(run.path.glob(name)).open("a") as file:
            file.write("1")  # as if a kill had cut a write
    assert_same_run(fit(*NOISY, "--ckpt_path", run.last), uninterrupted)
    times = [row["elapsed_seconds"] for row in run.rows]
    assert times == sorted(times)


def test_skipped_batches_are_not_loaded(fit, fit_until_sigterm, monkeypatch):
    run = fit_until_sigterm(3, *NOISY, "--trainer.max_epochs=1")
    monkeypatch.setenv("PROBE_LOADS", "loads.txt")
    fit(*NOISY, "--ckpt_path", run.last, "--trainer.max_epochs=1")
    assert len(Path("loads.txt").read_text().split()) == 2


def test_moved_directory_resumes_in_place_and_keeps_its_ranking(fit, tmp_path):
    flags = [*TEMPLATE, "--checkpoint.keep_best=2"]
    uninterrupted = fit(*flags, "--trainer.max_epochs=4")
    run = fit(*flags, "--trainer.max_epochs=2")
    moved = RunDirectoryReader(shutil.move(run.path, tmp_path / "搬家 $HOME"))
    assert fit("--ckpt_path", moved.last, "--trainer.max_epochs=4").path == moved.path
    assert_same_state(moved, uninterrupted)
    assert moved.ranked == uninterrupted.ranked
    assert [step for step, _ in moved.events("val/loss")] == [6, 12, 18, 24]
    assert yaml.safe_load((moved.path / "config.yaml").read_text())["trainer"]["max_epochs"] == 2


def test_flags_override_restored_state(fit):
    run = fit(*TEMPLATE, "--trainer.max_steps=4")
    fit("--ckpt_path", run.last, "--trainer.max_steps=8", "--model.lr=0.25", "--trainer.callbacks.patience=77")
    assert [row["learning_rate"] for row in run.rows] == [0.001, 0.001, 0.25]
    assert [state["patience"] for state in run.checkpoint["callbacks"].values() if "patience" in state] == [77]
    fit("--ckpt_path", run.last, "--trainer.max_steps=9")
    assert run.rows[-1]["learning_rate"] == 0.25


def test_larger_batch_continues_from_same_share_of_epoch(fit):
    run = fit(*TEMPLATE, "--trainer.max_steps=4")
    fit("--ckpt_path", run.last, "--trainer.max_steps=-1", "--trainer.max_epochs=2", "--data.batch_size=4")
    assert run.record["step"] == 4 + 1 + 3
    assert run.record["target_steps"] == run.record["step"]


def test_finished_run_says_so(fit, run_cli_error):
    run = fit(*TEMPLATE, "--trainer.max_steps=3")
    assert "reached its target of 3 steps" in run_cli_error("fit", "--ckpt_path", run.last)
    assert run.record["status"] == "finished"
    run = fit(*TEMPLATE, "--trainer.callbacks.patience=1", "--trainer.callbacks.min_delta=9")
    assert run.record["step"] == 12
    assert "stopped early" in run_cli_error("fit", "--ckpt_path", run.last)
    assert fit("--ckpt_path", run.last, "--trainer.callbacks.patience=3").record["step"] == 24


def test_export_that_failed_after_last_step_is_retried(fit, run_cli, dataset, monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("rehearse.models.act.exporting.save_policy", fail)
        run = run_cli("fit", *TINY_ACT, "--data.root", dataset).run
    assert run.record["status"] == "failed"
    fit("--ckpt_path", run.last)
    assert (run.record["status"], run.record["step"], run.record["final_loss"]) == ("finished", 2, run.rows[-1]["loss"])
    assert (run.path / "pretrained_model" / "model.safetensors").exists()


def test_changes_to_template_are_named(fit, run_cli_error):
    resume = ["fit", "--ckpt_path", fit(*TEMPLATE, "--trainer.max_steps=2").last, "--trainer.max_steps=4"]
    assert "data.seed was 2 and is now 3" in run_cli_error(*resume, "--data.seed=3")
    network = '{"class_path": "torch.nn.Conv1d", "init_args": {"in_channels": 8, "out_channels": 2, "kernel_size": 1}}'
    assert "model.network was" in run_cli_error(*resume, "--model.network", network)


def test_network_changed_in_code_is_named(fit, run_cli_error, monkeypatch):
    run = fit(*TEMPLATE, "--trainer.max_steps=2")
    narrower = torch.nn.Conv1d(8, 2, 1)
    monkeypatch.setattr(torch.nn, "Conv1d", lambda *args, **kwargs: narrower)
    assert "network.weight was (2, 8, 5) and is now (2, 8, 1)" in run_cli_error("test", "--ckpt_path", run.last)


def test_changes_to_act_and_its_data_are_named(fit, run_cli_error, dataset):
    run = fit(*TINY_ACT, "--data.root", dataset)
    weights = run.checkpoint["state_dict"]
    resume = ["fit", "--ckpt_path", run.last, "--trainer.max_steps=4"]
    assert "model.n_heads was 2 and is now 4" in run_cli_error(*resume, "--model.n_heads=4")
    assert "episodes was 0-2 and is now 0-1" in run_cli_error(*resume, "--data.episodes=[0,1]")
    assert "observation.images.top was" in run_cli_error(*resume, "--data.camera_keys=[]")
    copy = shutil.copytree(dataset, "copy")
    edit_column(Path(copy, "data/chunk-000/file-000.parquet"), "action", lambda rows: [*rows[:-1], [0.0, 0.0, 0.0]])
    assert "episode 2 was 12 frames" in run_cli_error(*resume, "--data.root", copy)
    write_video(next(dataset.rglob("*.mp4")), [make_image(4, frame) for frame in range(37)])
    assert "episode 0 was" in run_cli_error(*resume)
    assert run.record["status"] == "finished"
    torch.testing.assert_close(run.checkpoint["state_dict"], weights)
