"""Seconds an episode of closed-loop testing, beside `lerobot-eval` with the same policy and no videos.

python benchmarks/rollouts.py [--policy FOLDER]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from act_step import PATCH_PEER
from rehearse.datamodules.lerobot.statistics import get_imagenet_statistics
from rehearse.models.act.lerobot_policy import build_policy, save_policy
from rehearse.simulation.aloha import CAMERA

# lerobot-eval has no flag for its videos, and imports the simulator before triton, which crashes with Mesa.
PEER = """
import time
from rehearse.simulation.aloha import import_gym_aloha
import_gym_aloha()
from lerobot.scripts import lerobot_eval
evaluate = lerobot_eval.eval_policy_all
def timed(**settings):
    started = time.perf_counter()
    result = evaluate(**settings | {"max_episodes_rendered": 0})
    print("SECONDS", time.perf_counter() - started)
    return result
lerobot_eval.eval_policy_all = timed
lerobot_eval.main()
"""


def write_untrained_policy(directory):
    """The default model. It never succeeds, so every episode runs its 400 steps."""
    shapes = {"action": [14], "observation.state": [14], CAMERA: [3, 480, 640]}
    features = {
        name: {"keys": [name], "shape": shape, "names": [f"joint{i}" for i in range(14)]}
        for name, shape in shapes.items()
    }
    start = torch.tensor([0, -0.96, 1.16, 0, -0.3, 0, 0.5] * 2)
    statistics = {name: {"mean": start, "std": torch.full((14,), 0.1)} for name in shapes} | {
        CAMERA: get_imagenet_statistics()
    }
    save_policy(directory, build_policy(features), features, statistics)
    return directory


def time_command(command, directory):
    start_time = time.perf_counter()
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - start_time, result.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--policy", type=Path, help="a LeRobot ACT policy for transfer cube; by default an untrained one"
    )
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--peer-episodes", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        policy = options.policy.absolute() if options.policy else write_untrained_policy(Path(directory, "policy"))
        own_command = [sys.executable, "-m", "rehearse", "test", f"--ckpt_path={policy}", "--trainer.accelerator=cpu"]
        own_command += ["--model.rollout.task=transfer_cube", "--model.rollout.videos=0"]
        own = (
            time_command([*own_command, f"--model.rollout.episodes={options.episodes}"], directory)[0]
            / options.episodes
        )
        print(f"rehearse test  {own:.2f} s an episode, start-up included", flush=True)
        peer = [sys.executable, "-c", PATCH_PEER + PEER, f"--policy.path={policy}"]
        peer += ["--policy.device=cpu", "--env.type=aloha"]
        peer += ["--env.task=AlohaTransferCube-v0", f"--eval.n_episodes={options.peer_episodes}", "--eval.batch_size=1"]
        expected = float(time_command(peer, directory)[1].split("SECONDS")[1].split()[0]) / options.peer_episodes
        print(f"lerobot-eval   {expected:.2f} s an episode, start-up left out; {expected / own:.0f} times as long")


if __name__ == "__main__":
    main()
