"""Recording an expert's episodes as a LeRobot v3.0 dataset."""

import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from rehearse.core.console import print_info, track_progress
from rehearse.core.files import write_json
from rehearse.datamodules.lerobot.features import ACTION, STATE
from rehearse.simulation.aloha import (
    CAMERA,
    CONTROL_FPS,
    SUCCESS_REWARD,
    Camera,
    Scene,
    SimulatedEpisode,
    import_gym_aloha,
)
from rehearse.simulation.experts import plan_expert_actions
from rehearse.simulation.interface import SIMULATION_CONFIG_FILENAME, SimulationConfig

FIRST_SEED = 2_000_000  # far from those of tests and of validation
MAX_THREADS = 4  # more would only wait for the writer
INSTRUCTIONS = {"transfer_cube": "Pass the cube from the right arm to the left.", "insertion": "Insert the peg."}

type EpisodeFrames = list[dict[str, Any]]


def record_demonstrations(simulation: SimulationConfig, episodes: int, directory: Path) -> None:
    """Write the first `episodes` in which the expert succeeds."""
    joints = {"dtype": "float32", "shape": (14,), "names": import_gym_aloha().constants.JOINTS}
    # Lossless images, so that the policy is tested on exactly the pixels that it learned from.
    image = {
        "dtype": "image",
        "shape": (simulation.height, simulation.width, 3),
        "names": ["height", "width", "channels"],
    }

    from datasets import disable_progress_bars
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    disable_progress_bars()
    features = {STATE: joints, ACTION: joints, CAMERA: image}
    dataset = LeRobotDataset.create(
        "local/demonstrations", simulation.fps, features, directory, "aloha", use_videos=False
    )
    with (
        closing(generate_demonstrations(simulation)) as successes,
        track_progress("Recording demonstrations", episodes) as advance,
    ):
        for seed, frames in islice(successes, episodes):  # noqa: B007
            for frame in frames:
                dataset.add_frame(frame | {"task": INSTRUCTIONS[simulation.task]})
            dataset.save_episode()
            advance(1)
    dataset.finalize()
    write_json(directory / "meta" / SIMULATION_CONFIG_FILENAME, simulation._asdict())
    print_info(f"The expert succeeded in {episodes} of {seed - FIRST_SEED + 1} attempts.")


def generate_demonstrations(simulation: SimulationConfig) -> Generator[tuple[int, EpisodeFrames]]:
    """Yield the seed and the frames of the expert's successes, in seed order. MuJoCo releases the GIL."""
    thread_count = min(MAX_THREADS, os.cpu_count() or 1)
    with ExitStack() as stack:
        recorders = [stack.enter_context(closing(_ThreadRecorder(simulation))) for _ in range(thread_count)]
        pending = deque(recorder.submit(FIRST_SEED + index) for index, recorder in enumerate(recorders))
        for seed, recorder in zip(count(FIRST_SEED), cycle(recorders)):
            pending.append(recorder.submit(seed + thread_count))
            if frames := pending.popleft().result():
                yield seed, frames


class _ThreadRecorder:
    """Records attempts on a thread of its own, since a renderer must be used and closed by the thread that made it."""

    def __init__(self, simulation: SimulationConfig) -> None:
        self.simulation = simulation
        self.scene = Scene(simulation.task)
        self.executor = ThreadPoolExecutor(1)
        self.camera = self.executor.submit(
            Camera, self.scene, simulation.height, simulation.width, simulation.plain
        ).result()

    def submit(self, seed: int) -> Future[EpisodeFrames | None]:
        return self.executor.submit(self._record_attempt, seed)

    def close(self) -> None:
        self.executor.submit(self.camera.close)
        self.executor.shutdown()

    def _record_attempt(self, seed: int) -> EpisodeFrames | None:
        """Return the frames, or None if the expert fails."""
        episode = SimulatedEpisode(self.scene, seed)
        frames = []
        for action in plan_expert_actions(self.scene, episode, self.simulation.fps).astype(np.float32):
            state = episode.joints.astype(np.float32)
            frames.append({STATE: state, CAMERA: self.camera.render(episode.physics), ACTION: action})
            for _ in range(CONTROL_FPS // self.simulation.fps):
                episode.step(action)
        return frames if SUCCESS_REWARD in episode.rewards else None
