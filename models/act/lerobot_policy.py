"""Building, saving and running policies as LeRobot does. LeRobot is imported only when one of these is called."""

import json
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rehearse.core.files import READ_ERRORS, write_json
from rehearse.datamodules.lerobot.features import ACTION, ENVIRONMENT, STATE, PolicyFeatures
from rehearse.datamodules.lerobot.statistics import MeanStd
from rehearse.errors import UserError
from rehearse.models.act.narrow_backbone import STOCK_WIDTH, narrow_backbone, pad_to_stock_width
from rehearse.simulation.interface import SIMULATION_CONFIG_FILENAME
from rehearse.storage.migrations import METADATA_KEY

type Policy = Any  # lerobot.policies.act.modeling_act.ACTPolicy

POLICY_DIRECTORY = "pretrained_model"
WEIGHTS_FILENAME = "model.safetensors"
EXPORT_FILE_PATTERNS = (
    "config.json",
    WEIGHTS_FILENAME,
    "policy_preprocessor.json",
    "policy_postprocessor.json",
    "policy_p*processor_step_*.safetensors",
    SIMULATION_CONFIG_FILENAME,
)
FEATURE_TYPES = {ACTION: "ACTION", STATE: "STATE", ENVIRONMENT: "ENV"}  # every other feature is "VISUAL"


def build_policy(features: PolicyFeatures, backbone_width: int = STOCK_WIDTH, **policy_config: Any) -> Policy:
    from lerobot.configs import types
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy

    inputs = {
        name: types.PolicyFeature(types.FeatureType[FEATURE_TYPES.get(name, "VISUAL")], tuple(feature["shape"]))
        for name, feature in features.items()
    }
    outputs = {ACTION: inputs.pop(ACTION)}
    config = ACTConfig(
        input_features=inputs,
        output_features=outputs,
        normalization_mapping=dict.fromkeys((*FEATURE_TYPES.values(), "VISUAL"), types.NormalizationMode.MEAN_STD),
        pretrained_backbone_weights=None,  # otherwise each load would download weights only to replace them
        device="cpu",  # the Trainer moves it
        push_to_hub=False,
        **policy_config,
    )
    policy = ACTPolicy(config)
    if config.image_features and backbone_width != STOCK_WIDTH:
        narrow_backbone(policy.model, backbone_width)
    return policy


def build_temporal_ensembler(coefficient: float, chunk_size: int) -> Any:
    from lerobot.policies.act.modeling_act import ACTTemporalEnsembler

    return ACTTemporalEnsembler(coefficient, chunk_size)


def save_policy(
    directory: Path,
    policy: Policy,
    features: PolicyFeatures,
    statistics: dict[str, MeanStd],
    absolute_joints: list[str] | None = None,
    provenance: dict[str, Any] | None = None,
) -> None:
    """Write the policy and both processors into a new `directory`.

    Args:
        directory: Where to write.
        policy: LeRobot's policy.
        features: Its inputs and output.
        statistics: For each of the features.
        absolute_joints: For relative actions, the name patterns of the joints that stay absolute; otherwise None.
        provenance: What only Rehearse reads back, stored in the header of the weights file.
    """
    directory.mkdir(parents=True)
    weights = {name: value.detach().cpu().contiguous() for name, value in policy.state_dict().items()}
    header = {"format": "pt", METADATA_KEY: json.dumps(provenance or {})}
    config_path = directory / "config.json"
    try:
        save_file(pad_to_stock_width(weights), directory / WEIGHTS_FILENAME, header)
        for part in (policy.config, *_build_processors(policy, features, statistics, absolute_joints)):
            part.save_pretrained(directory)
        # Without a device, LeRobot chooses the best one of the machine that loads the policy.
        write_json(config_path, json.loads(config_path.read_bytes()) | {"device": None})
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Could not write the policy into {directory.parent}: {error}. If the disk is full, free some space and "
            "resume."
        ) from error
    for path in directory.glob("*.safetensors"):  # safetensors makes its files readable by their owner only
        shutil.copymode(config_path, path)


def _build_processors(
    policy: Policy, features: PolicyFeatures, statistics: dict[str, MeanStd], absolute_joints: list[str] | None
) -> tuple[Any, Any]:
    from lerobot.policies.act.processor_act import make_act_pre_post_processors
    from lerobot.processor import (
        AbsoluteActionsProcessorStep,
        ImageCropResizeProcessorStep,
        RelativeActionsProcessorStep,
    )

    preprocessor, postprocessor = make_act_pre_post_processors(policy.config, statistics)
    *input_steps, normalize_step = preprocessor.steps
    input_steps[0].rename_map = _get_rename_map(features)

    reduced = {name: feature for name, feature in features.items() if "source_shape" in feature}
    if reduced:  # before the normalization, since it clamps to 0-1
        crops = {name: feature["crop"] for name, feature in reduced.items() if feature["crop"]}
        input_steps.append(ImageCropResizeProcessorStep(crops, next(iter(reduced.values()))["size"]))
    if absolute_joints is not None:
        relative_step = RelativeActionsProcessorStep(True, absolute_joints, features[ACTION]["names"])
        input_steps.append(relative_step)
        unnormalize_step, *output_steps = postprocessor.steps
        postprocessor.steps = [unnormalize_step, AbsoluteActionsProcessorStep(True, relative_step), *output_steps]
    preprocessor.steps = [*input_steps, normalize_step]
    return preprocessor, postprocessor


def _get_rename_map(features: PolicyFeatures) -> dict[str, str]:
    """Map each dataset key that alone makes up one feature of another name."""
    use_counts = Counter(key for feature in features.values() for key in feature["keys"])
    rename_map = {}
    for name, feature in features.items():
        key, *other_keys = feature["keys"]
        if not other_keys and key != name and use_counts[key] == 1 and key.startswith("observation."):
            rename_map[key] = name
    return rename_map


def move_export_files(source: Path, target: Path) -> None:
    """Move the files of an export, and nothing that the user put beside them, such as a README or a .git."""
    paths = [path for pattern in EXPORT_FILE_PATTERNS for path in source.glob(pattern)]
    if paths:
        remove_export_files(target)
        target.mkdir(exist_ok=True)
    for path in paths:
        shutil.move(path, target / path.name)
    with suppress(OSError):  # not empty
        source.rmdir()


def remove_export_files(directory: Path) -> None:
    for pattern in EXPORT_FILE_PATTERNS:
        for path in directory.glob(pattern):
            path.unlink()
    with suppress(OSError):  # not empty
        directory.rmdir()


def find_policy_directory(directory: Path) -> Path:
    """`lerobot-train` and `fit` both keep a policy one level down."""
    return directory / POLICY_DIRECTORY if (directory / POLICY_DIRECTORY).is_dir() else directory


def read_policy(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]]:
    """Return a saved policy's config, its weights, and its provenance, which is empty unless Rehearse wrote it."""
    directory = find_policy_directory(directory)
    try:
        config = dict(json.loads((directory / "config.json").read_bytes()))
        weights = load_file(directory / WEIGHTS_FILENAME)
        with safe_open(directory / WEIGHTS_FILENAME, "pt") as file:
            provenance = dict(json.loads((file.metadata() or {}).get(METADATA_KEY, "{}")))
    except (*READ_ERRORS, SafetensorError) as error:
        raise UserError(
            f"{directory} is not a complete LeRobot policy ({error}). Give a run's directory, a checkpoint, or the "
            "directory with config.json and model.safetensors."
        ) from error
    if config.get("type") != "act":
        raise UserError(f"{directory} holds a policy of type {config.get('type')}. Give an ACT policy.")
    return config, weights, provenance


def predict_with_lerobot(directory: Path, inputs: dict[str, Tensor]) -> Tensor:
    """Return the chunks that LeRobot alone computes on the CPU from a saved policy. Images are (B, H, W, 3) uint8."""
    from draccus import decode
    from lerobot.configs.policies import PreTrainedConfig
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.processor.factory import load_pretrained_policy_processors

    # Left to read its config itself, LeRobot 0.7 builds a command-line parser that fails on Python 3.14.
    config = decode(PreTrainedConfig, json.loads((directory / "config.json").read_bytes()) | {"device": "cpu"})
    policy = ACTPolicy.from_pretrained(directory, config=config, strict=True)
    preprocessor, postprocessor = load_pretrained_policy_processors(directory)
    observation = {name: x.permute(0, 3, 1, 2) / 255 if x.ndim == 4 else x for name, x in inputs.items()}
    return postprocessor(policy.predict_action_chunk(preprocessor(observation)))
