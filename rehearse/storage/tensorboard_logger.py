"""TensorBoard's event files, in the run's directory."""

import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, override

from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from rehearse.storage.run_directory import RunDirectory

FLUSH_INTERVAL_SECONDS = 5


class RunTensorBoardLogger(TensorBoardLogger):
    """Opens its writer on first use, which is after the run directory exists.

    Attributes:
        resumed_step: The step from which the run resumes in place, if it does.
        get_step: Returns the current optimizer step.
    """

    def __init__(self, directory: RunDirectory, resumed_step: int | None, get_step: Callable[[], int]) -> None:
        super().__init__("", name="", version="", default_hp_metric=False)
        self.directory = directory
        self.resumed_step = resumed_step
        self.get_step = get_step
        self.writer: SummaryWriter | None = None

    @property
    @override
    def log_dir(self) -> str:
        return str(self.directory.path) if self.directory.is_open else ""

    @property
    @override
    def save_dir(self) -> str:
        return self.log_dir

    @property
    @override
    def experiment(self) -> Any:
        if not self.directory.is_open or getattr(rank_zero_only, "rank", 0) != 0:
            return DummyLogger().experiment
        if self.writer is None:
            purge_step = None
            if self.resumed_step is not None:
                for path in self.directory.path.glob("events.out.tfevents.*"):
                    _drop_events_after(self.resumed_step, path)
                purge_step = self.resumed_step + 1  # for a TensorBoard that has already read the dropped events
            self.writer = SummaryWriter(self.log_dir, purge_step=purge_step, flush_secs=FLUSH_INTERVAL_SECONDS)
        return self.writer

    @override
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning adds "epoch" where it chose the step itself, and then reports step N as N - 1.
        super().log_metrics(metrics, self.get_step() if "epoch" in metrics else step)

    @override
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Write only the run's own entry. Without a declaration of columns, TensorBoard takes them from all runs."""
        if self.resumed_step is None and (file_writer := self.experiment.file_writer):
            file_writer.add_summary(hparams(params, {})[1])

    @override
    def save(self) -> None:
        """Lightning calls this after each value. Events are flushed on a timer and before each checkpoint instead."""

    @override
    def finalize(self, status: str) -> None:
        if self.writer is not None:
            with suppress(OSError):  # a full disk must not hide the error that ended the run
                self.writer.close()


def _drop_events_after(step: int, path: Path) -> None:
    """Truncate an event file. A record is its length (8 bytes), a checksum (4), the event and a checksum (4)."""
    file_size = path.stat().st_size
    offset = 0
    with path.open("rb+") as file:
        while offset + 12 <= file_size:
            length, _ = struct.unpack("<QI", file.read(12))
            is_truncated = offset + length + 16 > file_size
            if is_truncated or Event.FromString(file.read(length + 4)[:length]).step > step:
                break
            offset += length + 16
        file.truncate(offset)
