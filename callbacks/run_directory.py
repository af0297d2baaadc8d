"""Creating or reopening the directory of a training run."""

from pathlib import Path
from typing import override

from pytorch_lightning import Callback, LightningModule, Trainer

from rehearse.core.console import print_info
from rehearse.core.distributed import run_on_rank_zero
from rehearse.core.files import write_text_atomically
from rehearse.core.lightning_internals import get_datamodule
from rehearse.datamodules.base import DataModule
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_directory import CHECKPOINT_DIRECTORY, CONFIG_FILENAME, RunDirectory, create_version_directory


class RunDirectorySetup(Callback):
    """Opens a new `<root>/<Model>/version_N` or, when resuming a run's last.ckpt, that run's directory."""

    def __init__(self, context: RunContext, directory: RunDirectory) -> None:
        self.context = context
        self.directory = directory

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Locked before the Trainer reads the checkpoint, so that no other process can save a newer one.
        if path := self.context.resumed_directory:
            run_on_rank_zero(trainer, lambda: self._lock_existing(path))

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        datamodule = get_datamodule(trainer)
        if isinstance(datamodule, DataModule):
            datamodule.train_dataloader()  # rejects too little data before a directory exists
        path = self.context.resumed_directory
        self.directory.open(path or run_on_rank_zero(trainer, lambda: self._create(type(pl_module).__name__)))
        print_info(f"Run directory: {self.directory.path}")

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.context.resumes_in_place and trainer.is_global_zero:
            path = self.directory.path / f"config_from_step_{trainer.global_step}.yaml"
            write_text_atomically(path, self.context.config)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.directory.release_lock()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.directory.release_lock()

    def _lock_existing(self, path: Path) -> None:
        self.directory.acquire_lock(path)
        for pattern in (".next.partial", "..next.partial.partial", ".*.ckpt.partial"):
            for leftover in (path / CHECKPOINT_DIRECTORY).glob(pattern):
                leftover.unlink()

    def _create(self, model_name: str) -> Path:
        path = create_version_directory(self.context.root / model_name)
        self.directory.acquire_lock(path)
        write_text_atomically(path / CONFIG_FILENAME, self.context.config)
        return path
