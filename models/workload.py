"""The base class of models that need their own kind of DataModule."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, override

from pytorch_lightning import LightningModule

from rehearse.core.lightning_internals import get_datamodule
from rehearse.errors import UserError


class Workload[Data](LightningModule):
    """A LightningModule that is tied to one DataModule class.

    Attributes:
        DATAMODULE_CLASS: The DataModule that it needs.
        EXAMPLE_CONFIG: A shipped config that pairs the two, for error messages.
        EXPORT_UNSUPPORTED_REASON: Why `export` rejects the model, if it does.
        results_folder: The output directory of the current evaluation.
        trusted_paths: The import paths and environment ids that the user named in this command.
    """

    DATAMODULE_CLASS: type[Data]
    EXAMPLE_CONFIG: ClassVar[str]
    EXPORT_UNSUPPORTED_REASON: ClassVar[str | None] = None
    results_folder: Path | None = None
    trusted_paths: Collection[str] = ()

    @property
    def data(self) -> Data:
        data = get_datamodule(self.trainer)
        if not isinstance(data, self.DATAMODULE_CLASS):
            raise UserError(
                f"{type(self).__name__} needs {self.DATAMODULE_CLASS.__name__}. Start from --config "
                f"{self.EXAMPLE_CONFIG}."
            )
        return data

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Lightning would keep the previous gradients in memory through the forward pass.
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            for optimizer in self.trainer.optimizers:
                optimizer.zero_grad()
