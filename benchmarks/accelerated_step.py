"""Any config's default step beside its eager step (`--model.compile false`), loading included.

python benchmarks/accelerated_step.py --steps 200 --config configs/lanes.yaml --data.root DATASET
"""

import argparse
import sys
import tempfile
from pathlib import Path

from act_step import measure_run, read_rehearse_times

LOG_INTERVAL = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="the second half is timed")
    options, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "rehearse", "fit", *flags, "--exp_name=notag"]
    command += [f"--trainer.log_every_n_steps={LOG_INTERVAL}", "--trainer.limit_val_batches=0"]
    seconds = {}
    for name, extra_flags in {"eager": ["--model.compile=false"], "default": []}.items():
        with tempfile.TemporaryDirectory() as directory:
            result = measure_run(
                command + extra_flags, Path(directory), read_rehearse_times, options.steps // LOG_INTERVAL
            )
        seconds[name] = result.step_seconds
        print(f"{name:8} {result}", flush=True)
    print(f"The default is {seconds['eager'] / seconds['default']:.2f} times as fast")


if __name__ == "__main__":
    main()
