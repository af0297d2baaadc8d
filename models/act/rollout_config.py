"""The settings of closed-loop evaluation, and the simulator that they select."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from rehearse.core.console import print_info, print_warning
from rehearse.core.validation import require_at_most, require_non_negative, require_positive
from rehearse.errors import UserError
from rehearse.simulation.aloha_simulator import AlohaSimulator
from rehearse.simulation.gymnasium_simulator import GymnasiumSimulator
from rehearse.simulation.interface import SimulationConfig, Simulator
from rehearse.simulation.pusht import PushTSimulator

FIRST_VALIDATION_SEED = 1_000_000  # test seeds stay below it, and those of demonstrations are far above
MAX_VIDEO_COUNT = 100


@dataclass(frozen=True)
class RolloutConfig:
    """Closed-loop evaluation in ALOHA, PushT or any Gymnasium environment.

    Args:
        task: A built-in task. By default the one that the training data shows, if any.
        env_id: A Gymnasium environment to use instead, such as my_module:MyTask-v0.
        env_kwargs: Its arguments.
        max_steps: Its step limit. By default the one that it is registered with.
        episodes: How many episodes `test` runs.
        first_seed: The first of their consecutive seeds.
        validation_episodes: How many each validation runs, on other seeds. If any, success chooses the run's policy.
        videos: The most successes, and the most failures, to render.
        compare_checkpoints: Other checkpoints of the same network, or globs, to test on the same seeds.
        compare_n_action_steps: Other values of n_action_steps to test on the same seeds.
    """

    task: Literal["auto", "none", "transfer_cube", "insertion", "pusht"] = "auto"
    env_id: str | None = None
    env_kwargs: dict[str, Any] | None = None
    max_steps: int | None = None
    episodes: int = 50
    first_seed: int = 1000
    validation_episodes: int = 0
    videos: int = 3
    compare_checkpoints: list[str] | None = None
    compare_n_action_steps: list[int] | None = None

    def __post_init__(self) -> None:
        section = "model.rollout"
        require_non_negative(section, episodes=self.episodes, first_seed=self.first_seed, videos=self.videos)
        require_non_negative(section, validation_episodes=self.validation_episodes)
        require_positive(
            section, max_steps=self.max_steps, compare_n_action_steps=min(self.compare_n_action_steps or [1])
        )
        require_at_most(section, FIRST_VALIDATION_SEED, validation_episodes=self.validation_episodes)
        require_at_most(section, MAX_VIDEO_COUNT, videos=self.videos)
        if self.test_seeds.stop > FIRST_VALIDATION_SEED:
            raise UserError(
                f"Seeds from {FIRST_VALIDATION_SEED} up are for validation. Lower --model.rollout.first_seed or "
                "--model.rollout.episodes."
            )

    @property
    def test_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.episodes)

    @property
    def validation_seeds(self) -> range:
        return range(FIRST_VALIDATION_SEED, FIRST_VALIDATION_SEED + self.validation_episodes)

    def prepare_simulator(
        self, simulation: SimulationConfig | None, has_camera: bool, stage: str, trusted_paths: Collection[str]
    ) -> Simulator | None:
        """Return the simulator, if this stage needs one. In `fit`, find out now, not hours later, whether it works."""
        episode_count = self.episodes if stage == "test" else self.validation_episodes
        if stage == "predict" or (stage != "fit" and not episode_count):
            return None
        if simulation is None and self.env_id is None:
            if episode_count and stage == "fit":
                raise UserError(
                    "Rollouts need a simulator. Name the data's task with --model.rollout.task, or a Gymnasium "
                    "environment with --model.rollout.env_id."
                )
            return None
        try:
            simulator = self._build_simulator(simulation, has_camera, trusted_paths)
            with simulator.open(keep_traces=False):
                pass
        except UserError as error:
            if episode_count or self.env_id:
                raise
            print_warning(f"{error} Training continues, but `test` will need it.")
            return None
        print_info(f"Simulator: {simulator.description}")
        return simulator

    def _build_simulator(
        self, simulation: SimulationConfig | None, has_camera: bool, trusted_paths: Collection[str]
    ) -> Simulator:
        if self.env_id is not None:
            if self.env_id not in trusted_paths:
                raise UserError(
                    f"The checkpoint names the environment {self.env_id!r}, which would import code. If you trust it, "
                    "add --trust with that name. To run without it, give --model.rollout.env_id null."
                )
            return GymnasiumSimulator(self.env_id, self.env_kwargs or {}, self.max_steps)
        assert simulation is not None
        if simulation.task == "pusht":
            return PushTSimulator(simulation, has_camera, self.max_steps)
        return AlohaSimulator(simulation)
