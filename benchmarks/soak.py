"""Kills runs with SIGKILL at random moments, resumes them, and compares the result with an uninterrupted run's.

Every other kill is aimed at a save. The target is raised a little whenever a run reaches it, so kills also land in the
last validation and the export.

    python benchmarks/soak.py [--root DATASET] [--kills 50]
"""

import argparse
import csv
import importlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from rehearse.cli import main as rehearse

COMMON = ["--exp_name=notag", "--trainer.log_every_n_steps=1", "--trainer.max_epochs=-1"]
TEMPLATE = [
    "--config=configs/boring.yaml",
    "--data.size=40",
    "--data.length=8000",
    "--data.num_workers=1",
    "--trainer.callbacks.patience=100000",
    "--checkpoint.every_n_steps=7",
]
SMALL_ACT = [
    "--config=configs/act.yaml",
    "--model.pretrained_backbone=null",
    "--model.chunk_size=10",
    "--model.dim_model=32",
    "--model.dim_feedforward=64",
    "--model.n_encoder_layers=1",
    "--model.n_vae_encoder_layers=1",
    "--data.batch_size=1",
    "--data.val_samples=2",
    "--trainer.val_check_interval=20",
    "--checkpoint.every_n_steps=2",
]


def start(argv, log):
    """A fork of this process, which has imported everything, so that kills land in the run and not in imports."""

    def work():
        sys.stdout = sys.stderr = log.open("a")
        rehearse(["fit", *map(str, argv)])

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def soak(flags, kills, stride, directory):
    log = directory / "log.txt"
    root = directory / "killed"
    generator = random.Random(0)
    target = stride
    made = 0
    in_saves = 0
    life = None

    def newest():
        return max(root.glob("*/version_*/checkpoints/last.ckpt"), default=None)

    def saving():
        return set(root.glob("*/version_*/checkpoints/.*.partial"))

    while True:
        last = newest()
        finished = last and json.loads((last.parents[1] / "run.json").read_text())["status"] == "finished"
        if finished and json.loads((last.parents[1] / "run.json").read_text())["step"] == target:
            if made == kills:
                break
            target += stride
        argv = ["--ckpt_path", last] if last else [*flags, f"--trainer.default_root_dir={root}"]
        began = time.monotonic()
        process = start([*argv, f"--trainer.max_steps={target}"], log)
        # The first life is left alone, to learn how long one lasts.
        process.join(None if life is None or made == kills else generator.uniform(0, life))
        while made % 2 and process.is_alive() and not saving():
            time.sleep(0.0002)
        if process.is_alive():
            process.kill()
        process.join()
        if process.exitcode not in (0, -signal.SIGKILL):
            sys.exit(log.read_text()[-3000:])
        life = life or time.monotonic() - began
        made += process.exitcode != 0
        in_saves += bool(saving())

    process = start(
        [*flags, f"--trainer.default_root_dir={directory / 'unbroken'}", f"--trainer.max_steps={target}"], log
    )
    process.join()
    (uninterrupted,) = directory.glob("unbroken/*/version_0/checkpoints/last.ckpt")
    torch.testing.assert_close(result(newest()), result(uninterrupted), rtol=0, atol=0)
    return f"{made} kills, {in_saves} of them during a save; identical to the uninterrupted run after {target} steps"


def result(last):
    checkpoint = torch.load(last, weights_only=True)
    rows = csv.DictReader((last.parents[1] / "training_metrics.csv").read_text().splitlines())
    losses = [[int(row["step"]), float(row["loss"]), float(row["learning_rate"])] for row in rows]
    return checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"], losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, help="a LeRobot dataset; without it only the template is run")
    parser.add_argument("--kills", type=int, default=50, help="for each workload")
    parser.add_argument("--only", choices=["template", "act"])
    options = parser.parse_args()
    workloads = {"template": (TEMPLATE, 60), "act": ([*SMALL_ACT, f"--data.root={options.root}"], 9)}
    names = [options.only] if options.only else ["template", "act"] if options.root else ["template"]
    if len(names) > 1:  # comparing tensors starts threads, after which this process must not fork
        sys.exit(max(subprocess.call([sys.executable, *sys.argv, f"--only={name}"]) for name in names))
    for module in (
        "rehearse.cli.lightning_cli",
        *["lerobot.policies.act.modeling_act", "matplotlib.figure"] * (names == ["act"]),
    ):
        importlib.import_module(module)
    flags, stride = workloads[names[0]]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory
        print(f"{names[0]}: {soak([*flags, *COMMON], options.kills, stride, Path(directory))}")


if __name__ == "__main__":
    main()
