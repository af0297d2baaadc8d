"""Letting a changed learning rate, weight decay or patience take precedence over restored state."""

import copy
from typing import Any, override

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping

from rehearse.errors import UserError
from rehearse.storage.checkpoint_io import get_metadata


class HyperparameterOverride(Callback):
    """Stores the optimizer and scheduler settings as configured, and on resume applies those that differ now."""

    def __init__(self) -> None:
        self.checkpoint: dict[str, Any] | None = None
        self.configured: dict[str, Any] = {}

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        for callback in trainer.early_stopping_callbacks:
            if isinstance(callback, EarlyStopping) and callback.state_key in checkpoint["callbacks"]:
                checkpoint["callbacks"][callback.state_key]["patience"] = callback.patience

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.configured = {
            "groups": [list(map(_get_group_settings, optimizer.param_groups)) for optimizer in trainer.optimizers],
            "schedulers": [copy.deepcopy(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs],
        }
        if self.checkpoint:  # the Trainer restores the optimizers from this same dictionary next
            self._override_optimizers(self.checkpoint)
            self._override_schedulers(self.checkpoint)
            self.checkpoint = None

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        get_metadata(checkpoint)["configured"] = self.configured

    def _override_optimizers(self, checkpoint: dict[str, Any]) -> None:
        saved_groups = get_metadata(checkpoint)["configured"]["groups"]
        optimizers = zip(checkpoint["optimizer_states"], saved_groups, self.configured["groups"], strict=True)
        for state, old_groups, new_groups in optimizers:
            if [group.get("name") for group in old_groups] != [group.get("name") for group in new_groups]:
                raise UserError(
                    "The optimizer has changed since the checkpoint. Undo that, or start a new run from these weights "
                    "with --init_from instead of --ckpt_path."
                )
            for group, old, new in zip(state["param_groups"], old_groups, new_groups, strict=True):
                changed = _get_changed_values(old, new)
                if "initial_lr" in changed and old["initial_lr"]:  # keep the position on the schedule
                    changed["lr"] = group["lr"] * new["initial_lr"] / old["initial_lr"]
                elif "initial_lr" in group and "initial_lr" not in changed:
                    changed.pop("lr", None)
                group.update(changed)

    def _override_schedulers(self, checkpoint: dict[str, Any]) -> None:
        saved = get_metadata(checkpoint)["configured"]["schedulers"]
        for state, old, new in zip(checkpoint["lr_schedulers"], saved, self.configured["schedulers"], strict=False):
            state.update(_get_changed_values(old, new))


def _get_group_settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _get_changed_values(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in new.items() if key in old and repr(old[key]) != repr(value)}
