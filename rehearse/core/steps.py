"""The length of a run, in optimizer steps."""

import math

from pytorch_lightning import Trainer

from rehearse.core.lightning_internals import get_datamodule, get_started_batch_count
from rehearse.errors import UserError


def compute_final_step(trainer: Trainer) -> int | None:
    """Return the step at which training ends unless it stops early, or None if it has no limit.

    Before the training loop starts, this is the length of an uninterrupted run. Afterwards it counts from the current
    step, since earlier epochs may have had another batch size.
    """
    limits = []
    if trainer.max_steps > 0:
        limits.append(trainer.max_steps)
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        batch_count = _count_epoch_batches(trainer)
        if batch_count < math.inf:
            accumulation = trainer.accumulate_grad_batches
            epoch_start_step = trainer.global_step - get_started_batch_count(trainer) // accumulation
            remaining_epochs = trainer.max_epochs - trainer.current_epoch
            limits.append(epoch_start_step + remaining_epochs * math.ceil(batch_count / accumulation))
    return min(limits, default=None)


def require_final_step(trainer: Trainer) -> int:
    final_step = compute_final_step(trainer)
    if final_step is None:
        raise UserError("The learning-rate schedule needs an end. Give --trainer.max_steps or --trainer.max_epochs.")
    return final_step


def _count_epoch_batches(trainer: Trainer) -> float:
    if trainer.train_dataloader is not None:
        return trainer.num_training_batches
    # `estimated_stepping_batches` would start the loader before a resumed run's counters are restored.
    batch_count = len(get_datamodule(trainer).train_dataloader())
    limit = trainer.limit_train_batches
    return min(batch_count, limit) if isinstance(limit, int) else int(batch_count * limit)
