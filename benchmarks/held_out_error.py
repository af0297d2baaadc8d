"""How soon `act_fast.yaml` reaches the held-out error that `act.yaml` has after an hour, with each episode held out.

Each clock is the wall clock of the whole command, with its validations. Errors are in the robot's units.

    python benchmarks/held_out_error.py --root DATASET --episodes 0 1 2 [--minutes 60]
"""

import argparse
import csv
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from act_runs import build_fit_command, run_training


def train_for(minutes, config, flags):
    """Return the (seconds, metrics) of each validation."""
    with tempfile.TemporaryDirectory() as directory:
        flags = [*flags, f"--trainer.max_time={{seconds: {round(60 * minutes)}}}"]
        start_time = run_training(build_fit_command(config, directory, flags), Path(directory, "log.txt"))
        (path,) = Path(directory).rglob("validation_metrics.csv")
        events = EventAccumulator(str(path.parent)).Reload().Scalars("val/mae")
        rows = csv.DictReader(path.read_text().splitlines())
        return [(event.wall_time - start_time, row) for event, row in zip(events, rows, strict=True)]


def describe_validation(seconds, row):
    return f"{float(row['val/mae']):.4f} after {seconds:.0f} s and {row['step']} steps"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--episodes", type=int, nargs="+", required=True, help="to hold out, one at a time")
    parser.add_argument("--minutes", type=float, default=60, help="for act.yaml")
    parser.add_argument("--fast-minutes", type=float, default=6, help="for act_fast.yaml")
    parser.add_argument("--frames", type=int, default=24, help="that each validation evaluates")
    parser.add_argument("--validate-every", type=int, default=20, help="steps of act_fast.yaml")
    options = parser.parse_args()
    for episode in options.episodes:
        flags = [
            f"--data.root={options.root}",
            f"--data.val_episodes={episode}",
            f"--data.val_samples={options.frames}",
        ]
        reference_seconds, reference = train_for(options.minutes, "act", flags)[-1]
        print(f"Episode {episode}: holding still has {float(reference['val/hold_still_mae']):.4f}")
        print(f"  act.yaml: {describe_validation(reference_seconds, reference)}", flush=True)
        flags += [f"--trainer.val_check_interval={options.validate_every}", "--trainer.check_val_every_n_epoch=null"]
        for seconds, row in train_for(options.fast_minutes, "act_fast", flags):
            is_as_low = float(row["val/mae"]) <= float(reference["val/mae"])
            speedup = f", as low {reference_seconds / seconds:.1f} times sooner" if is_as_low else ""
            print(f"  act_fast.yaml: {describe_validation(seconds, row)}{speedup}", flush=True)


if __name__ == "__main__":
    main()
