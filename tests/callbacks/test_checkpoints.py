import os
import resource
import shutil
from pathlib import Path

import pytest
import torch

from run_files import NOISY, PROJECT, TEMPLATE


def test_five_best_best_and_last_are_kept(fit):
    run = fit(*TEMPLATE, "--trainer.max_epochs=7", "--model.lr=0.05")
    fit("--ckpt_path", run.last, "--trainer.max_epochs=9", "--model.lr=3")
    scores = dict(run.events("val/loss"))
    assert len(scores) == 9, "the last must not also be the best"
    assert min(scores, key=scores.get) != 54, "the last must not also be the best"
    kept = {torch.load(run.last.with_name(name))["global_step"]: name for name in run.ranked}
    assert set(kept) == set(sorted(scores, key=scores.get)[:5])
    assert all(name.startswith(f"epoch={step // 6 - 1}-step={step}-val_loss=") for step, name in kept.items())
    assert torch.load(run.best)["global_step"] == min(scores, key=scores.get) == run.record["best_metric"]["step"]
    assert run.checkpoint["global_step"] == 54
    assert len(list(run.last.parent.iterdir())) == 7


def test_best_checkpoint_scores_what_it_was_ranked_by(fit, run_cli_ok):
    flags = ["--trainer.accumulate_grad_batches=2", "--trainer.val_check_interval=3", "--trainer.max_steps=7"]
    run = fit(*TEMPLATE, *flags, "--checkpoint.mode=max")
    run_cli_ok("validate", "--ckpt_path", run.best)
    assert run.results["loss"] == pytest.approx(run.record["best_metric"]["value"], rel=1e-5)
    assert run.results["loss"] == pytest.approx(max(score for _, score in run.events("val/loss")))


@pytest.mark.parametrize(("flag", "saved"), [("every_n_steps=3", 6), ("every_minutes=1e-9", 7)])
def test_saves_come_by_steps_and_by_clock(run_cli, monkeypatch, flag, saved):
    monkeypatch.setenv("PROBE_FAULT", "loss@8")
    run = run_cli("fit", *NOISY, f"--checkpoint.{flag}", "--trainer.limit_val_batches=0").run
    assert run.checkpoint["global_step"] == saved


def test_full_disk_leaves_previous_checkpoint_intact(fit, start_process):
    wide = {"class_path": "torch.nn.Conv1d", "init_args": {"in_channels": 8, "out_channels": 2, "kernel_size": 2001}}
    wide["init_args"]["padding"] = "same"
    run = fit(*TEMPLATE, f"--model.network={wide}", "--trainer.max_steps=2")
    before = run.last.read_bytes()
    process = start_process("fit", "--ckpt_path", run.last, "--trainer.max_steps=4")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
    text = process.communicate(timeout=180)[0]
    assert process.returncode == 1, text
    assert "Traceback" not in text, text
    assert "checkpoints: File too large. The previous checkpoint is intact." in text
    assert run.last.read_bytes() == before
    assert not list(run.last.parent.glob(".*"))
    assert run.record["status"] == "failed"


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize("command", ["fit --ckpt_path", "test --ckpt_path", "fit -c boring.yaml --init_from"])
def test_unusable_files_get_message(fit, run_cli_error, command):
    run = fit(*TEMPLATE, "--trainer.max_steps=1")
    whole = run.last.read_bytes()
    path = Path("odd.ckpt")
    newer = run.checkpoint
    newer["rehearse"]["format_version"] += 1
    faults = {
        "no checkpoint at": lambda: None,
        "is empty": path.touch,
        "truncated": lambda: path.write_bytes(whole[: len(whole) // 2]),
        "corrupt or is not a checkpoint": lambda: Path(shutil.make_archive("odd", "zip", run.path)).replace(path),
        "not written by Rehearse": lambda: torch.save({"state_dict": {}}, path),
        "could run code": lambda: torch.save(run.checkpoint | {"extra": RunsCode()}, path),
        "newer than version 2": lambda: torch.save(newer, path),
    }
    for expected, damage in faults.items():
        damage()
        assert expected in run_cli_error(*command.split(), path)
    assert not Path("code-ran").exists()


def test_state_that_would_not_open_again_is_rejected_at_once(run_cli_error, monkeypatch):
    hook = "rehearse.models.boring.BoringModel.on_save_checkpoint"
    monkeypatch.setattr(hook, lambda self, checkpoint: checkpoint.update(where=Path()))
    assert "pathlib" in run_cli_error("fit", *TEMPLATE)


def test_checkpoint_of_format_1_still_resumes(fit):
    """The file is never regenerated: it stands for what users have stored."""
    run = fit("--ckpt_path", PROJECT / "tests/support/format-1/template.ckpt", "--trainer.max_steps=4")
    uninterrupted = fit(*TEMPLATE, "--trainer.max_steps=4")
    torch.testing.assert_close(run.checkpoint["state_dict"], uninterrupted.checkpoint["state_dict"])
