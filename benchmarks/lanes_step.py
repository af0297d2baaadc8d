"""PHNet's step at the published size (one clip of 16 frames at 384x768), beside the same network in plain fp32.

Both run through the command line, loading included. Plain means PyTorch's standard operators and glibc's defaults.

    python benchmarks/lanes_step.py --root DATASET [--without-bf16]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from act_step import WITHOUT_BF16, measure_run, read_rehearse_times

PLAIN = """
import rehearse.cli, rehearse.cli.hardware
from rehearse.models.kernels.dispatch import use_reference_kernels
rehearse.cli.hardware.configure_glibc_allocator = lambda: None
with use_reference_kernels():
    rehearse.cli.main()
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="a lane dataset")
    parser.add_argument("--steps", type=int, default=4, help="the second half is timed")
    parser.add_argument("--without-bf16", action="store_true", help="hold both to AVX2, as on a CPU without bf16")
    options = parser.parse_args()
    if options.without_bf16:
        os.environ.update(WITHOUT_BF16)
    flags = ["fit", "--config=configs/lanes.yaml", f"--data.root={options.root.absolute()}", "--exp_name=notag"]
    flags += ["--model.pretrained_backbone=null", "--trainer.log_every_n_steps=1", "--trainer.limit_val_batches=0"]
    commands = {
        "default": ["-m", "rehearse", *flags],
        "plain fp32": ["-c", PLAIN, *flags, "--trainer.precision=32-true"],
    }
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as directory:
            result = measure_run([sys.executable, *command], Path(directory), read_rehearse_times, options.steps)
        print(f"{name:11} {result}", flush=True)


if __name__ == "__main__":
    main()
