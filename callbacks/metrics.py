"""The CSV files of training and validation metrics, and the same values for the loggers."""

import time
from collections import defaultdict
from typing import Any, override

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from rehearse.callbacks.gradients import GradientGuard
from rehearse.core.distributed import all_reduce_mean
from rehearse.core.lightning_internals import get_log_interval
from rehearse.storage.metrics_csv import TRAINING_METRICS_FILENAME, VALIDATION_METRICS_FILENAME, MetricsCSV
from rehearse.storage.run_directory import RunDirectory


def get_validation_metrics(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val")}


class TrainingMetrics(Callback):
    """Logs the first step, the last, and every `log_every_n_steps`. It makes no host sync at any other step.

    The columns are the loss and any other scalars in the dictionary that `training_step` returns, averaged over the
    step's batches and ranks. Time, speed and peak memory are cumulative across resumes.

    Attributes:
        latest: The most recently logged row.
    """

    def __init__(self, directory: RunDirectory, gradient_guard: GradientGuard) -> None:
        self.directory = directory
        self.gradient_guard = gradient_guard
        self.device = torch.device("cpu")
        self.outputs: list[dict[str, Any]] = []  # of the latest step, until it is logged
        self.learning_rates: dict[str, float] = {}
        self.latest: dict[str, float] = {}
        self.restored_seconds = 0.0
        self.restored_gpu_peak_gb = 0.0
        self.start_time: float | None = None

    @property
    def seconds(self) -> float:
        if self.start_time is None:
            return self.restored_seconds
        return self.restored_seconds + time.perf_counter() - self.start_time

    @property
    def gpu_peak_gb(self) -> float:
        peak_bytes = torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else 0
        return max(self.restored_gpu_peak_gb, peak_bytes / 2**30)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.device = pl_module.device
        self.training_csv = MetricsCSV(self.directory.path / TRAINING_METRICS_FILENAME)
        self.validation_csv = MetricsCSV(self.directory.path / VALIDATION_METRICS_FILENAME)
        if trainer.is_global_zero:
            self.training_csv.drop_rows_after(trainer.global_step)
            self.validation_csv.drop_rows_after(trainer.global_step)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.start_time is None:
            self.start_time = time.perf_counter()
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self.outputs = []
            self.learning_rates = {}

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        for index, group in enumerate(optimizer.param_groups):
            name = f"lr-{type(optimizer).__name__}"
            if len(optimizer.param_groups) > 1:
                name += f"/{group.get('name', f'pg{index + 1}')}"
            self.learning_rates[name] = float(group["lr"])

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if outputs:
            self.outputs.append(outputs)
        has_stepped = bool(self.learning_rates)
        if has_stepped and (trainer.global_step == 1 or trainer.global_step % get_log_interval(trainer) == 0):
            self._log_step(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            self.validation_csv.append({"step": trainer.global_step} | get_validation_metrics(trainer))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_step(trainer)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "gpu_peak_gb": self.gpu_peak_gb, "latest": self.latest}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.restored_seconds = state_dict["seconds"]
        self.restored_gpu_peak_gb = state_dict["gpu_peak_gb"]
        self.latest = state_dict["latest"]

    def _log_step(self, trainer: Trainer) -> None:
        if not self.outputs:
            return
        self.gradient_guard.require_finite(trainer)
        losses = _average_scalars(self.outputs)
        losses["loss"] *= trainer.accumulate_grad_batches  # Lightning has divided it
        self.outputs = []

        step = trainer.global_step
        seconds = self.seconds
        self.latest = losses | {
            "grad_norm": float(self.gradient_guard.norm),
            "learning_rate": next(iter(self.learning_rates.values()), 0.0),
            "elapsed_seconds": round(seconds, 4),
            "steps_per_second": round(step / seconds, 4),
            "max_gpu_memory_gb": round(self.gpu_peak_gb, 3),
        }
        if trainer.is_global_zero:
            self.training_csv.append({"step": step} | self.latest)
            scalars = {f"train/{name}": value for name, value in self.latest.items()} | self.learning_rates
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step)


def _average_scalars(outputs: list[dict[str, Any]]) -> dict[str, float]:
    """Average each scalar tensor over the batches that have it and over the ranks, with one host sync."""
    columns = defaultdict(list)
    for output in outputs:
        for name, value in output.items():
            if isinstance(value, Tensor) and value.ndim == 0:
                columns[name].append(value.detach().float())
    means = torch.stack([torch.stack(values).mean() for values in columns.values()])
    return dict(zip(columns, all_reduce_mean(means).tolist(), strict=True))
