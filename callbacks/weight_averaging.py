"""An exponential moving average of the weights, for `--ema_decay`."""

from collections.abc import Callable
from typing import Any, override

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from rehearse.errors import UserError

TRAINING_WEIGHTS_KEY = "current_model_state"  # as in Lightning's `WeightAveraging`
WARMUP_UPDATES = 9  # the average spans about the last tenth of the updates, until the decay's own span is shorter


class WeightAverager(Callback):
    """Keeps the average, validates with it, and stores it as the checkpoint's `state_dict`.

    Lightning's own callback copies the model before the data has determined its layers, keeps the copy on the CPU, and
    restores the training weights before a model's `on_validation_epoch_end` runs its rollouts.

    Args:
        decay: The weight of the previous average in each update. With None, nothing is averaged, but a checkpoint of
            an averaged run still resumes from its training weights.
        should_update: Takes the zero-based index of a finished step. By default every step updates the average.
        has_warmup: Whether the decay rises from 0. Without it, a short run's average is mostly its initial weights.
    """

    def __init__(
        self,
        decay: float | None,
        should_update: Callable[[int], bool] = lambda step_index: True,
        has_warmup: bool = True,
    ) -> None:
        if decay is not None and not 0 <= decay < 1:
            raise UserError(f"--ema_decay must be at least 0 and below 1, but is {decay}.")
        self.decay = decay
        self.should_update = should_update
        self.has_warmup = has_warmup
        self.weights: dict[str, Tensor] = {}  # the model's own floating-point parameters and buffers
        self.averages: dict[str, Tensor] = {}
        self.restored_averages: dict[str, Tensor] = {}
        self.update_count = 0
        self.last_step = 0

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if TRAINING_WEIGHTS_KEY in checkpoint:
            pl_module.load_state_dict(checkpoint[TRAINING_WEIGHTS_KEY])
            self.restored_averages = checkpoint["state_dict"]
            self.update_count = int(checkpoint["averaging_state"]["n_averaged"])

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.last_step = trainer.global_step
        if self.decay is not None:
            state = pl_module.state_dict()
            self.weights = {name: x for name, x in state.items() if isinstance(x, Tensor) and x.is_floating_point()}
            self.averages = {
                name: x.clone().copy_(self.restored_averages.get(name, x)) for name, x in self.weights.items()
            }
        self.restored_averages = {}

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self.decay is None or trainer.global_step == self.last_step:
            return
        self.last_step = trainer.global_step
        if self.should_update(trainer.global_step - 1):
            weight = 1 - self.decay
            if self.has_warmup or not self.update_count:
                weight = max(weight, WARMUP_UPDATES / (WARMUP_UPDATES + self.update_count))
            torch._foreach_lerp_(list(self.averages.values()), list(self.weights.values()), weight)
            self.update_count += 1

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.update_count and self.averages:
            self.training_weights = [weight.clone() for weight in self.weights.values()]
            torch._foreach_copy_(list(self.weights.values()), list(self.averages.values()))

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.update_count and self.averages:
            torch._foreach_copy_(list(self.weights.values()), self.training_weights)
            self.training_weights = []

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.update_count and self.averages:
            checkpoint[TRAINING_WEIGHTS_KEY] = checkpoint["state_dict"]
            checkpoint["state_dict"] = checkpoint["state_dict"] | self.averages
            checkpoint["averaging_state"] = {"n_averaged": torch.tensor(self.update_count)}
