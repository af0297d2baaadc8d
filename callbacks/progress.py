"""Progress: a live bar on a terminal, and plain lines in a log."""

import math
import time
from datetime import timedelta
from typing import Any, override

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from rich import get_console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from rehearse.callbacks.metrics import TrainingMetrics, get_validation_metrics
from rehearse.core.console import print_info
from rehearse.core.lightning_internals import get_datamodule
from rehearse.core.steps import compute_final_step
from rehearse.datamodules.base import SupportsStatus
from rehearse.datamodules.loaders import HasExpectedBatches

REFRESH_INTERVAL_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 30.0


class _Meter:
    """The progress of one loop. Its speed excludes the first item, which includes warm-up."""

    def __init__(self, name: str, unit: str, total: int | None, task: TaskID) -> None:
        self.name = name
        self.unit = unit
        self.total = total
        self.task = task
        self.first_count: int | None = None
        self.first_time = 0.0
        self.last_display_time = time.monotonic()

    def describe(self, count: int, now: float) -> str:
        parts = [f"{self.unit} {count}/{self.total or '?'}"]
        if self.first_count is not None and count > self.first_count:
            seconds = (now - self.first_time) / (count - self.first_count)
            parts.append(f"{seconds:.2f} s/{self.unit}" if seconds >= 1 else f"{1 / seconds:.1f} {self.unit}/s")
            if self.total:
                parts.append(f"{timedelta(seconds=round(seconds * (self.total - count)))} left")
        return "  ".join(parts)


class RunProgress(ProgressBar):
    """One bar for the whole run, with speed and remaining time, and one line for each validation."""

    def __init__(self, metrics: TrainingMetrics | None = None) -> None:
        super().__init__()
        self.metrics = metrics
        self.meters: list[_Meter] = []  # a stack: a validation runs inside the training loop
        self.enabled = True
        self.batch_count = 0
        console = get_console()
        self.is_interactive = console.is_interactive
        columns = (
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[text]}", markup=False),
        )
        self.bar = Progress(*columns, console=console, auto_refresh=False, transient=True)

    @override
    def disable(self) -> None:
        self.enabled = False

    @override
    def enable(self) -> None:
        self.enabled = True

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step
        self._start_meter("Training", "step", compute_final_step(trainer) or math.inf, self.step)

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            self._display(self.step, force=self.meters[-1].first_count is None)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.enabled:
            print_info(f"Training  {self._format_progress(self.step, time.monotonic())}")
        self._stop_meter()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_meter("Validation", "batch", self.total_val_batches)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_meter()
        if self.metrics and not trainer.sanity_checking:
            values = (f"{name} {value:.4g}" for name, value in get_validation_metrics(trainer).items())
            print_info(f"Validation at step {trainer.global_step}: {'  '.join(values)}")

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_meter("Test", "batch", sum(trainer.num_test_batches))

    @override
    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = trainer.predict_dataloaders
        expected_count = loader.expected_batches if isinstance(loader, HasExpectedBatches) else None
        self._start_meter("Prediction", "batch", expected_count or sum(trainer.num_predict_batches))

    @override
    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.batch_count += 1
        self._display(self.batch_count)

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_meter()

    on_test_batch_end = on_validation_batch_end
    on_predict_batch_end = on_validation_batch_end
    on_predict_end = on_test_end

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        while self.meters:
            self._stop_meter()

    def _start_meter(self, name: str, unit: str, total: float, completed: int = 0) -> None:
        known_total = int(total) if total < math.inf else None
        self.batch_count = 0
        task = self.bar.add_task(name, total=known_total, completed=completed, text="starting")
        self.meters.append(_Meter(name, unit, known_total, task))
        if self.is_interactive and self.enabled:
            self.bar.start()
            self.bar.console.show_cursor()  # a second Ctrl-C exits without restoring it

    def _stop_meter(self) -> None:
        self.bar.remove_task(self.meters.pop().task)
        if not self.meters and self.bar.live.is_started:
            self.bar.stop()

    def _display(self, count: int, force: bool = False) -> None:
        meter = self.meters[-1]
        now = time.monotonic()
        if meter.first_count is None:
            meter.first_count = count
            meter.first_time = now
        interval = REFRESH_INTERVAL_SECONDS if self.is_interactive else LOG_INTERVAL_SECONDS
        if not self.enabled or not (force or now - meter.last_display_time >= interval):
            return
        meter.last_display_time = now
        if self.is_interactive:
            self.bar.update(meter.task, completed=count, text=self._format_progress(count, now), refresh=True)
        else:
            print_info(f"{meter.name}  {self._format_progress(count, now)}")

    def _format_progress(self, count: int, now: float) -> str:
        meter = self.meters[-1]
        parts = [meter.describe(count, now)]
        if meter.unit == "step":
            if self.metrics and self.metrics.latest:
                parts.append(f"loss {self.metrics.latest['loss']:.4g}")
            datamodule = get_datamodule(self.trainer)
            if isinstance(datamodule, SupportsStatus) and callable(datamodule.status):
                parts.append(datamodule.status())
        return "  ".join(parts).rstrip()
