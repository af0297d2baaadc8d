"""Rejecting a checkpoint whose network or data has changed, or whose run has finished."""

from typing import Any, override

import yaml
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor, nn

from rehearse.core.formatting import describe_differences, format_truncated_list
from rehearse.core.lightning_internals import get_datamodule, read_completed_epoch_count
from rehearse.datamodules.base import DataModule, SupportsFingerprint
from rehearse.errors import DataChangedError, UserError
from rehearse.models.hooks import HasArchitecture
from rehearse.storage.checkpoint_config import parse_checkpoint_config
from rehearse.storage.checkpoint_io import CheckpointMetadata, get_metadata
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_record import read_run_record

STOP_SETTINGS = ("max_steps", "max_epochs", "max_time", "callbacks")


def get_data_fingerprint(trainer: Trainer) -> dict[str, Any]:
    datamodule = get_datamodule(trainer)
    return dict(datamodule.fingerprint()) if isinstance(datamodule, SupportsFingerprint) else {}


def get_architecture_names(model_class: Any) -> tuple[str, ...]:
    """Return the constructor arguments that change what the weights mean, even where their shapes stay the same."""
    return ("network", *model_class.ARCHITECTURE) if isinstance(model_class, HasArchitecture) else ("network",)


class CheckpointValidator(Callback):
    """Compares a checkpoint with the command that opens it, and stores what a later comparison needs."""

    def __init__(self, context: RunContext) -> None:
        self.context = context

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.context.checkpoint:
            self._require_same_architecture(pl_module, parse_checkpoint_config(self.context.checkpoint))
            self.shape_hook = pl_module.register_load_state_dict_pre_hook(_require_same_shapes)  # type: ignore[no-untyped-call]

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.shape_hook.remove()
        if trainer.state.fn == TrainerFn.FITTING:
            _require_same_data(trainer, get_metadata(checkpoint))
            self._require_remaining_work(trainer, checkpoint)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        metadata = get_metadata(checkpoint)
        metadata["data"] = get_data_fingerprint(trainer)
        metadata["stopped_early"] = trainer.should_stop
        datamodule = get_datamodule(trainer)
        if isinstance(datamodule, DataModule):
            metadata["lineage"] = datamodule.lineage.to_dict()
            metadata["split"] = datamodule.split_state

    def _require_same_architecture(self, model: LightningModule, saved_config: dict[str, Any]) -> None:
        def get_architecture(config: dict[str, Any]) -> dict[str, Any]:
            arguments = config["model"].get("init_args") or {}
            architecture = {f"model.{name}": arguments.get(name) for name in get_architecture_names(type(model))}
            return {"model": config["model"]["class_path"]} | architecture

        current = get_architecture(yaml.safe_load(self.context.config))
        _reject_network_changes(describe_differences(get_architecture(saved_config), current))

    def _require_remaining_work(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        step = checkpoint["global_step"]
        metadata = get_metadata(checkpoint)
        saved = yaml.safe_load(metadata["config"])["trainer"]
        current = yaml.safe_load(self.context.config)["trainer"]
        if 0 <= trainer.max_steps <= step:
            reason = f"has already reached its target of {trainer.max_steps} steps. Raise --trainer.max_steps"
        elif trainer.max_epochs is not None and 0 <= trainer.max_epochs <= read_completed_epoch_count(checkpoint):
            reason = f"has already reached its target of {trainer.max_epochs} epochs. Raise --trainer.max_epochs"
        elif metadata["stopped_early"] and all(saved[key] == current[key] for key in STOP_SETTINGS):
            reason = f"has already finished: it stopped early at step {step}. Raise its patience or its time limit"
        else:
            return

        record = read_run_record(self.context.resumed_directory)
        only_export_remains = self.context.resumes_in_place and (record is None or record.status != "finished")
        if not only_export_remains or 0 <= trainer.max_steps < step:
            raise UserError(f"The run in {self.context.checkpoint} {reason} to train further.")
        trainer.should_stop = True


def _require_same_data(trainer: Trainer, metadata: CheckpointMetadata) -> None:
    fingerprint = get_data_fingerprint(trainer)
    if metadata.get("is_fingerprint_partial"):
        fingerprint = {key: value for key, value in fingerprint.items() if key in metadata["data"]}
    if changes := describe_differences(metadata["data"], fingerprint):
        raise DataChangedError(format_truncated_list(changes, 4, "; "))


def _require_same_shapes(module: nn.Module, saved_state: dict[str, Any], *_: Any) -> None:
    def get_shapes(state: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value.shape) for name, value in state.items() if isinstance(value, Tensor)}

    _reject_network_changes(describe_differences(get_shapes(saved_state), get_shapes(module.state_dict())))


def _reject_network_changes(changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"The network has changed since the checkpoint: {format_truncated_list(changes, 4, '; ')}. Undo that, or "
            "start a new run from these weights with --init_from instead of --ckpt_path."
        )
