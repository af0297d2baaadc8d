"""Exporting the run's policy when training ends."""

from typing import override

from pytorch_lightning import Callback, LightningModule, Trainer

from rehearse.core.console import print_info
from rehearse.models.hooks import SupportsExportInvalidation, SupportsFinalExport
from rehearse.storage.checkpoint_io import read_checkpoint
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_directory import RunDirectory
from rehearse.storage.run_policy import find_run_policy


class PolicyExporter(Callback):
    """Loads the weights of the run's policy into the model, and calls its `export`."""

    def __init__(self, context: RunContext, directory: RunDirectory) -> None:
        self.context = context
        self.directory = directory

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (
            trainer.is_global_zero
            and self.context.resumes_in_place
            and isinstance(pl_module, SupportsExportInvalidation)
        ):
            pl_module.invalidate_export(self.directory.path)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        policy = find_run_policy(self.directory.path)
        print_info(policy.describe())
        if isinstance(pl_module, SupportsFinalExport):
            pl_module.load_state_dict(read_checkpoint(policy.path, mmap=True)["state_dict"])
            pl_module.export(self.directory.path)
