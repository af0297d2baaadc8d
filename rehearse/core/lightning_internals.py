"""Every use of Lightning's non-public names, outside the LightningCLI subclass. They pin its minor version."""

import math
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy


def get_datamodule(trainer: Trainer) -> Any:
    return trainer.datamodule  # type: ignore[attr-defined]


def get_callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def get_log_interval(trainer: Trainer) -> int:
    return trainer.log_every_n_steps  # type: ignore[attr-defined]


def has_supported_strategy(trainer: Trainer) -> bool:
    """Return whether each rank is the command's own process and holds the whole model, unlike ddp_spawn and FSDP."""
    strategy = trainer.strategy
    if type(strategy).__module__.endswith(("deepspeed", "xla")):
        return False
    if isinstance(strategy, DDPStrategy):
        return strategy._start_method == "popen"
    return isinstance(strategy, SingleDeviceStrategy)


def get_started_batch_count(trainer: Trainer) -> int:
    """Return the number of training batches started in the current epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def get_completed_batch_count(trainer: Trainer) -> int:
    """Return the number of training batches completed in the current epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed


def get_total_batch_count(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def set_batch_progress(trainer: Trainer, epoch_batch_count: int, total_batch_count: int) -> None:
    progress = _make_batch_progress(epoch_batch_count, total_batch_count)
    trainer.fit_loop.epoch_loop.batch_progress.load_state_dict(progress)


def finish_restart(trainer: Trainer) -> None:
    """While the fit loop counts as restarting, it does not step plateau schedulers at the end of an epoch."""
    trainer.fit_loop.on_iteration_done()


def write_loop_progress(checkpoint: dict[str, Any], epoch: int, epoch_batch_count: int, total_batch_count: int) -> None:
    """Store the loop counters as they are at the end of a training batch, from which Lightning repeats nothing.

    Lightning's own counters depend on the hook that saves, and count an epoch that `max_steps` ended as complete.
    """
    started_epochs = epoch + 1 if epoch_batch_count else epoch
    epoch_counters = {"ready": epoch + 1, "started": started_epochs, "processed": epoch, "completed": epoch}
    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"] = {"total": epoch_counters, "current": epoch_counters}
    loop["epoch_loop.batch_progress"] = _make_batch_progress(epoch_batch_count, total_batch_count)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"] - 1


def read_completed_epoch_count(checkpoint: dict[str, Any]) -> int:
    return checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["completed"]


def align_validation_to_steps(trainer: Trainer) -> None:
    """Round the validation interval up to whole optimizer steps."""
    interval = trainer.val_check_batch
    accumulation = trainer.accumulate_grad_batches
    if isinstance(interval, int) and interval != trainer.num_training_batches:
        trainer.val_check_batch = math.ceil(interval / accumulation) * accumulation


def run_validation_loop(trainer: Trainer) -> None:
    """Validate now, from a hook of the training loop."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def convert_batch_counts_to_float(trainer: Trainer) -> None:
    for logged_metric in (trainer._results or {}).values():
        if hasattr(logged_metric, "cumulated_batch_size"):
            logged_metric.cumulated_batch_size = logged_metric.cumulated_batch_size.float()


def _make_batch_progress(epoch_batch_count: int, total_batch_count: int) -> dict[str, Any]:
    def make_counters(count: int) -> dict[str, int]:
        return {"ready": count, "started": count, "processed": count, "completed": count - 1}

    return {
        "total": make_counters(total_batch_count),
        "current": make_counters(epoch_batch_count),
        "is_last_batch": False,
    }


def disable_sigterm_broadcast(trainer: Trainer) -> None:
    """Under DDP, Lightning broadcasts its SIGTERM flag on the device and reads it back at every batch."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
