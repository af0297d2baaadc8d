"""What the rollout evaluator needs from a simulator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rehearse.core.images import RGBImage

type Task = Literal["transfer_cube", "insertion", "pusht"]

SIMULATION_CONFIG_FILENAME = "simulation.json"


class SimulationConfig(NamedTuple):
    """How a dataset was recorded, and so how its policy must be run. The defaults are gym-aloha's.

    Attributes:
        task: The simulated task.
        fps: Actions a second.
        height: Of the camera's frames.
        width: Of the camera's frames.
        plain: Whether ALOHA is rendered without shadows and reflections.
    """

    task: Task
    fps: int = 50
    height: int = 480
    width: int = 640
    plain: bool = False


class EpisodeResult(NamedTuple):
    """One finished episode.

    Attributes:
        rewards: One for each control step, up to where the stock environment ends the episode.
        trace: What the simulator needs to render the episode afterwards, if that was asked for.
    """

    seed: int
    success: bool
    rewards: list[float]
    trace: list[NDArray[Any]]


class Rollout(Protocol):
    """One episode in progress."""

    @property
    def is_running(self) -> bool: ...

    def observe(self) -> dict[str, NDArray[Any]]:
        """Return the observation under LeRobot's keys. Images are rendered only when this is called."""

    def step(self, action: NDArray[np.float32]) -> None: ...

    def finish(self) -> EpisodeResult: ...


class Simulator(Protocol):
    """A task whose episodes can run side by side.

    Attributes:
        batch_size: How many episodes should share one inference call.
        description: A line for the log.
        settings: Its entry in results.json.
    """

    batch_size: int
    description: str
    settings: dict[str, Any]

    def open(self, keep_traces: bool) -> AbstractContextManager[Callable[[int], Rollout]]:
        """Acquire renderers, and yield a function that starts an episode from a seed."""

    def describe_stage(self, result: EpisodeResult) -> str:
        """Say how far an episode got."""

    def render_frames(self, result: EpisodeResult) -> list[RGBImage]:
        """Return the frames of an episode with a trace, at `VIDEO_FPS`. Empty if it cannot be rendered."""


VIDEO_FPS = 10
