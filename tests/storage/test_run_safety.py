"""One policy for each run, and no lost work."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lerobot_data import write_dataset
from rehearse.models.act.module import ACT
from rehearse.models.boring import BoringModel
from run_files import NOISY, TEMPLATE, TINY_ACT, RunDirectoryReader, assert_same_state


@pytest.fixture
def act_flags(tmp_path):
    return [*TINY_ACT, f"--data.root={write_dataset(tmp_path / 'data', cameras=())}", "--model.lr=1e-3"]


def test_export_test_and_record_agree_on_the_policy(act_flags, run_cli_ok, monkeypatch):
    def log_rising_loss(model, split):
        model.action_errors = model.error_metric.finish()
        model.log(f"{split}/loss", float(model.global_step))

    monkeypatch.setattr(ACT, "_log_action_errors", log_rising_loss)
    result = run_cli_ok("fit", *act_flags, "--trainer.val_check_interval=1", "--then_test=true")
    run = result.run
    assert torch.load(run.best)["global_step"] == 1
    assert "Policy: step 2" in result.output
    assert run.record["policy"]["step"] == run.results["step"] == 2
    exported = load_file(run.path / "pretrained_model/model.safetensors")["model.action_head.bias"]
    assert torch.equal(exported, run.checkpoint["state_dict"]["policy.model.action_head.bias"])
    assert json.loads((run.path / "pretrained_model/config.json").read_text())["device"] is None


def test_extending_a_run_keeps_users_files_and_no_stale_export(act_flags, fit, fit_until_sigterm):
    run = fit(*act_flags)
    export = run.path / "pretrained_model"
    (export / ".git").mkdir()
    (export / "README.md").write_text("mine")
    fit_until_sigterm(3, "--ckpt_path", run.path, "--trainer.max_steps=5")
    assert not (export / "model.safetensors").exists()
    fit("--ckpt_path", run.path)
    assert (export / "model.safetensors").exists()
    assert (export / "README.md").read_text() == "mine"
    assert (export / ".git").is_dir()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGHUP])
def test_signal_saves_after_the_pipe_has_closed(start_process, stop_signal):
    process = start_process("fit", *NOISY, "--trainer.max_epochs=-1")
    run = RunDirectoryReader("logs/NoisyModel/version_0")
    run.wait_for_step(3, process)
    process.stdout.close()
    os.killpg(process.pid, stop_signal)
    assert process.wait(60) == 128 + stop_signal
    assert run.record["status"] == "interrupted"
    assert run.checkpoint["global_step"] == len(run.rows)


def test_astral_characters_and_linked_checkpoints_resume_in_place(fit):
    run = fit(*TEMPLATE, "--trainer.max_steps=1", "--exp_name=🤖𠮷", "--trainer.default_root_dir=🤖")
    run.last.parent.symlink_to(run.last.parent.rename(Path("scratch").absolute()))
    assert fit("--ckpt_path", run.last, "--trainer.max_steps=2").path == run.path
    assert fit(*TEMPLATE, "--trainer.max_steps=1", "--init_from", run.path).record["status"] == "finished"


def test_crash_in_the_final_validation_resumes_to_the_same_result(fit, run_cli, monkeypatch):
    flags = [*TEMPLATE, "--data.size=40", "--trainer.max_steps=3", "--checkpoint.every_n_steps=1"]
    with monkeypatch.context() as patch:
        patch.setattr(BoringModel, "validation_step", lambda model, batch: model.global_step and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_cli("fit", *flags)
    run = fit("--ckpt_path=logs/BoringModel/version_0")
    expected = fit(*flags)
    assert_same_state(run, expected)
    assert run.best.exists()
    assert run.ranked == expected.ranked


def test_metric_that_starts_late_is_kept_in_the_csv(fit, monkeypatch):
    training_step = BoringModel.training_step

    def step_with_late_metric(model, batch):
        return {"loss": training_step(model, batch)} | ({"late": torch.tensor(7.0)} if model.global_step else {})

    monkeypatch.setattr(BoringModel, "training_step", step_with_late_metric)
    assert fit(*TEMPLATE, "--trainer.max_steps=2", "--trainer.log_every_n_steps=1").rows[1]["late"] == 7


def test_flag_name_is_not_a_trusted_import_path(fit, run_cli_error):
    run = fit(*TEMPLATE, "--trainer.max_steps=1")
    checkpoint = run.checkpoint
    config = checkpoint["rehearse"]["config"]
    checkpoint["rehearse"]["config"] = config.replace("rehearse.models.boring.BoringModel", "trainer.max_steps")
    torch.save(checkpoint, run.last)
    Path("trainer.py").write_text("open('imported', 'w')")
    assert "--trust" in run_cli_error("fit", "--ckpt_path", run.last, "--trainer.max_steps=4")
    assert not Path("imported").exists()


def test_optimizer_state_follows_the_weights_memory_layout(fit, dataset):
    """ROCm keeps convolution weights contiguous, and other devices keep them channels-last."""
    run = fit(*TINY_ACT, f"--data.root={dataset}", "--trainer.limit_val_batches=0", "--model.backbone_width=64")
    checkpoint = run.checkpoint
    for state in checkpoint["optimizer_states"][0]["state"].values():
        state.update({name: value.contiguous() for name, value in state.items()})
    torch.save(checkpoint, "rocm.ckpt")
    assert_same_state(*(fit("--ckpt_path", path, "--trainer.max_steps=3") for path in ("rocm.ckpt", run.last)))


def test_export_rejects_an_output_that_is_in_use(fit, run_cli_error, monkeypatch, tmp_path):
    run = fit(*TEMPLATE, "--trainer.max_steps=1")
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("notes").write_text("mine")
    argv = ["export", "--ckpt_path", run.path, "--format=onnx"]
    assert "is in use" in run_cli_error(*argv, "--output=~/logs")
    assert "is a file" in run_cli_error(*argv, "--output=notes/export")
