"""The `runs` command: one line for each run, with its test results and the settings in which runs differ."""

import argparse
import io
import json
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rehearse.core.config import read_run_config
from rehearse.core.files import READ_ERRORS, is_locked
from rehearse.errors import UserError
from rehearse.storage.run_directory import LOCK_FILENAME, RECORD_FILENAME, RESULTS_FILENAME
from rehearse.storage.run_record import RunRecord, read_run_record

IGNORED_SETTINGS = ("exp_name", "trainer.default_root_dir")
COLUMNS = ("Run", "Status", "Step", "Best", "Test", "Time", "Commit", "Differs in")
# In order of preference. None has the data's units, so they compare across datasets.
HEADLINE_METRICS = ("success_rate", "relative_mae", "f1_50", "nats_per_character", "loss")
DESCENDING_KEYS = ("success_rate", "f1_50", "f1_80", "miou", "mean_reward", "step")
MAX_SEARCH_DEPTH = 3

type Run = dict[str, Any]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rehearse runs", description="List and compare runs.", exit_on_error=False)
    parser.add_argument("directories", nargs="*", type=Path, help="Runs, or their parents. By default logs.")
    parser.add_argument("--trainer.default_root_dir", dest="root", type=Path, help="The same, as `fit` spells it.")
    parser.add_argument(
        "--sort",
        metavar="KEY",
        help="Best first, by test, best, a test metric, a key of run.json, or a setting such as model.lr.",
    )
    parser.add_argument("--reverse", action="store_true", help="Reverse the order.")
    parser.add_argument("--json", action="store_true", help="Print each run.json with `folder`, `test`, `differs_in`.")
    parser.add_argument("--print_config", action="store_true", help="Print these settings and exit.")
    options = parser.parse_args(argv)
    directories = [*options.directories, *filter(None, [options.root])]
    if options.print_config:
        print(yaml.safe_dump({"folders": list(map(str, directories or ["logs"])), "json": options.json}), end="")
        return
    for directory in directories:
        if not directory.is_dir():
            raise UserError(f"There is no directory at {directory}. Give a run's directory, or one that holds runs.")

    runs = [_read_run(directory) for directory in _find_run_directories(directories or [Path("logs")])]
    if options.sort and runs:
        runs = _sort_runs(runs, options.sort)
    if options.reverse:
        runs.reverse()
    _keep_differing_settings(runs)
    if options.json:
        print(json.dumps(runs, indent=2, ensure_ascii=False, default=str))
    elif runs:
        _print_table(runs)
    else:
        print("There are no runs yet. `fit` starts one.")


def _find_run_directories(parents: list[Path]) -> list[Path]:
    patterns = ["*/" * depth + RECORD_FILENAME for depth in range(MAX_SEARCH_DEPTH + 1)]
    directories = {path.parent for parent in parents for pattern in patterns for path in parent.glob(pattern)}
    return sorted(directories, key=lambda path: (path.parent, len(path.name), path.name))


def _read_run(directory: Path) -> Run:
    record = read_run_record(directory)
    settings: dict[str, Any] = {}
    try:
        settings = read_run_config(max(directory.glob("config*.yaml"), key=lambda path: (len(path.name), path.name)))
    except READ_ERRORS:
        record = None
    if record is None:
        return {"folder": str(directory), "status": "unreadable", "test": {}, "differs_in": {}}
    if record.status == "running" and not is_locked(directory / LOCK_FILENAME):
        record.status = "killed"
    return {"folder": str(directory), **record.to_dict(), "test": _read_test(directory, record), "differs_in": settings}


def _read_test(directory: Path, record: RunRecord) -> dict[str, Any]:
    """Return the numbers of the latest test of the run's policy or, failing that, of any of its checkpoints."""
    tests = []
    for path in directory.glob(f"epoch*/version_*/{RESULTS_FILENAME}"):
        with suppress(*READ_ERRORS):
            results = json.loads(path.read_bytes())
            # Format 1 did not record the command, but only a test drew the curves.
            is_test = results.get("command", "test" if any(path.parent.glob("training_curves.*")) else "") == "test"
            if is_test:
                is_policy = record.policy is not None and results["step"] == record.policy.get("step")
                tests.append(((is_policy, path.stat().st_mtime_ns), results))
    if not tests:
        return {}
    _, results = max(tests, key=lambda entry: entry[0])
    return {name: value for name, value in results.items() if isinstance(value, int | float)}


def _get_headline_metric(run: Run) -> tuple[str, float] | None:
    return next(((name, run["test"][name]) for name in HEADLINE_METRICS if name in run["test"]), None)


def _get_sort_value(run: Run, key: str) -> Any:
    """Return a value that sorts ascending from best to worst, or None if the run lacks `key`."""
    name = key
    if key == "test":
        name, value = _get_headline_metric(run) or (key, None)
    elif key == "best":
        best = run.get("best_metric") or {}
        name = str(best.get("name")).removeprefix("val/")
        value = best.get("value")
    else:
        value = (run["differs_in"] | run["test"] | run).get({"time": "seconds", "run": "folder"}.get(key, key))
    if not isinstance(value, int | float):
        return None if value is None else (1, str(value))
    return 0, -value if name in DESCENDING_KEYS else value


def _sort_runs(runs: list[Run], key: str) -> list[Run]:
    sortable = [run for run in runs if _get_sort_value(run, key) is not None]
    if not sortable:
        raise UserError(f"No run has {key}. Give --sort test, best, step, time, a test metric or a setting's name.")
    unsortable = [run for run in runs if _get_sort_value(run, key) is None]
    return sorted(sortable, key=lambda run: _get_sort_value(run, key)) + unsortable


def _keep_differing_settings(runs: list[Run]) -> None:
    """Reduce each run's `differs_in` to the settings that vary among runs of the same model."""
    for model in {run.get("model") for run in runs}:
        group = [run for run in runs if run.get("model") == model]
        names = {name for run in group for name in run["differs_in"]}.difference(IGNORED_SETTINGS)
        varied = {name for name in names if len({repr(run["differs_in"].get(name)) for run in group}) > 1}
        for run in group:
            run["differs_in"] = {name: value for name, value in run["differs_in"].items() if name in varied}


def _format_cells(run: Run) -> list[str]:
    best = run.get("best_metric") or {}
    best_text = f"{best.get('name')} {best['value']:.4g}" if isinstance(best.get("value"), int | float) else ""
    test_text = ""
    if headline := _get_headline_metric(run):
        test_text = f"{headline[0]} {headline[1]:.4g} at step {run['test'].get('step')}"
    seconds = run.get("seconds", 0)
    return [
        f"{run['folder']} {run.get('exp_name', '')}",
        run["status"],
        f"{run.get('step', '?')}/{run.get('target_steps') or '?'}",
        best_text,
        test_text,
        str(timedelta(seconds=round(seconds))) if 0 <= seconds < 1e10 else "",
        (run.get("commit") or "")[:7],
        " ".join(f"{name}={value}" for name, value in run["differs_in"].items()),
    ]


def _print_table(runs: list[Run]) -> None:
    """Lines are cut at the terminal's width, never wrapped. Redirected output keeps everything."""
    table = Table(*COLUMNS, box=None, pad_edge=False)
    for run in runs:
        table.add_row(*(Text(" ".join(cell.split())) for cell in _format_cells(run)))  # as Text, "[" is not markup
    buffer = io.StringIO()
    Console(width=100_000, file=buffer).print(table)
    console = Console()
    for line in buffer.getvalue().splitlines():
        if sys.stdout.isatty():
            console.print(Text(line.rstrip()), no_wrap=True, overflow="ellipsis")
        else:
            print(line.rstrip())
