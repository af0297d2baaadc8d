import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from rehearse.storage.run_directory import create_version_directory
from run_files import TEMPLATE


@pytest.mark.model_report
def test_run_leaves_its_records(fit):
    run = fit(*TEMPLATE, "--trainer.max_steps=23")
    assert run.path == Path("logs/BoringModel/version_0").absolute()
    names = {path.name.split(".out.")[0] for path in run.path.glob("[!.]*")}
    assert names == {
        "config.yaml",
        "run.json",
        "training_metrics.csv",
        "validation_metrics.csv",
        "events",
        "model.txt",
        "FLOPs.yaml",
        "git.out",
        "checkpoints",
    }
    assert [row["step"] for row in run.rows] == [1, 10, 20, 23]
    for tag, column in (("train/loss", "loss"), ("train/grad_norm", "grad_norm"), ("lr-Adam", "learning_rate")):
        assert run.events(tag) == [(row["step"], pytest.approx(row[column])) for row in run.rows]
    assert [step for step, _ in run.events("val/loss")] == [6, 12, 18, 23]
    expected = {
        "status": "finished",
        "step": 23,
        "target_steps": 23,
        "parameters": 82,
        "final_loss": run.rows[-1]["loss"],
    }
    assert run.record.items() >= expected.items()
    assert run.record["started_at"] <= run.record["ended_at"]
    assert run.record["data"]["training_samples"] == 12


def test_saved_config_repeats_run(fit):
    first = fit(*TEMPLATE, "--trainer.max_steps=5", "--seed_everything=true")
    second = fit("--config", first.path / "config.yaml")
    assert second.path.name == "version_1"
    torch.testing.assert_close(first.checkpoint["state_dict"], second.checkpoint["state_dict"], rtol=0, atol=0)


def test_other_checkpoints_and_init_from_open_new_directory(fit, run_cli_ok):
    first = fit(*TEMPLATE, "--trainer.max_epochs=1", "--trainer.default_root_dir=elsewhere")
    before = first.record
    second = fit("--ckpt_path", first.best, "--trainer.max_epochs=2")
    assert second.path == first.path.with_name("version_1")
    assert second.record["step"] == 12
    result = run_cli_ok("fit", *TEMPLATE, "--init_from", first.last, "--trainer.max_steps=1", "--model.lr=1e-30")
    assert result.run.record["step"] == 1
    assert "2 of 2 tensors" in result.output
    torch.testing.assert_close(result.run.checkpoint["state_dict"], first.checkpoint["state_dict"])
    assert first.record == before


def test_evaluations_go_under_checkpoints_epoch_without_events(fit, run_cli_ok):
    run = fit(*TEMPLATE, "--trainer.max_epochs=2")
    for command in ("test", "validate", "predict"):
        run_cli_ok(command, "--ckpt_path", run.last)
    assert sorted(os.listdir(run.path / "epoch1")) == ["version_0", "version_1", "version_2"]  # noqa: PTH208
    assert not list(run.path.glob("epoch1/**/events*"))
    assert len(list(run.path.parent.iterdir())) == 1
    assert run.results["loss"] == pytest.approx(run.events("val/loss")[-1][1])
    run_cli_ok("test", "--ckpt_path", shutil.copy(run.last, "alone.ckpt"))
    assert Path("logs/BoringModel/version_1/epoch1/version_0/results.json").exists()


def test_simultaneous_claims_get_different_directories(tmp_path):
    (tmp_path / "version_3").mkdir()
    with ThreadPoolExecutor(16) as pool:
        claimed = set(pool.map(create_version_directory, [tmp_path] * 64))
    assert claimed == {tmp_path / f"version_{number}" for number in range(4, 68)}


def test_log_gets_plain_lines_with_speed_and_time_left(run_cli_ok, monkeypatch):
    monkeypatch.setattr("rehearse.callbacks.progress.LOG_INTERVAL_SECONDS", 0)
    text = run_cli_ok("fit", *TEMPLATE, "--trainer.max_steps=8").output
    assert "\x1b" not in text
    assert "\r" not in text
    (line,) = (line for line in text.splitlines() if "step 5/8" in line)
    assert "step/s" in line
    assert " left" in line
    assert "Validation at step 6: val/loss" in text


def test_fast_dev_run_writes_nothing(run_cli_ok):
    run_cli_ok("fit", *TEMPLATE, "--trainer.fast_dev_run=true")
    assert not Path("logs").exists()
