"""PushT success on validation seeds, with one part of a recipe changed at a time.

python benchmarks/ablation.py --config act_pusht_keypoints --root DATASET --steps 3000 [--only NAME...]
"""

import argparse
import tempfile
import time
from pathlib import Path

from act_runs import build_fit_command, measure_pusht_success, run_training

VARIANTS = {
    "recipe": [],
    "absolute-actions": ["--model.relative_actions=false"],
    "adamw": ["--model.optimizer=adamw"],
    "l1-loss": ["--model.robust_loss_scale=null"],
    "no-ema": ["--ema_decay=null"],
}
IMAGE_VARIANTS = {
    "no-augmentation": ["--model.augmentation.enabled=false"],
    "64-pixels": ["--data.image_size=[64,64]"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", choices=["act_pusht_keypoints", "act_pusht"], required=True)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=VARIANTS | IMAGE_VARIANTS)
    options = parser.parse_args()
    variants = VARIANTS | IMAGE_VARIANTS if options.config == "act_pusht" else VARIANTS
    flags = [f"--data.root={options.root}", f"--trainer.max_steps={options.steps}", "--trainer.limit_val_batches=0"]
    flags.append("--model.rollout.validation_episodes=0")
    for name in options.only or variants:
        with tempfile.TemporaryDirectory() as directory:
            command = build_fit_command(options.config, directory, [*flags, *(VARIANTS | IMAGE_VARIANTS)[name]])
            start_time = run_training(command, Path(directory, "log.txt"))
            seconds = time.time() - start_time
            result = measure_pusht_success(Path(directory, "ACT", "version_0"), options.episodes)
        low, high = result["success_rate_interval"]
        success = f"{result['success_rate']:.1%} ({low:.0%} to {high:.0%})"
        print(f"{name:17} {success}, mean reward {result['mean_reward']:.3f}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
