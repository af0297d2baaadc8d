"""Turning signals into a request to stop after the current step."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, override

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from rehearse.core.config import get_launcher_rank
from rehearse.core.stop_signals import STOP_SIGNALS

# Launchers forward a Ctrl-C that the terminal has already delivered, which is not a second key press.
DUPLICATE_SIGINT_SECONDS = 0.02


def is_lightning_subprocess(trainer: Trainer) -> bool:
    """Return whether rank 0 started this process for another device, as opposed to torchrun or SLURM."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return isinstance(environment, LightningEnvironment) and trainer.local_rank > 0


class SignalHandler(Callback):
    """Records the first stop signal in `received`. A second Ctrl-C exits at once."""

    def __init__(self) -> None:
        self.received = 0
        self.first_sigint_time: float | None = None
        self.previous_handlers: dict[signal.Signals, Any] = {}

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for signal_number in STOP_SIGNALS:
            is_under_nohup = signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN
            if not is_under_nohup:
                self.previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        if is_lightning_subprocess(trainer):
            threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has since installed its own handler, which broadcasts from inside the handler and exits with 0.
        signal.signal(signal.SIGTERM, self._handle_signal)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for signal_number, handler in self.previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self.received = self.received or int(signal_number)
        if signal_number != signal.SIGINT:
            return
        if self.first_sigint_time is None:
            self.first_sigint_time = time.monotonic()
            if not get_launcher_rank(local=True):
                with suppress(OSError):  # the same Ctrl-C may have ended the reader of this pipe
                    os.write(2, b"\nSaving after this step. Press Ctrl-C again to exit at once.\n")
        elif time.monotonic() - self.first_sigint_time > DUPLICATE_SIGINT_SECONDS:
            os._exit(128 + signal_number)


def _exit_with_parent(parent_pid: int) -> None:
    """Without this, a GPU rank waits half an hour for a rank 0 that was killed."""
    while os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)
