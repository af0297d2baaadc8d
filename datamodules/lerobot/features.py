"""Deciding which of a dataset's features are ACT's inputs and output."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

from rehearse.datamodules.lerobot.metadata import Metadata
from rehearse.errors import UserError

STATE = "observation.state"
ENVIRONMENT = "observation.environment_state"
ACTION = "action"
VECTOR_FEATURES = (ACTION, STATE, ENVIRONMENT)

BOOKKEEPING_KEY = re.compile(r"(^|[._])(index|timestamps?)$|^(task|language|annotation)", re.IGNORECASE)
# These tell what the robot did or what came of it, which a policy cannot know when it acts.
OUTCOME_KEY = re.compile(r"action|reward|success|done|discount|^next[._]|^is_(first|last|terminal)", re.IGNORECASE)
STATE_KEY = re.compile(r"(^|[._])(state|qpos|joint_positions?|proprio)$", re.IGNORECASE)
MAX_VECTOR_SIZE = 4096  # a larger array with several axes is a depth map
MAX_NAME_DEPTH = 8


class PolicyFeature(TypedDict):
    """An input or the output of the policy.

    Attributes:
        keys: The dataset's keys, concatenated in this order.
        shape: As the network sees it: [size], or [3, H, W] after any crop and resize.
        names: The name of each value of a vector.
        source_shape: The [3, H, W] of the camera's own frames, if they are reduced.
        crop: [top, left, height, width] in those frames.
        size: The [H, W] to which the crop is resized.
    """

    keys: list[str]
    shape: list[int]
    names: list[str]
    source_shape: NotRequired[list[int]]
    crop: NotRequired[list[int] | None]
    size: NotRequired[list[int] | None]


type PolicyFeatures = dict[str, PolicyFeature]


class KeyOverrides(NamedTuple):
    """The values of --data.action_keys, --data.state_keys and --data.camera_keys."""

    action: list[str] | None = None
    state: list[str] | None = None
    camera: list[str] | None = None


@dataclass(frozen=True)
class FeatureKeys:
    """The dataset's keys behind each of the policy's features.

    Attributes:
        vectors: For the action, the state and the environment's state, the keys to concatenate.
        cameras: One key for each camera.
        unused: Observed features that the policy does not see.
    """

    vectors: dict[str, list[str]]
    cameras: list[str]
    unused: list[str]


def get_camera_name(key: str) -> str:
    """LeRobot's processors pass on only keys that start with "observation."."""
    return key if key.startswith("observation.") else f"observation.images.{key}"


def get_camera_names(features: PolicyFeatures) -> list[str]:
    return [name for name in features if name not in VECTOR_FEATURES]


def select_features(metadata: Metadata, overrides: KeyOverrides, trained: PolicyFeatures | None = None) -> FeatureKeys:
    """Choose keys by precedence: the user's flags, a checkpoint's `trained` features, then LeRobot's defaults."""
    image_keys = metadata.get_keys_of_type("video", "image")
    vector_keys = [
        key
        for key, entry in metadata.features.items()
        if key not in image_keys and _is_vector(entry) and not BOOKKEEPING_KEY.search(key)
    ]
    for flag, requested in overrides._asdict().items():
        available = image_keys if flag == "camera" else vector_keys
        if unknown := [key for key in requested or [] if key not in available]:
            raise UserError(
                f"--data.{flag}_keys has {unknown[0]}, which {metadata.root} lacks. Choose from "
                f"{', '.join(available) or 'nothing'}."
            )
    inherited = _get_inherited_keys(trained or {}, [*vector_keys, *image_keys])

    action_keys = overrides.action or inherited.action or _detect_action_keys(vector_keys)
    if not action_keys:
        raise UserError(
            f"{metadata.root} has no action feature. Name it with --data.action_keys, from {', '.join(vector_keys)}."
        )
    state_keys = inherited.state if overrides.state is None else overrides.state
    if state_keys is None:
        state_keys = _detect_state_keys([k for k in vector_keys if k not in action_keys and not OUTCOME_KEY.search(k)])
    camera_keys = inherited.camera if overrides.camera is None else overrides.camera
    if camera_keys is None:
        camera_keys = _detect_camera_keys(metadata, image_keys)
    if not state_keys and not camera_keys:
        raise UserError(f"{metadata.root} has no camera and no state. Name the inputs with --data.state_keys.")

    # LeRobot's ACT needs a camera or an environment state, so a lone state vector fills both of its slots.
    environment_keys = state_keys[1:] if state_keys[1:] or camera_keys else state_keys
    vectors = {ACTION: action_keys, STATE: state_keys[:1], ENVIRONMENT: environment_keys}
    used_keys = {*action_keys, *state_keys, *camera_keys}
    unused = [key for key in metadata.features if key not in used_keys and not BOOKKEEPING_KEY.search(key)]
    return FeatureKeys({name: keys for name, keys in vectors.items() if keys}, list(dict.fromkeys(camera_keys)), unused)


def get_value_names(metadata: Metadata, sizes: dict[str, int]) -> list[str]:
    """Return a distinct name for each value of the concatenated keys in `sizes`."""
    names_by_key = {}
    for key, size in sizes.items():
        names = _flatten_names(metadata.features[key].get("names") or [])
        is_usable = len(set(names)) == len(names) == size
        names_by_key[key] = names if is_usable else make_placeholder_names(key, size)
    all_names = [name for names in names_by_key.values() for name in names]
    if len(set(all_names)) == len(all_names):
        return all_names
    return [f"{key}.{name}" for key, names in names_by_key.items() for name in names]


def make_placeholder_names(key: str, size: int) -> list[str]:
    return [f"{key}[{index}]" for index in range(size)]


def has_placeholder_names(names: list[str]) -> bool:
    return all(re.search(r"\[\d+\]$", name) for name in names)


def _flatten_names(names: Any, depth: int = 0) -> list[str]:
    """info.json nests names in lists, in mappings to lists, or in mappings from name to position."""
    if depth > MAX_NAME_DEPTH:
        return []
    if isinstance(names, dict):
        if all(isinstance(value, int) for value in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten_names(item, depth + 1)]
    return [str(names)]


def _get_inherited_keys(trained: PolicyFeatures, available_keys: list[str]) -> KeyOverrides:
    """Return each group of a checkpoint's keys that the dataset has in full."""
    if not trained:
        return KeyOverrides()

    def get_keys(*names: str) -> list[str] | None:
        keys = list(dict.fromkeys(key for name in names if name in trained for key in trained[name]["keys"]))
        return keys if set(keys) <= set(available_keys) else None

    return KeyOverrides(get_keys(ACTION), get_keys(STATE, ENVIRONMENT), get_keys(*get_camera_names(trained)))


def _detect_action_keys(vector_keys: list[str]) -> list[str]:
    exact_keys = [key for name in ("action", "actions") for key in vector_keys if key.lower() == name]
    return exact_keys[:1] or [key for key in vector_keys if re.match(r"actions?[./]", key, re.IGNORECASE)]


def _detect_state_keys(candidates: list[str]) -> list[str]:
    """Return the robot's state and, if the dataset has one, the environment's: the vectors that LeRobot's ACT reads."""
    environment_keys = [key for key in candidates if key == ENVIRONMENT]
    others = [key for key in candidates if key != ENVIRONMENT]
    if STATE in others:
        return [STATE, *environment_keys]
    parts = [key for key in others if re.match(r"(observation\.)?states?[./]", key, re.IGNORECASE)]
    ranked = sorted(others, key=lambda key: (not STATE_KEY.search(key), not key.lower().startswith("obs")))
    return [*(parts or ranked[:1]), *environment_keys]


def _detect_camera_keys(metadata: Metadata, image_keys: list[str]) -> list[str]:
    for key, entry in metadata.features.items():
        if key not in image_keys and _has_image_shape(entry):
            raise UserError(
                f"{key} has an image's shape, but its dtype in {metadata.info_path} is neither video nor image. "
                "Correct that, or list the cameras to use with --data.camera_keys."
            )
    return [key for key in image_keys if not _is_depth(key, metadata.features[key])]


def _get_shape(entry: dict[str, Any]) -> list[int]:
    shape = entry.get("shape")
    return [side for side in shape if isinstance(side, int)] if isinstance(shape, list) else []


def _is_vector(entry: dict[str, Any]) -> bool:
    is_numeric = re.search("float|double|int|bool", str(entry.get("dtype", "float")), re.IGNORECASE)
    shape = _get_shape(entry)
    return bool(is_numeric) and not (len(shape) > 1 and math.prod(shape) > MAX_VECTOR_SIZE)


def _has_image_shape(entry: dict[str, Any]) -> bool:
    shape = _get_shape(entry)
    return len(shape) == 3 and 3 in (shape[0], shape[2]) and math.prod(shape) > 3 * 16 * 16


def _is_depth(key: str, entry: dict[str, Any]) -> bool:
    """Depth in meters or millimeters has no faithful form in three 8-bit channels."""
    for details in (entry.get("info"), entry.get("video_info")):
        if isinstance(details, dict) and (details.get("is_depth_map") or details.get("video.is_depth_map")):
            return True
    return "depth" in key.lower() and 3 not in (_get_shape(entry) or [3])
