"""Telling whether a policy or a dataset belongs to a simulated task."""

import json
import re
from pathlib import Path
from typing import Literal

from rehearse.core.files import wrap_read_errors
from rehearse.datamodules.lerobot.features import ACTION, ENVIRONMENT, STATE, PolicyFeatures, get_camera_names
from rehearse.datamodules.lerobot.module import LeRobotData
from rehearse.errors import UserError
from rehearse.simulation.aloha import CAMERA, CONTROL_FPS, STAGES
from rehearse.simulation.interface import SIMULATION_CONFIG_FILENAME, SimulationConfig, Task
from rehearse.simulation.pusht import PUSHT_CAMERA, PUSHT_FPS

ALOHA_TASK_PATTERNS: dict[Task, str] = {
    "transfer_cube": r"transfer.?cube|cube.*transfer",
    "insertion": r"insertion|insert the peg",
}
PUSHT_PATTERN = r"push.?t\b|pusht|push the t"


def detect_recorded_simulation(data: LeRobotData) -> SimulationConfig | None:
    recordings = data.recordings
    names = [source.describe().rpartition("/")[2] for source in data.sources]
    tasks = [task for metadata in recordings.datasets for task in metadata.get_task_descriptions()]
    directory = recordings.datasets[0].root / "meta"
    return detect_simulation_config(directory, " ".join(names + tasks), recordings.features, recordings.fps)


def detect_simulation_config(
    directory: Path, description: str, features: PolicyFeatures, fps: float | None = None
) -> SimulationConfig | None:
    """Return what `directory` says of itself or else, if `features` fit a simulator, the task in `description`."""
    if _fits_pusht(features):
        is_pusht = re.search(PUSHT_PATTERN, description, re.IGNORECASE) and fps in (None, PUSHT_FPS)
        return _make_default_config("pusht", features) if is_pusht else None
    if not _fits_aloha(features):
        return None
    path = directory / SIMULATION_CONFIG_FILENAME
    if path.exists():
        with wrap_read_errors(path, "a simulation's settings"):
            config = SimulationConfig(**json.loads(path.read_bytes()))
            if config.task not in STAGES or config.fps <= 0 or CONTROL_FPS % config.fps:
                raise ValueError("its task or fps is not the simulator's")
        return config
    tasks = [task for task, pattern in ALOHA_TASK_PATTERNS.items() if re.search(pattern, description, re.IGNORECASE)]
    if len(tasks) != 1 or CONTROL_FPS % (fps or CONTROL_FPS):
        return None
    return _make_default_config(tasks[0], features)._replace(fps=int(fps or CONTROL_FPS))


def select_simulation_config(
    requested: Task | Literal["auto", "none"], recorded: SimulationConfig | None, features: PolicyFeatures
) -> SimulationConfig | None:
    if requested == "auto":
        return recorded
    if requested == "none":
        return None
    if requested == "pusht" and not _fits_pusht(features):
        simulator_features = f"2 joints, and {PUSHT_CAMERA} or 16 keypoint coordinates"
    elif requested != "pusht" and not _fits_aloha(features):
        simulator_features = f"14 joints and {CAMERA}"
    else:
        return (recorded or _make_default_config(requested, features))._replace(task=requested)
    raise UserError(
        f"--model.rollout.task is {requested}, but the simulator has only {simulator_features}, and this policy has "
        f"{', '.join(features)}. Leave the flag out."
    )


def _make_default_config(task: Task, features: PolicyFeatures) -> SimulationConfig:
    """Render frames of the size that the dataset has, before any reduction."""
    fps = PUSHT_FPS if task == "pusht" else CONTROL_FPS
    cameras = [features[name] for name in get_camera_names(features)]
    if not cameras:
        return SimulationConfig(task, fps, 96, 96)
    _, height, width = cameras[0].get("source_shape", cameras[0]["shape"])
    return SimulationConfig(task, fps, height, width)


def _has_joint_count(features: PolicyFeatures, joint_count: int) -> bool:
    return STATE in features and features[ACTION]["shape"] == features[STATE]["shape"] == [joint_count]


def _fits_aloha(features: PolicyFeatures) -> bool:
    return features.keys() == {ACTION, STATE, CAMERA} and _has_joint_count(features, 14)


def _fits_pusht(features: PolicyFeatures) -> bool:
    has_keypoints = features.keys() == {ACTION, STATE, ENVIRONMENT} and features[ENVIRONMENT]["shape"] == [16]
    return (has_keypoints or features.keys() == {ACTION, STATE, PUSHT_CAMERA}) and _has_joint_count(features, 2)
