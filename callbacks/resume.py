"""Restoring a run's exact position. The order of the data is restored by `datamodules/loaders.py`."""

from typing import Any, override

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from rehearse.core.distributed import all_gather_objects
from rehearse.core.lightning_internals import (
    finish_restart,
    get_started_batch_count,
    get_total_batch_count,
    set_batch_progress,
    write_loop_progress,
)
from rehearse.core.rng import get_rng_state, seed_host_generators, set_rng_state
from rehearse.storage.checkpoint_io import get_metadata


class ExactResume(Callback):
    """Saves and restores the position in the epoch, each rank's RNG state and the latest metrics."""

    def __init__(self) -> None:
        # As of the latest finished batch.
        self.epoch = 0
        self.epoch_batch_count = 0
        self.total_batch_count = 0
        self.is_epoch_finished = False
        self.saved_state: dict[str, Any] | None = None

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.saved_state = get_metadata(checkpoint)["resume"]

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = self.saved_state
        if saved or trainer.global_rank:
            # Each rank needs its own dropout masks. The seed stays in effect for whatever has no saved state.
            entropy = [torch.initial_seed(), trainer.global_rank, trainer.global_step]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            torch.manual_seed(seed)
            seed_host_generators(seed)
        if not saved:
            return
        if len(saved["random"]) == trainer.world_size:
            set_rng_state(saved["random"][trainer.global_rank], pl_module.device)
        # A plateau scheduler reads these at the end of the epoch, even if no validation has run since.
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in saved["metrics"].items()})
        for optimizer in trainer.optimizers:
            match_state_layout(optimizer)
        self._restore_position(trainer, saved)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.saved_state:
            finish_restart(trainer)
            self.saved_state = None
        self.epoch = trainer.current_epoch
        self.is_epoch_finished = trainer.is_last_batch
        self.epoch_batch_count = batch_idx + 1
        self.total_batch_count += 1

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.is_epoch_finished:
            write_loop_progress(checkpoint, self.epoch + 1, 0, self.total_batch_count)
        else:
            write_loop_progress(checkpoint, self.epoch, self.epoch_batch_count, self.total_batch_count)
        checkpoint["epoch"] = self.epoch
        get_metadata(checkpoint)["resume"] = {
            "random": all_gather_objects(get_rng_state(pl_module.device)),
            "epoch_length": trainer.num_training_batches,
            "accumulated": trainer.accumulate_grad_batches,
            "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        }

    def _restore_position(self, trainer: Trainer, saved: dict[str, Any]) -> None:
        accumulation = trainer.accumulate_grad_batches
        batch_count = get_started_batch_count(trainer)
        if saved["epoch_length"] != trainer.num_training_batches:  # a new batch size: keep the fraction of the epoch
            batch_count = int(batch_count * trainer.num_training_batches // saved["epoch_length"])
        self.epoch = trainer.current_epoch
        self.epoch_batch_count = batch_count // accumulation * accumulation
        if saved["accumulated"] == accumulation:
            self.total_batch_count = get_total_batch_count(trainer)
        else:
            self.total_batch_count = trainer.global_step * accumulation
        set_batch_progress(trainer, self.epoch_batch_count, self.total_batch_count)


def match_state_layout(optimizer: Optimizer) -> None:
    """Give restored moments the strides of their parameters, which are channels-last on some devices only.

    A fused optimizer pairs elements by their position in memory, so another layout would corrupt the update.
    """
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
