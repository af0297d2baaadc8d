"""Converting a LeRobot policy into a checkpoint, so that it can be tested and fine-tuned like any other."""

import atexit
import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

import pytorch_lightning
import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rehearse.core.console import print_info
from rehearse.core.files import wrap_read_errors
from rehearse.datamodules.lerobot.features import (
    ACTION,
    MAX_VECTOR_SIZE,
    STATE,
    PolicyFeature,
    PolicyFeatures,
    make_placeholder_names,
)
from rehearse.datamodules.lerobot.image_reduction import ImageReduction
from rehearse.datamodules.lerobot.module import LeRobotData
from rehearse.datamodules.lerobot.statistics import MeanStd
from rehearse.errors import UserError
from rehearse.models.act.lerobot_policy import FEATURE_TYPES, find_policy_directory, read_policy
from rehearse.models.act.module import ACT
from rehearse.models.act.task_detection import detect_simulation_config
from rehearse.storage.checkpoint_io import AtomicCheckpointIO
from rehearse.storage.lineage import Lineage
from rehearse.storage.migrations import METADATA_KEY

REQUIRED_SETTINGS = {"feedforward_activation": "relu", "replace_final_stride_with_dilation": False}
SUPPORTED_STEPS = {
    "rename_observations_processor",
    "to_batch_processor",
    "device_processor",
    "normalizer_processor",
    "image_crop_resize_processor",
    "relative_actions_processor",
}
# Before LeRobot had processors, the statistics were buffers of these submodules.
EMBEDDED_STATISTICS_PREFIXES = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")


def download_policy(repo_id: str) -> Path:
    from rehearse.core.hub import download_snapshot

    hint = "For a policy on this machine, give its path."
    directory = download_snapshot(repo_id, "model", None, ["*.json", "*.safetensors"], hint)
    print_info(f"Policy: {repo_id} from the Hub, at commit {directory.name[:7]}")
    return directory


def convert_policy_to_checkpoint(directory: Path) -> Path:
    """Return a temporary checkpoint with the policy's weights, statistics and settings, and no dataset."""
    directory = find_policy_directory(directory)
    policy_config, weights, provenance = read_policy(directory)
    for name, value in REQUIRED_SETTINGS.items():
        if policy_config.get(name, value) != value:
            raise UserError(
                f"{directory} has {name} {policy_config[name]}, and Rehearse runs only {value}. Use lerobot-eval."
            )

    hint = "Copy it again, with its processors."
    with wrap_read_errors(directory, "a complete LeRobot policy", hint):
        steps = _read_preprocessor_steps(directory)
        features, statistics = _read_features(directory, policy_config, weights, steps)
        features = provenance.get("features", features)
        simulation = detect_simulation_config(directory, _describe_origin(directory), features)
        config = _make_config(policy_config, steps)
        lineage = Lineage.from_dict(provenance["lineage"]) if provenance.get("lineage") else Lineage(is_complete=False)
        step = int(provenance.get("step", 0))

    model_arguments = config["model"]["init_args"]
    checkpoint = {
        "state_dict": {
            f"policy.{name}": x for name, x in weights.items() if not name.startswith(EMBEDDED_STATISTICS_PREFIXES)
        },
        "act": {
            "features": features,
            "statistics": {name: statistics[name] for name in features},
            "absolute_joints": model_arguments["absolute_joints"] if model_arguments["relative_actions"] else None,
            "fps": provenance.get("fps"),
            "simulation": simulation._asdict() if simulation else None,
        },
        "callbacks": {},  # without it, Lightning shows the checkpoint to no callback
        "epoch": 0,
        "global_step": step,
        "pytorch-lightning_version": pytorch_lightning.__version__,
        METADATA_KEY: {"converted_from": str(directory.absolute()), "lineage": lineage.to_dict()},
    }
    temporary_directory = tempfile.TemporaryDirectory()
    atexit.register(temporary_directory.cleanup)
    path = Path(temporary_directory.name, "policy.ckpt")
    AtomicCheckpointIO(yaml.safe_dump(config)).save_checkpoint(checkpoint, path)
    return path


def _read_preprocessor_steps(directory: Path) -> dict[str, dict[str, Any]]:
    """Return each step's config, by its registered name."""
    path = directory / "policy_preprocessor.json"
    steps = json.loads(path.read_bytes())["steps"] if path.exists() else []
    configs = {step.get("registry_name") or step["class"]: step.get("config", {}) for step in steps}
    if unsupported := configs.keys() - SUPPORTED_STEPS:
        raise UserError(
            f"{directory} has the processor step {min(unsupported)}, which Rehearse lacks. Use lerobot-eval."
        )
    return configs


def _read_features(
    directory: Path, policy_config: dict[str, Any], weights: dict[str, Tensor], steps: dict[str, dict[str, Any]]
) -> tuple[PolicyFeatures, dict[str, MeanStd]]:
    tensors = dict(weights)
    for path in directory.glob("policy_preprocessor*.safetensors"):
        try:
            tensors |= load_file(path)
        except SafetensorError as error:
            raise ValueError(error) from error
    names_by_type = {feature_type: name for name, feature_type in FEATURE_TYPES.items()}
    source_keys = {
        new: old for old, new in steps.get("rename_observations_processor", {}).get("rename_map", {}).items()
    }
    reduction_config = steps.get("image_crop_resize_processor", {})

    features = {}
    statistics = {}
    for key, entry in (policy_config["input_features"] | policy_config["output_features"]).items():
        if entry["type"] == "STATE" and key != STATE:  # LeRobot lists every vector, but its ACT reads only this one
            continue
        name = names_by_type.get(entry["type"], key)
        shape = [int(side) for side in entry["shape"]]
        feature = PolicyFeature(keys=[source_keys.get(key, key)], shape=shape, names=[])
        if entry["type"] == "VISUAL":
            crop = (reduction_config.get("crop_params_dict") or {}).get(key)
            reduction = ImageReduction(crop, reduction_config.get("resize_size"))
            if not reduction.is_identity:
                output_shape = [3, *reduction.get_output_shape(shape[1:])[:2]]
                feature.update(source_shape=shape, shape=output_shape, crop=reduction.crop, size=reduction.size)  # type: ignore[call-arg]
        else:
            feature["names"] = make_placeholder_names(key, min(shape[0], MAX_VECTOR_SIZE))
        features[name] = feature
        mode = policy_config["normalization_mapping"].get(entry["type"], "IDENTITY")
        statistics[name] = _read_mean_std(tensors, key, mode, [3, 1, 1] if entry["type"] == "VISUAL" else shape)
    if action_names := steps.get("relative_actions_processor", {}).get("action_names"):
        features[ACTION]["names"] = action_names
    return features, statistics


def _read_mean_std(tensors: dict[str, Tensor], key: str, mode: str, shape: list[int]) -> MeanStd:
    if mode == "IDENTITY":
        return {"mean": torch.zeros(shape), "std": torch.ones(shape)}
    if mode != "MEAN_STD":
        raise UserError(f"The policy normalizes {key} by {mode}, and Rehearse runs only MEAN_STD. Use lerobot-eval.")
    prefixes = [key, *(f"{module}buffer_{key.replace('.', '_')}" for module in EMBEDDED_STATISTICS_PREFIXES)]
    prefix = next((prefix for prefix in prefixes if f"{prefix}.mean" in tensors), key)
    return {name: tensors[f"{prefix}.{name}"].float().reshape(shape) for name in ("mean", "std")}


def _describe_origin(directory: Path) -> str:
    """Return the names that may reveal the policy's simulated task."""
    path = directory / "train_config.json"
    train_config = json.loads(path.read_bytes()) if path.exists() else {}
    repo_id = (train_config.get("dataset") or {}).get("repo_id")
    task = (train_config.get("env") or {}).get("task")
    hub_name = next((part for part in directory.parts if part.startswith("models--")), "")
    return f"{directory.absolute().name} {hub_name} {repo_id} {task}"


def _make_config(policy_config: dict[str, Any], steps: dict[str, dict[str, Any]]) -> dict[str, Any]:
    names = (*ACT.ARCHITECTURE, "n_action_steps", "temporal_ensemble_coeff")
    model_arguments = {name: policy_config[name] for name in names if name in policy_config}
    relative_config = steps.get("relative_actions_processor", {})
    model_arguments["relative_actions"] = bool(relative_config.get("enabled"))
    if model_arguments["relative_actions"]:  # without names, LeRobot makes every joint relative
        model_arguments["absolute_joints"] = (
            relative_config["exclude_joints"] if relative_config["action_names"] else []
        )
    defaults = inspect.signature(ACT).parameters
    model_arguments = {name: defaults[name].default for name in names} | model_arguments

    reduction_config = steps.get("image_crop_resize_processor", {})
    data_arguments = {
        "image_size": reduction_config.get("resize_size"),
        "image_crop": reduction_config.get("crop_params_dict") or None,
    }
    return {
        "model": _make_class_spec(ACT, model_arguments),
        "data": _make_class_spec(LeRobotData, data_arguments),
        "trainer": {},
    }


def _make_class_spec(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"class_path": f"{cls.__module__}.{cls.__name__}", "init_args": arguments}
