import subprocess
from pathlib import Path

import pytest

from run_files import TEMPLATE

SHORT = [*TEMPLATE, "--trainer.max_steps=1"]


def git(*argv):
    return subprocess.run(["git", *argv], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """One with no identity configured, which tracks the model's source."""
    monkeypatch.delenv("GIT_DIR")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setattr("rehearse.models.boring.__file__", str(tmp_path / "model.py"))
    git("init", "-b", "work")
    git("config", "user.useConfigOnly", "true")
    for name in ("model.py", "staged.py", "deleted.py"):
        Path(name).write_text("committed\n")
    git("add", ".")

    def commit():
        git("-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Start")

    return commit


def test_tag_names_commit_and_edits_stay_in_local_ref(repository, fit):
    repository()
    Path("staged.py").write_text("staged\n")
    git("add", "staged.py")
    Path("model.py").write_text("edited\n")
    Path("deleted.py").unlink()
    Path("secret.txt").write_text("untracked\n")
    head = git("rev-parse", "HEAD")
    index = Path(".git/index").read_bytes()
    name = "# $(touch ran) `touch ran` --force; 实验"
    run = fit(*SHORT, f"--exp_name={name}")

    assert (git("rev-parse", "HEAD"), Path(".git/index").read_bytes(), git("stash", "list")) == (head, index, "")
    assert git("cat-file", "-t", "BoringModel_v0") == "tag"
    assert git("tag", "--list", "--format=%(contents)") == name
    assert not Path("ran").exists()
    assert git("rev-parse", "BoringModel_v0^{commit}") == head
    assert git("rev-list", "--tags", "--branches") == head
    edits = "refs/rehearse/BoringModel_v0"
    assert git("ls-tree", "--name-only", edits).split() == ["model.py", "staged.py"]
    assert [git("show", f"{edits}:{file}") for file in ("model.py", "staged.py")] == ["edited", "staged"]
    report = (run.path / "git.out").read_text()
    assert all(part in report for part in (f"commit: {head}", "branch: work", " M model.py", edits))
    assert "edited" not in report
    assert run.record["commit"] == head


def test_tags_are_never_moved_and_resume_tags_only_new_code(repository, fit, run_cli_ok):
    repository()
    git("tag", "BoringModel_v0")
    run = fit(*SHORT)
    fit("--ckpt_path", run.last, "--trainer.max_steps=2")
    run_cli_ok("test", "--ckpt_path", run.last)
    assert git("tag").split() == ["BoringModel_v0", "BoringModel_v0-2"]
    assert git("cat-file", "-t", "BoringModel_v0") == "commit"
    Path("model.py").write_text("edited\n")
    fit("--ckpt_path", run.last, "--trainer.max_steps=3")
    assert git("show", git("for-each-ref", "--format=%(refname)", "refs/rehearse") + ":model.py") == "edited"


def test_notag_skips_tag_but_keeps_report(repository, fit):
    repository()
    run = fit(*SHORT, "--exp_name=trial_notag")
    assert git("tag") == ""
    assert git("rev-parse", "HEAD") in (run.path / "git.out").read_text()


@pytest.mark.parametrize("lacking", ["commit", "repository", "git"])
def test_training_continues_without(repository, fit, monkeypatch, lacking):
    if lacking == "repository":
        Path(".git").rename("gone")
    elif lacking == "git":
        monkeypatch.setenv("PATH", "")
    run = fit(*SHORT)
    assert run.record["status"] == "finished"
    assert "no tag: " in (run.path / "git.out").read_text()
