"""Reading what a run wrote, and the flags that make each workload tiny."""

import csv
import json
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

PROJECT = Path(__file__).parents[2]
TEMPLATE = ["--config=configs/boring.yaml", "--data.size=12", "--data.length=64", "--trainer.precision=32-true"]
TWO_PROCESSES = ["--config=configs/ddp.yaml", "--trainer.devices=2", "--trainer.accelerator=cpu"]
NOISY = [f"--config={Path(__file__).with_name('noisy.yaml')}"]
TINY_ACT = [
    "--config=configs/act.yaml",
    "--model.pretrained_backbone=null",
    "--model.backbone_width=4",
    "--model.chunk_size=5",
    "--model.dim_model=16",
    "--model.n_heads=2",
    "--model.dim_feedforward=32",
    "--model.n_encoder_layers=1",
    "--model.latent_dim=4",
    "--model.n_vae_encoder_layers=2",
    "--data.batch_size=4",
    "--trainer.max_steps=2",
    "--trainer.precision=32-true",
]


class RunDirectoryReader:
    def __init__(self, path):
        self.path = Path(path)
        self.last, self.best = (self.path / "checkpoints" / name for name in ("last.ckpt", "best.ckpt"))

    @property
    def record(self):
        return json.loads((self.path / "run.json").read_text())

    @property
    def rows(self):
        path = self.path / "training_metrics.csv"
        lines = path.read_text().splitlines() if path.exists() else []
        return [{name: float(value or "nan") for name, value in row.items()} for row in csv.DictReader(lines)]

    @property
    def checkpoint(self):
        return torch.load(self.last, weights_only=True)

    @property
    def ranked(self):
        return sorted(path.name for path in self.path.glob("checkpoints/epoch*"))

    @property
    def results(self):
        newest = max(self.path.glob("epoch*/version_*/results.json"), key=lambda path: path.stat().st_mtime_ns)
        return json.loads(newest.read_text())

    def events(self, tag):
        """Every (step, value) in the files, with nothing purged."""
        files = sorted(self.path.glob("events.out.*"), key=lambda path: (path.name.split(".")[3], int(path.suffix[1:])))
        events = [event for path in files for event in LegacyEventFileLoader(str(path)).Load()]
        return [(e.step, value.simple_value) for e in events for value in e.summary.value if value.tag == tag]

    def wait_for_step(self, step, process):
        deadline = time.monotonic() + 180
        while len(self.rows) < step:
            assert process.poll() is None, process.communicate()[0]
            assert time.monotonic() < deadline
            time.sleep(0.05)


def assert_same_state(first, second):
    """Bit for bit, in all that decides the next step."""
    first = first.checkpoint
    second = second.checkpoint
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    for actual, expected in zip(first["optimizer_states"], second["optimizer_states"], strict=True):
        torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)
        assert actual["param_groups"] == expected["param_groups"]
    for key in ("lr_schedulers", "global_step", "epoch"):
        assert first[key] == second[key]


def assert_same_run(first, second):
    def get_untimed_rows(run):
        return [{k: v for k, v in row.items() if k not in ("elapsed_seconds", "steps_per_second")} for row in run.rows]

    assert_same_state(first, second)
    assert get_untimed_rows(first) == get_untimed_rows(second)
    assert first.ranked == second.ranked
    validation_tag = "val/loss" if first.events("val/loss") else "val/f1_50"
    for tag in ("train/loss", validation_tag):
        assert first.events(tag)
        assert first.events(tag) == second.events(tag)
