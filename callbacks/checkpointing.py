"""When checkpoints are written, and which are kept."""

import math
import signal
import time
from pathlib import Path
from typing import Any, Literal, override

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from rehearse.callbacks.gradients import GradientGuard
from rehearse.callbacks.signals import SignalHandler
from rehearse.core.console import print_warning
from rehearse.core.distributed import HostChannel
from rehearse.core.files import link_or_copy
from rehearse.core.lightning_internals import align_validation_to_steps, disable_sigterm_broadcast, run_validation_loop
from rehearse.core.validation import require_positive
from rehearse.errors import Interrupted
from rehearse.models.hooks import HasMonitor, HasMonitorMode, HasPolicyRule
from rehearse.storage.checkpoint_io import get_metadata
from rehearse.storage.checkpoint_ranking import CheckpointRanking
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_directory import RunDirectory

DEFAULT_MONITOR = "val/loss"


class CheckpointManager(Checkpoint):
    """Writes last.ckpt, ranks validated checkpoints, and stops the run when a signal asks for it.

    It acts only between steps, just before the next one starts. By then the finished step's validation, schedulers and
    early stopping have run, so a resumed run has nothing to replay.

    Args:
        every_minutes: The longest time between two saves.
        every_n_steps: The most steps between two saves.
        keep_best: How many of the best validated checkpoints to keep.
        keep_every_n_steps: Keep step=N.ckpt at each multiple of this step count, whatever its metric.
        monitor: The validation metric that ranks checkpoints. By default the model's `monitor`, or val/loss.
        mode: Whether the metric's lowest or highest value is best. By default the model's `monitor_mode`, or min.
        keep_initial: Whether to validate the untrained model too, and keep it as initial.ckpt.
    """

    def __init__(
        self,
        context: RunContext,
        directory: RunDirectory,
        gradient_guard: GradientGuard,
        signals: SignalHandler,
        every_minutes: float = 3.0,
        every_n_steps: int = 10_000,
        keep_best: int = 5,
        keep_every_n_steps: int | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        keep_initial: bool = False,
    ) -> None:
        require_positive("checkpoint", every_minutes=every_minutes, every_n_steps=every_n_steps)
        require_positive("checkpoint", keep_best=keep_best, keep_every_n_steps=keep_every_n_steps)
        self.context = context
        self.directory = directory
        self.gradient_guard = gradient_guard
        self.signals = signals
        self.every_minutes = every_minutes
        self.every_n_steps = every_n_steps
        self.keep_best = keep_best
        self.keep_every_n_steps = keep_every_n_steps
        self.monitor = monitor or ""
        self.mode = mode
        self.keep_initial = keep_initial

        self.last_save_time = -math.inf
        self.saved_step: int | None = None
        self.validated_step: int | None = None
        self.unranked_value: float | None = None  # of a validation whose weights are not saved yet
        self.epoch = 0  # of the latest step

    @property
    def ranking(self) -> CheckpointRanking:
        directory = self.directory.last_checkpoint.parent
        return CheckpointRanking(directory, self.monitor, self.mode or "min", self.keep_best)

    def get_best_metric(self) -> dict[str, Any] | None:
        ranking = self.ranking.read()
        return {"name": self.monitor, "value": ranking[0].value, "step": ranking[0].step} if ranking else None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        model_monitor = pl_module.monitor if isinstance(pl_module, HasMonitor) else DEFAULT_MONITOR
        self.monitor = self.monitor or model_monitor
        if self.mode is None and self.monitor == model_monitor and isinstance(pl_module, HasMonitorMode):
            self.mode = pl_module.monitor_mode

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.host_channel = HostChannel()
        disable_sigterm_broadcast(trainer)  # the channel carries signals without a host sync
        align_validation_to_steps(trainer)  # within a step, the validated weights would change before the save
        if self.context.resumes_in_place:
            self.last_save_time = time.monotonic()
            self.saved_step = trainer.global_step
        if self.keep_initial and not self.context.checkpoint:
            self._validate(trainer)
            self._save(trainer)
            if trainer.is_global_zero:
                last_path = self.directory.last_checkpoint
                link_or_copy(last_path, last_path.with_name("initial.ckpt"))

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handle_step_boundary(trainer)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx and batch_idx % trainer.accumulate_grad_batches == 0:
            self._handle_step_boundary(trainer)
        self.epoch = trainer.current_epoch

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.validated_step = trainer.global_step
        if self.monitor in trainer.callback_metrics:
            self.unranked_value = float(trainer.callback_metrics[self.monitor])

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The file is written before the final validation, which an extended run's early stopping must not see. It
        # becomes last.ckpt afterwards, so a run that is killed in that validation repeats it.
        temporary_path = self._write_temporary(trainer)
        try:
            if self.validated_step != trainer.global_step:
                self._validate(trainer)
            self._publish(trainer, temporary_path)
        finally:
            if trainer.is_global_zero:
                temporary_path.unlink(missing_ok=True)
        if self.validated_step is not None and self.monitor not in trainer.callback_metrics:
            logged = ", ".join(trainer.callback_metrics)
            print_warning(f"No best.ckpt: set --checkpoint.monitor to a logged metric ({logged}).")

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        rule = pl_module.policy_rule if isinstance(pl_module, HasPolicyRule) else "best"
        get_metadata(checkpoint)["policy_rule"] = rule

    def _validate(self, trainer: Trainer) -> None:
        if trainer.enable_validation:
            run_validation_loop(trainer)

    def _is_kept_step(self, step: int) -> bool:
        return self.keep_every_n_steps is not None and step > 0 and step % self.keep_every_n_steps == 0

    def _handle_step_boundary(self, trainer: Trainer) -> None:
        save_interval_elapsed = time.monotonic() - self.last_save_time >= 60 * self.every_minutes
        stop_flags = [self.signals.received, int(save_interval_elapsed)]
        signal_number, is_save_due = self.host_channel.all_reduce_max(stop_flags)
        step = trainer.global_step
        is_scheduled = step % self.every_n_steps == 0 or self._is_kept_step(step)
        if step != self.saved_step and (
            signal_number or is_save_due or is_scheduled or self.unranked_value is not None
        ):
            self._save(trainer)
        if signal_number:
            name = signal.Signals(signal_number).name
            raise Interrupted(f"Interrupted by {name}. Step {step} is saved.", signal_number)

    def _save(self, trainer: Trainer) -> None:
        self._publish(trainer, self._write_temporary(trainer))

    def _write_temporary(self, trainer: Trainer) -> Path:
        self.gradient_guard.require_finite(trainer, check_weights=True)
        temporary_path = self.directory.last_checkpoint.with_name(".next.partial")
        trainer.save_checkpoint(temporary_path, weights_only=False)
        return temporary_path

    def _publish(self, trainer: Trainer, temporary_path: Path) -> None:
        """Rename to last.ckpt last: a run that is killed earlier repeats this step, and so still ranks and keeps it."""
        step = trainer.global_step
        if trainer.is_global_zero:
            if self.unranked_value is not None and math.isfinite(self.unranked_value):
                self.ranking.add(temporary_path, self.epoch, step, self.unranked_value)
            if self._is_kept_step(step):
                link_or_copy(temporary_path, temporary_path.with_name(f"step={step}.ckpt"))
            temporary_path.replace(self.directory.last_checkpoint)
        self.unranked_value = None
        self.last_save_time = time.monotonic()
        self.saved_step = step
