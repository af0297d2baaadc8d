"""Sending the config to every logger, and continuing a logger's run on resume."""

import csv
import warnings
from pathlib import Path
from typing import Any, override

import yaml
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import CometLogger, CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from rehearse.core.config import flatten_config, get_launcher_rank
from rehearse.core.files import atomic_write, link_or_copy, write_text_atomically
from rehearse.storage.checkpoint_io import get_metadata
from rehearse.storage.run_context import RunContext
from rehearse.storage.tensorboard_logger import RunTensorBoardLogger

RESUME_ARGUMENT_NAMES = ("run_id", "id", "version", "experiment_key")


def get_resume_arguments(logger: Logger) -> dict[str, Any]:
    """Return the constructor arguments that reopen this logger's run."""
    if isinstance(logger, MLFlowLogger):
        return {"run_id": logger.run_id}
    if isinstance(logger, WandbLogger):
        return {"id": logger.version}
    if isinstance(logger, CSVLogger | TensorBoardLogger):
        return {"version": logger.version}
    if isinstance(logger, CometLogger):
        return {"experiment_key": logger.version}
    return {}


def reopen_csv_logger(logger: CSVLogger) -> None:
    """Open the logger's writer so that it appends. By itself it deletes an existing metrics.csv."""
    path = Path(logger.log_dir, "metrics.csv")
    if not path.exists() or get_launcher_rank():
        return
    with atomic_write(path) as temporary_path, warnings.catch_warnings(action="ignore"):
        link_or_copy(path, temporary_path)
        with path.open(newline="") as file:
            logger.experiment.metrics_keys = next(csv.reader(file), [])


class ExperimentLoggers(Callback):
    """Logs the hyperparameters, and stores in each checkpoint what reopens the runs of the user's loggers."""

    def __init__(self, context: RunContext) -> None:
        self.context = context

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        hyperparameters = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in flatten_config(yaml.safe_load(self.context.config)).items()
            if value is not None and not name.startswith("trainer.logger")  # a logger's settings may hold a key
        }
        for logger in trainer.loggers:
            # MLflow rejects a second value for a parameter, so a resumed run keeps its first config.
            if not (self.context.resumes_in_place and isinstance(logger, MLFlowLogger)):
                logger.log_hyperparams(hyperparameters)
            if self.context.resumes_in_place and isinstance(logger, CSVLogger):
                _drop_csv_rows_after(Path(logger.log_dir, "metrics.csv"), trainer.global_step)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not trainer.is_global_zero:
            return
        logger_runs = []
        for logger in trainer.loggers:
            if isinstance(logger, RunTensorBoardLogger):
                logger.experiment.flush()
            else:
                logger.save()
                logger_runs.append({"class_name": type(logger).__name__, "arguments": get_resume_arguments(logger)})
        get_metadata(checkpoint)["logger_runs"] = logger_runs


def _drop_csv_rows_after(path: Path, step: int) -> None:
    if not path.exists():
        return
    header, *lines = path.read_text().splitlines(keepends=True)
    rows = csv.DictReader([header, *lines])
    kept_lines = [line for line, row in zip(lines, rows, strict=False) if int(row["step"] or step + 1) <= step]
    write_text_atomically(path, "".join([header, *kept_lines]))
