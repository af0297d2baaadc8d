"""The checkpoint file: written atomically, and opened without running code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, Literal, TypedDict, override

import torch
from pytorch_lightning.plugins import CheckpointIO

from rehearse.core.files import atomic_write, wrap_read_errors
from rehearse.core.formatting import format_truncated_list
from rehearse.errors import UserError
from rehearse.storage.migrations import FORMAT_VERSION, METADATA_KEY, migrate_checkpoint
from rehearse.storage.run_directory import LAST_CHECKPOINT

OTHER_CHECKPOINT_HINT = "Give another checkpoint of the run, such as best.ckpt, or copy this one again."


class CheckpointMetadata(TypedDict, total=False):
    """The entry that Rehearse adds to a Lightning checkpoint.

    Attributes:
        format_version: See `migrations.py`.
        config: The run's complete config, as YAML.
        native_bf16: Whether the device that trained it had bf16.
        policy_rule: Which checkpoint of the run is its policy.
        data: The DataModule's fingerprint.
        is_fingerprint_partial: Whether `data` lacks entries that later format versions added.
        lineage: See `Lineage`.
        split: What the DataModule needs to reproduce its split.
        configured: Optimizer and scheduler settings before the first step.
        stopped_early: Whether a callback or the time limit ended the run.
        resume: The state of `ExactResume`.
        logger_runs: For each of the user's loggers, the arguments that reopen its run.
        converted_from: The LeRobot policy that a temporary checkpoint was converted from.
    """

    format_version: int
    config: str
    native_bf16: bool
    policy_rule: Literal["best", "last"]
    data: dict[str, Any]
    is_fingerprint_partial: bool
    lineage: dict[str, Any]
    split: dict[str, Any]
    configured: dict[str, Any]
    stopped_early: bool
    resume: dict[str, Any]
    logger_runs: list[dict[str, Any]]
    converted_from: str


def get_metadata(checkpoint: dict[str, Any]) -> CheckpointMetadata:
    return checkpoint.setdefault(METADATA_KEY, {})


def read_checkpoint(path: Path, mmap: bool = False) -> dict[str, Any]:
    """Load a checkpoint on the CPU, migrated to the current format. With `mmap`, tensors are read on first use."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}. Give a .ckpt file from a run's checkpoints directory.")
    if path.stat().st_size == 0:
        raise UserError(f"The checkpoint {path} is empty. {OTHER_CHECKPOINT_HINT}")
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is truncated or is not a checkpoint. {OTHER_CHECKPOINT_HINT}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds Python objects that could run code, so it was not opened. Give a Rehearse checkpoint."
        ) from error
    except (RuntimeError, ValueError, EOFError, LookupError) as error:
        raise UserError(f"{path} is corrupt or is not a checkpoint. {OTHER_CHECKPOINT_HINT}") from error

    metadata = checkpoint.get(METADATA_KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(metadata, dict) or not isinstance(metadata.get("format_version"), int):
        raise UserError(f"{path} was not written by Rehearse. Give a .ckpt file from a run's checkpoints directory.")
    if metadata["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {metadata['format_version']}, newer than version {FORMAT_VERSION}, which "
            "this release reads. Upgrade Rehearse."
        )
    if not isinstance(metadata.get("config"), str) or not {"state_dict", "epoch", "global_step"} <= checkpoint.keys():
        raise UserError(f"{path} lacks its config or its weights. {OTHER_CHECKPOINT_HINT}")
    with wrap_read_errors(path, "a complete checkpoint", OTHER_CHECKPOINT_HINT):
        migrate_checkpoint(checkpoint)
    return dict(checkpoint)


class AtomicCheckpointIO(CheckpointIO):
    """Writes beside the target and renames. Lightning stages in the temporary directory, so its move may be a copy."""

    def __init__(self, config: str, native_bf16: bool = False) -> None:
        self.metadata = CheckpointMetadata(format_version=FORMAT_VERSION, config=config, native_bf16=native_bf16)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        path = Path(path)
        get_metadata(checkpoint).update(self.metadata)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as temporary_path:
                with temporary_path.open("wb") as file:
                    torch.save(checkpoint, file)
                if unsafe_names := torch.serialization.get_unsafe_globals_in_checkpoint(temporary_path):
                    raise UserError(
                        f"The checkpoint would hold {format_truncated_list(unsafe_names)}, which cannot be opened "
                        "safely. Keep only tensors and plain values in hyperparameters and state."
                    )
        except (OSError, RuntimeError) as error:
            # torch.save hides a failed write behind an error of its own.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            message = f"Could not save a checkpoint in {path.parent}: {cause.strerror}."
            if path.with_name(LAST_CHECKPOINT).exists():
                message += " The previous checkpoint is intact."
            raise UserError(f"{message} If the disk is full, free some space and resume.") from error

    @override
    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    @override
    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)
