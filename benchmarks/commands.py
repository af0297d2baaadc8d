"""Seconds and peak memory of each subcommand, each in a new process, with an empty frame cache at the start.

Training takes one step, and scoring one batch. So this shows what a command costs before and after its real work.

    python benchmarks/commands.py --config configs/act.yaml --data.root DATASET
    python benchmarks/commands.py --config configs/lanes.yaml --data.root DATASET --predict=--data.source=PICTURE
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(argv, directory):
    log = directory / "log.txt"
    started = time.perf_counter()
    with log.open("w") as output:
        environment = os.environ | {"XDG_CACHE_HOME": str(directory)}
        command = [sys.executable, "-m", "rehearse", *map(str, argv)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    result = log.read_text().splitlines()[-1] if status else f"{usage.ru_maxrss / 2**20:.1f} GB"
    print(f"{argv[0]:9}{time.perf_counter() - started:6.1f} s  {result}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--predict", action="append", default=[], help="a flag for `predict`; the rest go to `fit`")
    options, flags = parser.parse_known_args()
    brief = [f"--trainer.limit_{stage}_batches=1" for stage in ("val", "test", "predict")]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        own = [
            "--trainer.max_steps=1",
            "--exp_name=notag",
            f"--trainer.default_root_dir={directory / 'logs'}",
        ]
        measure(["fit", *flags, *own, *brief], directory)
        (run,) = directory.glob("logs/*/version_0")
        for argv in (["validate"], ["test"], ["predict", *options.predict]):
            measure([*argv, f"--ckpt_path={run}", *brief], directory)
        measure(
            ["export", f"--ckpt_path={run}", "--format=onnx", f"--output={directory / 'onnx'}"],
            directory,
        )


if __name__ == "__main__":
    main()
