"""The output of `validate`, `test` and `predict`."""

import os
from pathlib import Path
from typing import Any, override

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from rehearse.core.console import print_info
from rehearse.core.distributed import run_on_rank_zero
from rehearse.core.files import write_json, write_text_atomically
from rehearse.models.hooks import HasResultsDirectory, SupportsReport
from rehearse.storage.checkpoint_io import get_metadata
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_directory import (
    CONFIG_FILENAME,
    RESULTS_FILENAME,
    RunDirectory,
    create_version_directory,
    find_run_directory,
)
from rehearse.storage.training_curves import TRAINING_CURVES_FILENAME, plot_training_curves


class EvaluationWriter(Callback):
    """Writes to `<run>/epochE/version_M`: results.json with the logged metrics, or each batch's predictions."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.run_directory = find_run_directory(context.checkpoint)
        self.directory = RunDirectory()
        self.origin: dict[str, Any] = {}

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.origin = {
            "checkpoint": get_metadata(checkpoint).get("converted_from", str(self.context.checkpoint)),
            "epoch": int(checkpoint["epoch"]),
            "step": int(checkpoint["global_step"]),
        }

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.directory.open(run_on_rank_zero(trainer, lambda: self._create_directory(type(pl_module).__name__)))
        if isinstance(pl_module, HasResultsDirectory):
            pl_module.results_folder = self.directory.path

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        directory = self.directory.path
        results: dict[str, Any] = {}
        for name, value in trainer.callback_metrics.items():
            print_info(f"{name}: {value:.6g}")
            results[name.removeprefix("test/").removeprefix("val/")] = float(value)
        if trainer.testing and self.run_directory:
            plot_training_curves(self.run_directory, directory / TRAINING_CURVES_FILENAME)
        if isinstance(pl_module, SupportsReport):
            results |= pl_module.report(directory)
        write_json(directory / RESULTS_FILENAME, results | self.origin | {"command": str(trainer.state.fn.value)})  # type: ignore[union-attr]
        print_info(f"Results: {directory / RESULTS_FILENAME}")

    on_validation_start = on_test_start
    on_predict_start = on_test_start
    on_validation_end = on_test_end

    @override
    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if outputs is None:
            return
        directory = self.directory.path / "predictions"
        directory.mkdir(parents=True, exist_ok=True)
        filename = f"{dataloader_idx}-{trainer.global_rank:03}-{batch_idx:07}.pt"  # sorts in sample order
        torch.save(apply_to_collection(outputs, Tensor, lambda x: x.to("cpu", copy=True)), directory / filename)

    @override
    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        print_info(f"Predictions: {self.directory.path}")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Remove a directory that holds nothing but its config."""
        if self.directory.is_open and trainer.is_global_zero:
            config_path = self.directory.path / CONFIG_FILENAME
            if list(self.directory.path.iterdir()) == [config_path]:
                config_path.unlink()
                self.directory.path.rmdir()

    def _create_directory(self, model_name: str) -> Path:
        parent = self.run_directory
        if parent is None or not os.access(parent, os.W_OK):
            parent = create_version_directory(self.context.root / model_name)
        directory = create_version_directory(parent / f"epoch{self.origin['epoch']}")
        write_text_atomically(directory / CONFIG_FILENAME, self.context.config)
        return directory
