"""ACT's step time, peak memory and time to the first step, beside `lerobot-train` with its best flags.

Both run as users run them, in turn, several times. Rehearse's step includes loading and starts from an empty frame
cache; the peer's is the `step_s` that it logs. A GPU outruns the peer's loader, so its `updt_s`, which leaves loading
out, is shown too.

    python benchmarks/act_step.py --root DATASET [--device cuda --batch-size 32 --steps 600 --log-every 10]
"""

import argparse
import contextlib
import csv
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from rehearse.core.devices import get_device_name, has_native_bf16

SUPPORT = str(Path(__file__).parents[1] / "tests" / "support")
PATCH_PEER = f"import sys; sys.path.append({SUPPORT!r}); import patch_draccus\n"
PEER = PATCH_PEER + "from lerobot.scripts.lerobot_train import main; main()"
WITHOUT_BF16 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


class Measurement(NamedTuple):
    step_seconds: float
    startup_seconds: float
    total_seconds: float
    host_gb: float
    device_gb: float

    def __str__(self):
        return (
            f"{1000 * self.step_seconds:.1f} ms/step, first logged after {self.startup_seconds:.1f} s, last after "
            f"{self.total_seconds:.1f} s, {self.host_gb:.2f} GB of host and {self.device_gb:.2f} GB of device memory"
        )


def get_free_device_bytes():
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


def measure_run(command, directory, read_step_times, row_count):
    """Run until `row_count` steps are logged. Host memory is the peak, and device memory that of the last step."""
    log = directory / "log.txt"
    environment = os.environ | {"XDG_CACHE_HOME": str(directory), "HF_HOME": str(directory / "hub")}
    initial_free_bytes = get_free_device_bytes()
    start_time = time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=directory, stdout=output, stderr=subprocess.STDOUT, env=environment)
    startup_seconds = 0
    peak_bytes = 0
    while len(times := read_step_times(directory)) < row_count:
        if process.poll() is not None:
            sys.exit(log.read_text())
        if not times:
            startup_seconds = time.perf_counter() - start_time
        with contextlib.suppress(psutil.Error):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.2)
    total_seconds = time.perf_counter() - start_time
    device_bytes = initial_free_bytes - get_free_device_bytes()
    for member in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.wait()
    for line in re.findall(r"(?im)^.*training step.*$", log.read_text()):
        print(f"  {line}")
    step_seconds = statistics.median(times[len(times) // 2 :])
    return Measurement(step_seconds, startup_seconds, total_seconds, peak_bytes / 2**30, device_bytes / 2**30)


def read_rehearse_times(directory):
    """Seconds a step, between each two logged steps."""
    ends = [(0, 0.0)]
    for path in directory.glob("logs/*/version_0/training_metrics.csv"):
        ends += [(int(r["step"]), float(r["elapsed_seconds"])) for r in csv.DictReader(path.read_text().splitlines())]
    return [(end - start) / (last - first) for (first, start), (last, end) in itertools.pairwise(ends)]


def read_peer_times(directory, name="step_s"):
    return [float(seconds) for seconds in re.findall(rf"{name}:([\d.]+)", (directory / "log.txt").read_text())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="a LeRobot v3.0 dataset")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=14, help="the second half is timed")
    parser.add_argument("--log-every", type=int, default=1, help="steps; logging makes a GPU wait")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-bf16", action="store_true", help="hold both to AVX2, as on a CPU without bf16")
    parser.add_argument("--peer-flag", action="append", default=[], help="a further flag for lerobot-train")
    parser.add_argument("--flag", action="append", default=[], help="a further flag for Rehearse")
    parser.add_argument("--skip-peer", action="store_true", help="time Rehearse alone")
    options = parser.parse_args()
    bf16 = options.device != "cpu" or (has_native_bf16("cpu") and not options.without_bf16)
    if options.without_bf16:
        os.environ.update(WITHOUT_BF16)
    root = options.root.absolute()
    workers = max(1, psutil.cpu_count() - 2) if options.device != "cpu" else 1
    own_command = [
        sys.executable,
        "-m",
        "rehearse",
        "fit",
        "--config=configs/act.yaml",
        f"--data.root={root}",
        f"--data.batch_size={options.batch_size}",
        f"--trainer.accelerator={options.device}",
        f"--trainer.log_every_n_steps={options.log_every}",
        "--model.pretrained_backbone=null",
        "--exp_name=notag",
        *options.flag,
    ]
    peer_command = [
        sys.executable,
        "-c",
        PEER,
        "--policy.type=act",
        "--dataset.repo_id=local/data",
        f"--dataset.root={root}",
        f"--policy.device={options.device}",
        "--policy.push_to_hub=false",
        "--trackio.enable=false",
        "--policy.pretrained_backbone_weights=null",
        "--save_checkpoint=false",
        f"--log_freq={options.log_every}",
        f"--batch_size={options.batch_size}",
        f"--num_workers={workers}",
        "--policy.optimizer_fused=true",
        "--dataloader_multiprocessing_context=fork",
        *options.peer_flag,
    ]
    if bf16:
        peer_command.append("--accelerator.mixed_precision=bf16")
    programs = {"lerobot-train": (peer_command, read_peer_times), "rehearse": (own_command, read_rehearse_times)}
    if options.skip_peer:
        del programs["lerobot-train"]

    print(f"{get_device_name(torch.device(options.device))}, {psutil.cpu_count()} cores, {'bf16' if bf16 else 'fp32'}")
    step_seconds = {name: [] for name in programs}
    for _, (name, (command, read_times)) in itertools.product(range(options.rounds), programs.items()):
        with tempfile.TemporaryDirectory() as directory:
            result = measure_run(command, Path(directory), read_times, options.steps // options.log_every)
            update_times = read_peer_times(Path(directory), "updt_s")
        step_seconds[name].append(result.step_seconds)
        print(f"{name:14} {result}", flush=True)
        if update_times:
            print(f"  {1000 * statistics.median(update_times[len(update_times) // 2 :]):.1f} ms without loading")
    if not options.skip_peer:
        ratio = statistics.median(step_seconds["lerobot-train"]) / statistics.median(step_seconds["rehearse"])
        print(f"By the medians, Rehearse is {ratio:.2f} times as fast")


if __name__ == "__main__":
    main()
