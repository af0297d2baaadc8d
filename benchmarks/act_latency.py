"""The time from one 480x640 observation to a chunk of actions, beside stock LeRobot's `predict_action_chunk`.

Rehearse's includes normalization; LeRobot's leaves its processors out.

    python benchmarks/act_latency.py
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from lerobot.policies.act.modeling_act import ACTPolicy

import rehearse
from act_step import SUPPORT
from rehearse.simulation.aloha import CAMERA
from rollouts import write_untrained_policy


def measure_milliseconds(work):
    times = []
    for _ in range(15):
        start_time = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(times)


def main():
    sys.path.append(SUPPORT)
    import patch_draccus  # noqa: F401

    with tempfile.TemporaryDirectory() as directory:
        directory = write_untrained_policy(Path(directory, "policy"))
        stock = ACTPolicy.from_pretrained(directory)
        batch = {"observation.state": torch.rand(1, 14), CAMERA: torch.rand(1, 3, 480, 640)}
        expected = measure_milliseconds(lambda: stock.predict_action_chunk(batch))
        print(f"LeRobot: {expected:.0f} ms")
        observation = {
            "observation.state": np.zeros(14),
            CAMERA: np.random.randint(256, size=(480, 640, 3), dtype=np.uint8),
        }
        for bf16 in (None, False):
            actor = rehearse.load(directory, bf16=bf16)
            own = measure_milliseconds(lambda actor=actor: actor.act(observation))
            print(f"Rehearse in {'bf16' if actor.bf16 else 'fp32'}: {own:.0f} ms, {expected / own:.1f} times as fast")
            queued = measure_milliseconds(lambda actor=actor: actor.select_action(observation))
            print(f"  a queued action: {queued:.4f} ms")


if __name__ == "__main__":
    main()
