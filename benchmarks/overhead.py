"""What a training step of the template costs in a bare PyTorch loop, in plain Lightning and in Rehearse.

Signals are 16 samples long by default, so that the framework is nearly all that is timed. Plain Lightning has the same
model and data, with no logger, bar or checkpoints; Rehearse has everything on.

    python benchmarks/overhead.py [--length 64000 --steps 300]
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from rehearse.cli import main as rehearse
from rehearse.core.devices import configure_glibc_allocator
from rehearse.datamodules.boring import BoringData
from rehearse.models.boring import BoringModel


def loader(steps, length):
    return DataLoader(BoringData(size=2 * steps, length=length).samples("train"), batch_size=2, shuffle=True)


def bare(steps, length):
    model = BoringModel()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    started = time.perf_counter()
    for batch in loader(steps, length):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()
    return time.perf_counter() - started


def lightning(steps, length):
    off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, **off)
    started = time.perf_counter()
    trainer.fit(BoringModel(), loader(steps, length))
    return time.perf_counter() - started


def whole(steps, length):
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        flags = [f"--data.size={2 * steps}", f"--data.length={length}", f"--trainer.default_root_dir={root}"]
        flags += ["--trainer.max_epochs=1", "--trainer.limit_val_batches=0", "--trainer.accelerator=cpu"]
        rehearse(["fit", "--config=configs/boring.yaml", "--exp_name=notag", *flags])
        return json.loads(next(Path(root).glob("*/*/run.json")).read_text())["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--length", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    configure_glibc_allocator()
    loops = {"Rehearse": whole, "plain Lightning": lightning, "bare PyTorch": bare}
    rounds = [[loop(options.steps, options.length) for loop in loops.values()] for _ in range(options.rounds)]
    for name, seconds in zip(loops, zip(*rounds, strict=True), strict=True):
        print(f"{name:16} {1000 * statistics.median(seconds) / options.steps:.3f} ms a step")


if __name__ == "__main__":
    main()
