"""Resolving checkpoint paths, and using a checkpoint from Python with no Trainer and no dataset."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentError, ArgumentParser
from pytorch_lightning import LightningModule

from rehearse.core.console import print_info
from rehearse.core.devices import configure_glibc_allocator, has_native_bf16
from rehearse.core.files import expand_user
from rehearse.errors import UserError
from rehearse.models.hooks import SupportsInference
from rehearse.storage.checkpoint_config import read_checkpoint_config
from rehearse.storage.checkpoint_io import read_checkpoint
from rehearse.storage.run_directory import (
    CHECKPOINT_DIRECTORY,
    LAST_CHECKPOINT,
    find_run_directory,
    normalize_checkpoint_path,
)
from rehearse.storage.run_policy import find_run_policy

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load(path: str | Path, device: str = "cpu", bf16: bool | None = None, trust: Collection[str] = ()) -> Any:
    """Return an `Actor`, a `Detector` or a `Poet`, or for any other workload its model in evaluation mode.

    Args:
        path: A checkpoint, a run's directory, a LeRobot policy's directory, or a policy's Hub id.
        device: Where it runs.
        bf16: Whether those three compute in bf16. By default they do where the device has it.
        trust: The import paths of your own classes that the checkpoint may name.
    """
    torch_device = _require_device(device)
    checkpoint_path = find_checkpoint(str(path), resume=False)
    model_config = read_checkpoint_config(checkpoint_path, training=False, trusted_paths=trust)["model"]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(LightningModule, "model")
    try:
        model = parser.instantiate(parser.parse_object({"model": model_config})).model
    except (ArgumentError, ValueError, TypeError) as error:
        raise UserError(f"The model's settings in {checkpoint_path} are invalid: {str(error)[:300]}") from error

    checkpoint = read_checkpoint(checkpoint_path, mmap=True)
    if torch_device.type == "cpu":
        configure_glibc_allocator()
    if isinstance(model, SupportsInference):
        return model.for_inference(checkpoint, torch_device, has_native_bf16(torch_device) if bf16 is None else bf16)
    model.load_state_dict(checkpoint["state_dict"])
    return model.to(torch_device).eval().requires_grad_(False)


def find_checkpoint(name: str, resume: bool) -> Path:
    """Return the checkpoint file that `name` stands for.

    A run's directory stands for last.ckpt when resuming, and for the run's policy otherwise. A LeRobot policy, local or
    on the Hub, is converted to a temporary checkpoint.
    """
    path = expand_user(name)
    if path.is_file():
        return normalize_checkpoint_path(path)

    checkpoint_directory = path if (path / LAST_CHECKPOINT).is_file() else path / CHECKPOINT_DIRECTORY
    if (checkpoint_directory / LAST_CHECKPOINT).is_file():
        last_path = normalize_checkpoint_path(checkpoint_directory / LAST_CHECKPOINT)
        run_directory = find_run_directory(last_path)
        if resume or run_directory is None:
            return last_path
        policy = find_run_policy(run_directory)
        print_info(policy.describe())
        return policy.path

    is_local_policy = (path / "config.json").is_file() or (path / "pretrained_model/config.json").is_file()
    if is_local_policy and resume:
        raise UserError(f"{name} is a LeRobot policy, which cannot be resumed. Start from it with --init_from.")
    if is_local_policy or (not resume and _is_hub_id(name)):
        from rehearse.models.act.lerobot_import import convert_policy_to_checkpoint, download_policy

        return convert_policy_to_checkpoint(path if is_local_policy else download_policy(name))
    raise UserError(
        f"There is no checkpoint at {name}. Give a run's directory, such as logs/ACT/version_0, or a .ckpt file in it."
    )


def _is_hub_id(name: str) -> bool:
    """A mistyped local path must not be sent to the Hub."""
    return bool(HUB_ID.fullmatch(name)) and not name.endswith(".ckpt") and not Path(name).parent.exists()


def _require_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UserError(f'device is {name!r}. Give "cpu", "cuda" or "mps".') from error
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if (
            accelerator is None
            or accelerator.type != device.type
            or (device.index or 0) >= torch.accelerator.device_count()
        ):
            raise UserError(f'device is {name!r}, which is not available here. Use device="cpu".')
    return device
