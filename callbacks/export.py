"""The callback behind the `export` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from rehearse.core.console import print_info
from rehearse.core.files import ensure_directory
from rehearse.core.lightning_internals import get_datamodule
from rehearse.datamodules.base import DataModule
from rehearse.errors import UserError
from rehearse.models.hooks import SupportsLeRobotExport, SupportsOnnx
from rehearse.models.onnx_export import OnnxExportSpec, verify_outputs, write_onnx
from rehearse.models.workload import Workload


class ExportFinished(Exception):
    """Ends the validation loop that supplied the batch."""


class Export(Callback):
    """Exports at the first validation batch. `directory` appears only if the export matches the checkpoint.

    Args:
        format: "onnx" or "lerobot".
        directory: A new or empty directory.
        repo_id: The Hub repository that the export is meant for, which adds a model card.
    """

    def __init__(self, format: str, directory: Path, repo_id: str | None = None) -> None:
        self.format = format
        self.directory = directory
        self.repo_id = repo_id

    def require_format(self, model_class: type) -> None:
        """Reject an unsupported model before any data is read."""
        if issubclass(model_class, Workload) and model_class.EXPORT_UNSUPPORTED_REASON:
            raise UserError(model_class.EXPORT_UNSUPPORTED_REASON)
        if self.format == "lerobot" and not issubclass(model_class, SupportsLeRobotExport):
            raise UserError(f"{model_class.__name__} has no lerobot format. That is for ACT; use --format onnx.")

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        datamodule = get_datamodule(trainer)
        has_data = not isinstance(datamodule, DataModule) or datamodule.has_data

        def write_export(directory: Path) -> None:
            if self.format == "lerobot" and isinstance(pl_module, SupportsLeRobotExport):
                pairs = pl_module.export_lerobot(directory, batch)
                if self.repo_id:
                    pl_module.write_hub_files(directory, self.repo_id)
            else:
                pairs = write_onnx(_get_onnx_spec(pl_module, batch), directory)
            verify_outputs(pairs, "real input" if has_data else "generated input, as the dataset is absent")

        if not ensure_directory(self.directory, write_export):
            raise UserError(f"{self.directory} is in use. Give --output a new or empty directory.")
        print_info(f"Exported: {self.directory}")
        raise ExportFinished


def _get_onnx_spec(model: LightningModule, batch: Any) -> OnnxExportSpec:
    if isinstance(model, SupportsOnnx):
        return model.onnx_graph(batch)
    example = batch[0] if isinstance(batch, Sequence) else batch
    if not isinstance(example, Tensor):
        raise UserError(f"{type(model).__name__} takes no single tensor. Define `onnx_graph` to export it.")
    return OnnxExportSpec(model, {"input": example}, ["output"], tuple(range(example.ndim)))
