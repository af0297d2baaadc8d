"""The files that accompany a policy on the Hub. They name no path of this machine."""

import json
from pathlib import Path

import yaml

from rehearse.core.files import write_json, write_text_atomically
from rehearse.core.rng import get_global_seed
from rehearse.models.act.actor import Actor


def write_model_card(directory: Path, repo_id: str, actor: Actor, step: int, dataset_ids: list[str]) -> None:
    front_matter = {"library_name": "lerobot", "pipeline_tag": "robotics", "tags": ["act", "lerobot", "robotics"]}
    if dataset_ids:
        front_matter["datasets"] = dataset_ids
    rate = f" at {actor.fps:g} fps" if actor.fps else ""
    interface = [f"input  {name} {shape}" for name, shape in actor.inputs.items()]
    interface.append(f"output action ({len(actor.joint_names)},): {', '.join(actor.joint_names)}")
    lines = [
        f"---\n{yaml.safe_dump(front_matter)}---\n",
        f"# {repo_id}\n",
        f"An ACT policy (Zhao et al., 2023), trained with Rehearse for {step:,} steps.",
        f"It predicts {actor.model.config.chunk_size} actions{rate} and executes {actor.n_action_steps} of them.\n",
        *(f"    {' '.join(line.split())}" for line in interface),  # indented code, so names stay text
        f"\nRun it with `lerobot-rollout --policy.path={repo_id}`, or with `rehearse.load({repo_id!r})`.",
    ]
    write_text_atomically(directory / "README.md", "\n".join(lines) + "\n")


def write_train_config(directory: Path, dataset_id: str, step: int, batch_size: int) -> None:
    """Write the subset of `lerobot-train`'s config that has an equivalent here."""
    train_config = {
        "dataset": {"repo_id": dataset_id},
        "policy": json.loads((directory / "config.json").read_bytes()),
        "steps": step,
        "batch_size": batch_size,
        "seed": get_global_seed(),
    }
    write_json(directory / "train_config.json", train_config)
