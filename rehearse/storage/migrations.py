"""Converting checkpoints of earlier format versions, in memory. Stored files are never rewritten."""

from typing import Any

import torch
import yaml

from rehearse.core.config import parse_yaml
from rehearse.storage.lineage import Lineage

FORMAT_VERSION = 2
METADATA_KEY = "rehearse"

# What format 1 implied for the architecture arguments that format 2 added.
ACT_FORMAT_1_ARGUMENTS = {
    "vision_backbone": "resnet18",
    "backbone_width": 64,
    "relative_actions": False,
    "absolute_joints": ["gripper"],
}
POETRY_WEIGHT_NAMES = {
    "network.own": "network.token_embedding",
    "network.by_sound": "network.phonetic_embedding",
    "network.by_place": "network.position_embedding",
}


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Bring `checkpoint` to `FORMAT_VERSION` in place."""
    if checkpoint[METADATA_KEY]["format_version"] == 1:
        _migrate_format_1(checkpoint)


def _migrate_format_1(checkpoint: dict[str, Any]) -> None:
    """Add the lineage, the split and the policy rule, which format 1 left implicit."""
    metadata = checkpoint[METADATA_KEY]
    config = parse_yaml(metadata["config"], "The checkpoint's config")
    lineage = Lineage(is_complete=not config.get("init_from"))  # a parent's data was not recorded
    metadata.update(format_version=2, is_fingerprint_partial=True, split={}, policy_rule="best")

    if "act" in checkpoint:
        lineage = _migrate_act(checkpoint, config, lineage)
    elif "lanes" in checkpoint:
        if config["model"]["class_path"] == "rehearse.models.lanes.module.PHNet":
            config["model"].setdefault("init_args", {}).update(refine_rows=False, remember_lanes=False)
        # The frames were not recorded. LaneData recovers them if the fingerprint matches the dataset.
        metadata["split"] = {"version": 1, "is_first_generation": lineage.is_complete}
        lineage = Lineage(is_complete=False)
    elif "poetry" in checkpoint:
        lineage = _migrate_poetry(checkpoint, config, lineage)

    metadata["lineage"] = lineage.to_dict()
    metadata["config"] = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _migrate_act(checkpoint: dict[str, Any], config: dict[str, Any], lineage: Lineage) -> Lineage:
    metadata = checkpoint[METADATA_KEY]
    model_arguments = config["model"].setdefault("init_args", {})
    if config["model"]["class_path"] == "rehearse.models.act.module.ACT":
        model_arguments.update(ACT_FORMAT_1_ARGUMENTS)
    if not model_arguments.get("rollout", {}).get("validation_episodes"):
        metadata["policy_rule"] = "last"
    checkpoint["act"]["fps"] = metadata["data"]["fps"]

    data_state = checkpoint.pop(config["data"]["class_path"].rpartition(".")[2])
    metadata["split"] = {
        "held_out_episodes": [index for index, _ in data_state["held_out"]],
        "includes_unlisted": True,  # format 1 also read the episodes that the dataset's list lacks
    }
    trained = [int(digest, 16) >> 1 for digest in data_state["trained"]]
    held_out = [int(digest, 16) >> 1 for _, digest in data_state["held_out"]]
    return lineage.extend(trained, held_out)


def _migrate_poetry(checkpoint: dict[str, Any], config: dict[str, Any], lineage: Lineage) -> Lineage:
    checkpoint[METADATA_KEY]["split"] = {"version": 1}
    weights = {POETRY_WEIGHT_NAMES.get(name, name): value for name, value in checkpoint["state_dict"].items()}
    weights["network.output_bias"] = torch.zeros(len(weights["network.token_embedding"]))
    checkpoint["state_dict"] = weights
    model_arguments = config["model"].setdefault("init_args", {})
    model_arguments.update(meter_inputs=False, warmup_steps=100, final_lr_ratio=0.15)
    return lineage.extend(checkpoint["poetry"]["vocabulary"]["lines"])
