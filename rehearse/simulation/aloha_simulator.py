"""The ALOHA tasks as a `Simulator`."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rehearse.core.images import RGBImage
from rehearse.simulation.aloha import (
    CAMERA,
    CONTROL_FPS,
    EPISODE_STEPS,
    STAGES,
    SUCCESS_REWARD,
    Camera,
    Scene,
    SimulatedEpisode,
)
from rehearse.simulation.interface import VIDEO_FPS, EpisodeResult, Rollout, SimulationConfig

MAX_BATCH_PIXELS = 8 * 480 * 640
MAX_BATCH_SIZE = 25
POST_SUCCESS_STEPS = 50  # rendered in videos, but not counted
VIDEO_HEIGHT = 224
VIDEO_WIDTH = 400


class AlohaRollout:
    def __init__(self, episode: SimulatedEpisode, camera: Camera, action_repeat: int, post_success_steps: int) -> None:
        self.episode = episode
        self.camera = camera
        self.action_repeat = action_repeat
        self.post_success_steps = post_success_steps
        self.success_step: int | None = None

    @property
    def is_running(self) -> bool:
        step_limit = EPISODE_STEPS
        if self.success_step is not None:
            step_limit = min(step_limit, self.success_step + self.post_success_steps)
        return len(self.episode.rewards) < step_limit

    def observe(self) -> dict[str, NDArray[Any]]:
        return {"observation.state": self.episode.joints, CAMERA: self.camera.render(self.episode.physics)}

    def step(self, action: NDArray[np.float32]) -> None:
        for _ in range(self.action_repeat):
            if self.is_running:
                self.episode.step(action)
                if self.success_step is None and self.episode.rewards[-1] == SUCCESS_REWARD:
                    self.success_step = len(self.episode.rewards)

    def finish(self) -> EpisodeResult:
        rewards: list[float] = list(self.episode.rewards[: self.success_step])
        return EpisodeResult(self.episode.seed, self.success_step is not None, rewards, self.episode.poses)


class AlohaSimulator:
    def __init__(self, config: SimulationConfig) -> None:
        self.config = config
        self.scene = Scene(config.task)
        self.batch_size = min(MAX_BATCH_SIZE, max(1, MAX_BATCH_PIXELS // (config.height * config.width)))
        self.description = f"{config.task} at {config.fps} actions a second, {config.height}x{config.width}"
        self.settings = config._asdict()

    @contextmanager
    def open(self, keep_traces: bool) -> Iterator[Callable[[int], Rollout]]:
        config = self.config
        action_repeat = CONTROL_FPS // config.fps
        post_success_steps = POST_SUCCESS_STEPS if keep_traces else 0
        with closing(Camera(self.scene, config.height, config.width, config.plain)) as camera:
            yield lambda seed: AlohaRollout(
                SimulatedEpisode(self.scene, seed), camera, action_repeat, post_success_steps
            )

    def describe_stage(self, result: EpisodeResult) -> str:
        return STAGES[self.config.task][int(max(result.rewards))]

    def render_frames(self, result: EpisodeResult) -> list[RGBImage]:
        import mujoco

        view = mujoco.MjvCamera()
        view.lookat = (0, 0.5, 0.17)
        view.distance = 0.72
        view.azimuth = 90
        view.elevation = -22
        physics = SimulatedEpisode(self.scene, result.seed).physics
        frames = []
        with closing(Camera(self.scene, VIDEO_HEIGHT, VIDEO_WIDTH, plain=True)) as camera:
            for pose in result.trace[:: CONTROL_FPS // VIDEO_FPS]:
                physics.data.qpos[:] = pose
                mujoco.mj_kinematics(self.scene.model, physics.data.ptr)
                frames.append(camera.render(physics, view))
        return frames
