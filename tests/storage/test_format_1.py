"""Runs that release 0.1.0 stored. The archives are never regenerated: they stand for what users have on disk.

Each holds a generated dataset, a run directory, and that release's test results and next three training losses.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from rehearse.datamodules.lanes.augmentation import Augmentation
from run_files import PROJECT, RunDirectoryReader

DATA_FLAGS = {
    "act": "--data.root=data",
    "act_joined": "--data.root=data",
    "lanes": "--data.root=data",
    "poetry": "--data.path=data/poems.json",
}


def extract_run(name):
    with tarfile.open(PROJECT / "tests/support/format-1" / f"{name}.tar.xz") as archive:
        archive.extractall()
    return RunDirectoryReader(Path("run").absolute()), json.loads(Path("expected.json").read_text())


def assert_contains(actual, expected):
    """Every entry of `expected` is in `actual`, with floats compared up to another CPU's rounding."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif not isinstance(expected, float):
        assert actual == expected
    else:
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", DATA_FLAGS)
def test_stored_run_gives_same_metrics_and_resumes(name, run_cli_ok, fit, monkeypatch):
    # The recorded lane losses have that release's flip, which mirrored labels about the input's last column.
    apply_to_lane = Augmentation.apply_to_lane
    monkeypatch.setattr(Augmentation, "apply_to_lane", lambda self, lane, _: apply_to_lane(self, lane, self.size[0]))
    run, expected = extract_run(name)
    run_cli_ok("test", "--ckpt_path", run.last, DATA_FLAGS[name])
    assert_contains(run.results, expected["test"])

    final_step = run.record["step"] + 3
    fit("--ckpt_path", run.last, DATA_FLAGS[name], f"--trainer.max_steps={final_step}", "--trainer.log_every_n_steps=1")
    assert [row["loss"] for row in run.rows[-3:]] == pytest.approx(expected["resumed_losses"], rel=2e-2)
    assert run.record["step"] == final_step


def test_stored_poetry_run_resumes_and_fine_tunes_under_shipped_config(fit):
    run, _ = extract_run("poetry")
    flags = ["--config=configs/poetry.yaml", DATA_FLAGS["poetry"], f"--trainer.max_steps={run.record['step'] + 1}"]
    child = fit(*flags, "--init_from", run.last)
    resumed = fit(*flags, "--ckpt_path", run.last)
    weights = [torch.load(result.last, weights_only=True)["state_dict"] for result in (child, resumed)]
    assert weights[0].keys() == weights[1].keys()
    assert not any("meter" in name for name in weights[0])
