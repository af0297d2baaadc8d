"""gym-aloha's tasks, stepped without the three cameras that its environment renders at every step."""

import copy
import importlib.util
import os
import sys
import threading
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rehearse.errors import UserError
from rehearse.simulation.extras import require_extra
from rehearse.simulation.interface import Task

type Joints = NDArray[np.float64]  # six angles and a gripper's opening, for the left arm and then the right

CAMERA = "observation.images.top"
CONTROL_FPS = 50
EPISODE_STEPS = 400  # as LeRobot evaluates; gym-aloha's own limit is 300
SUCCESS_REWARD = 4
STAGES = {
    "transfer_cube": ("nothing", "touched", "lifted", "reached the other gripper", "handed over"),
    "insertion": ("nothing", "touched", "lifted", "reached the socket", "inserted"),
}
RENDERING_HINT = "Install OpenGL for a headless machine (`sudo apt install libegl1 libgl1-mesa-dri`), or set MUJOCO_GL."

_object_pose_lock = threading.Lock()  # gym-aloha passes the objects' poses through a global


@cache
def import_gym_aloha() -> Any:
    require_extra("aloha")
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")
    if importlib.util.find_spec("triton"):  # Mesa and triton each carry an LLVM, and crash in the other order
        importlib.import_module("triton")
    try:
        importlib.import_module("gym_aloha.env")
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise UserError(f"The simulator cannot render here ({error}). {RENDERING_HINT}") from error
    return sys.modules["gym_aloha"]


class Scene:
    """A task's model, shared by any number of episodes."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.environment = import_gym_aloha().env.AlohaEnv(task)._env
        self.model = self.environment.physics.model.ptr


class SimulatedEpisode:
    """One episode, in the state that the stock environment would have after the same seed and actions."""

    def __init__(self, scene: Scene, seed: int) -> None:
        gym_aloha = import_gym_aloha()
        self.seed = seed
        self.task = scene.environment.task
        self.substeps = round(scene.environment.control_timestep() / scene.environment.physics.timestep())
        self.physics = scene.environment.physics.copy(share_model=True)
        self.rewards: list[int] = []
        self.poses: list[NDArray[np.float64]] = []  # after each step, to render the episode later
        is_cube_task = scene.task == "transfer_cube"
        objects = gym_aloha.utils.sample_box_pose(seed) if is_cube_task else gym_aloha.utils.sample_insertion_pose(seed)
        with _object_pose_lock, self.physics.reset_context():
            gym_aloha.tasks.sim.BOX_POSE[0] = np.ravel(objects)
            self.task.initialize_episode(self.physics)

    @property
    def joints(self) -> Joints:
        return np.asarray(self.task.get_qpos(self.physics))

    def step(self, action: NDArray[Any]) -> None:
        """Advance one control step."""
        self.task.before_step(action, self.physics)
        self.physics.step(self.substeps)
        self.rewards.append(int(self.task.get_reward(self.physics)))
        self.poses.append(self.physics.data.qpos.copy())


class Camera:
    """Renders a scene, from the thread that made it. Close it after use.

    A `plain` one has no shadows or reflections, and smooths edges by halving a larger image. In software that is
    several times faster than gym-aloha's rendering.
    """

    def __init__(self, scene: Scene, height: int, width: int, plain: bool) -> None:
        import mujoco

        self.scale = 2 if plain else 1
        model = copy.copy(scene.model)
        model.vis.global_.offheight, model.vis.global_.offwidth = size = self.scale * height, self.scale * width
        if plain:
            model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        try:
            self.renderer = mujoco.Renderer(model, *size)
        except Exception as error:  # each OpenGL backend has errors of its own
            raise UserError(f"The simulator cannot render here ({error}). {RENDERING_HINT}") from error
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.renderer.scene.flags[effect] = not plain

    def render(self, physics: Any, view: Any = "top") -> NDArray[np.uint8]:
        self.renderer.update_scene(physics.data.ptr, view)
        return np.asarray(Image.fromarray(self.renderer.render()).reduce(self.scale))

    def close(self) -> None:
        self.renderer.close()
