"""gym-pusht's task, with images rendered only when the policy runs inference."""

import os
from typing import Any, override

from numpy.typing import NDArray

from rehearse.simulation.extras import require_extra
from rehearse.simulation.gymnasium_simulator import GymnasiumRollout, GymnasiumSimulator, convert_observation
from rehearse.simulation.interface import EpisodeResult, SimulationConfig

PUSHT_FPS = 10
PUSHT_CAMERA = "observation.image"
PUSHT_ENV_ID = "gym_pusht/PushT-v0"
PUSHT_BATCH_SIZE = 100


class PushTImageRollout(GymnasiumRollout):
    """Steps an environment that observes keypoints, and switches it to pixels for each observation."""

    @override
    def observe(self) -> dict[str, NDArray[Any]]:
        environment = self.environment.unwrapped
        cheap_obs_type = environment.obs_type
        environment.obs_type = "pixels_agent_pos"
        try:
            return convert_observation(environment.get_obs())
        finally:
            environment.obs_type = cheap_obs_type


class PushTSimulator(GymnasiumSimulator):
    def __init__(self, config: SimulationConfig, has_camera: bool, max_steps: int | None = None) -> None:
        require_extra("pusht")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        env_kwargs = {
            "obs_type": "state" if has_camera else "environment_state_agent_pos",
            "observation_height": config.height,
            "observation_width": config.width,
        }
        super().__init__(PUSHT_ENV_ID, env_kwargs, max_steps)
        self.rollout_class = PushTImageRollout if has_camera else GymnasiumRollout
        self.batch_size = PUSHT_BATCH_SIZE
        self.description = f"pusht from {'images' if has_camera else 'keypoints'}, up to {self.max_steps} steps"
        self.settings = config._asdict() | {"max_steps": self.max_steps}

    @override
    def describe_stage(self, result: EpisodeResult) -> str:
        return "covered" if result.success else f"reward {max(result.rewards):.2f}"
