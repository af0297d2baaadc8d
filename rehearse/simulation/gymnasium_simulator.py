"""Any Gymnasium environment that follows LeRobot's conventions, as a `Simulator`."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rehearse.core.images import RGBImage
from rehearse.errors import UserError
from rehearse.simulation.interface import VIDEO_FPS, EpisodeResult, Rollout

MAX_BATCH_SIZE = 25
MAX_VIDEO_SIDE = 400
OBSERVATION_KEYS = {"agent_pos": "observation.state", "environment_state": "observation.environment_state"}


def convert_observation(observation: Any) -> dict[str, NDArray[Any]]:
    """Rename as `lerobot-eval` does: agent_pos, environment_state, and pixels as one image or a mapping of cameras."""
    if not isinstance(observation, Mapping):
        return {"observation.state": observation}
    converted = {OBSERVATION_KEYS.get(key, str(key)): value for key, value in observation.items() if key != "pixels"}
    pixels = observation.get("pixels")
    if isinstance(pixels, Mapping):
        converted |= {f"observation.images.{camera}": image for camera, image in pixels.items()}
    elif pixels is not None:
        converted["observation.image"] = pixels
    return converted


class GymnasiumRollout:
    def __init__(self, environment: Any, seed: int) -> None:
        self.environment = environment
        self.seed = seed
        self.observation, _ = environment.reset(seed=seed)
        self.is_running = True
        self.success: bool | None = None  # None until the environment reports on it
        self.rewards: list[float] = []
        self.actions: list[NDArray[Any]] = []

    def observe(self) -> dict[str, NDArray[Any]]:
        return convert_observation(self.observation)

    def step(self, action: NDArray[np.float32]) -> None:
        expected_shape = self.environment.action_space.shape
        if action.shape != expected_shape:
            raise UserError(
                f"The environment takes actions of shape {expected_shape}, and the policy's have {action.shape}. "
                "Check --model.rollout.env_id."
            )
        self.observation, reward, terminated, truncated, info = self.environment.step(action)
        self.actions.append(action)
        self.rewards.append(float(reward))
        if (success := info.get("is_success", info.get("success"))) is not None:
            self.success = bool(self.success or success)
        self.is_running = not (terminated or truncated)

    def finish(self) -> EpisodeResult:
        if self.success is None:
            raise UserError('The environment never set info["is_success"], as LeRobot expects. Set it in its `step`.')
        return EpisodeResult(self.seed, self.success, self.rewards, self.actions)


class GymnasiumSimulator:
    """Runs `gymnasium.make(env_id, **env_kwargs)`. An id of the form "module:Name-v0" imports that module first.

    Args:
        env_id: The environment.
        env_kwargs: Its arguments.
        max_steps: An episode's step limit. By default the one that the environment is registered with.
    """

    rollout_class = GymnasiumRollout

    def __init__(self, env_id: str, env_kwargs: dict[str, Any], max_steps: int | None) -> None:
        self.env_id = env_id
        self.env_kwargs = env_kwargs
        self.max_steps = max_steps
        self.batch_size = MAX_BATCH_SIZE
        with closing(self._make_environment()) as environment:
            self.max_steps = environment.spec.max_episode_steps
            self.can_render = "rgb_array" in environment.metadata.get("render_modes", ())
        if self.max_steps is None:
            raise UserError(f"{env_id} has no step limit, so an episode may never end. Give --model.rollout.max_steps.")
        self.description = f"{env_id}, up to {self.max_steps} steps"
        self.settings: dict[str, Any] = {"env_id": env_id, "env_kwargs": env_kwargs, "max_steps": self.max_steps}

    @contextmanager
    def open(self, keep_traces: bool) -> Iterator[Callable[[int], Rollout]]:
        rollouts: list[GymnasiumRollout] = []  # the latest one of each environment

        def start_rollout(seed: int) -> Rollout:
            finished = next((rollout for rollout in rollouts if not rollout.is_running), None)
            if finished:
                rollouts.remove(finished)
            environment = finished.environment if finished else stack.enter_context(closing(self._make_environment()))
            rollouts.append(self.rollout_class(environment, seed))
            return rollouts[-1]

        with ExitStack() as stack:
            yield start_rollout

    def describe_stage(self, result: EpisodeResult) -> str:
        return "success" if result.success else "failure"

    def render_frames(self, result: EpisodeResult) -> list[RGBImage]:
        """Replay the episode's actions, so that the evaluation itself renders nothing."""
        frames = []
        options = {"render_mode": "rgb_array"} if self.can_render else {}
        with closing(self._make_environment(**options)) as environment:
            stride = max(1, round(environment.metadata.get("render_fps", VIDEO_FPS) / VIDEO_FPS))
            replay = GymnasiumRollout(environment, result.seed)
            for step, action in enumerate(result.trace):
                if not replay.is_running:
                    break
                replay.step(action)
                if step % stride == 0 and (frame := self._get_frame(replay)) is not None:
                    image = Image.fromarray(frame)
                    frames.append(np.asarray(ImageOps.contain(image, (MAX_VIDEO_SIDE, MAX_VIDEO_SIDE))))
        # A video of an environment that its seed does not determine would show another episode.
        is_faithful = len(replay.rewards) == len(result.rewards) and np.allclose(replay.rewards, result.rewards)
        return frames if is_faithful else []

    def _get_frame(self, rollout: GymnasiumRollout) -> RGBImage | None:
        if self.can_render:
            return rollout.environment.render()
        return next((value for key, value in rollout.observe().items() if key.startswith("observation.image")), None)

    def _make_environment(self, **options: Any) -> Any:
        import gymnasium

        try:
            # LeRobot's environments are registered by the package that their namespace names.
            package, separator, _ = self.env_id.partition("/")
            if separator and self.env_id not in gymnasium.registry and package.isidentifier():
                importlib.import_module(package)
            arguments = self.env_kwargs | options
            return gymnasium.make(self.env_id, self.max_steps, disable_env_checker=True, **arguments)
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise UserError(
                f"Cannot create the environment {self.env_id}: {' '.join(str(error).split())[:300]} Give "
                "--model.rollout.env_id as module:Name-v0, and its arguments as --model.rollout.env_kwargs."
            ) from error
