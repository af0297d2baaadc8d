import json

from filelock import FileLock

from run_files import TEMPLATE


def test_runs_shows_only_settings_that_differ(fit, run_cli_ok):
    first = fit(*TEMPLATE, "--trainer.max_steps=1", "--exp_name=[/bold]")
    second = fit(*TEMPLATE, "--trainer.max_steps=1", "--model.lr=1e-5")
    runs = json.loads(run_cli_ok("runs", "--json").output)
    assert [(run["status"], run["differs_in"]) for run in runs] == [
        ("finished", {"model.lr": lr}) for lr in (1e-3, 1e-5)
    ]
    assert "[/bold]" in run_cli_ok("runs").output
    assert "model.lr" not in run_cli_ok("runs", first.path).output

    (first.path / "run.json").write_text(json.dumps(first.record | {"status": "running"}))
    (second.path / "run.json").write_text("{")
    assert [run["status"] for run in json.loads(run_cli_ok("runs", "--json").output)] == ["killed", "unreadable"]
    with FileLock(first.path / ".lock"):
        assert " running " in run_cli_ok("runs").output


def test_runs_sorts_by_test_result(fit, run_cli_ok):
    for lr in (1e-6, 0.05):
        fit(*TEMPLATE, "--trainer.max_steps=6", f"--model.lr={lr}", "--then_test=true")
    header, *lines = run_cli_ok("runs", "--sort=test").output.splitlines()
    assert "Test" in header
    assert ["version_1" in line for line in lines] == [True, False]
