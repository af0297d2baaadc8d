"""Images and text for whichever Lightning loggers a run has."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger


def log_image(trainer: Trainer, tag: str, image: NDArray[np.uint8]) -> None:
    """Log an (H, W, 3) image at the current step. A logger without image support gets a PNG in its directory."""
    if not trainer.is_global_zero:
        return
    step = trainer.global_step
    filename = f"images/{tag.replace('/', '_')}_step_{step}.png"
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(tag, image, step, dataformats="HWC")
        elif isinstance(logger, MLFlowLogger):
            logger.experiment.log_image(logger.run_id, image, filename)
        elif isinstance(logger, WandbLogger):
            logger.log_image(tag, [image], step)
        elif logger.log_dir:
            path = Path(logger.log_dir, filename)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)


def log_text(trainer: Trainer, tag: str, text: str) -> None:
    """Log text at the current step, as `log_image` logs an image."""
    if not trainer.is_global_zero:
        return
    step = trainer.global_step
    filename = f"text/{tag.replace('/', '_')}_step_{step}.txt"
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text(tag, text, step)
        elif isinstance(logger, MLFlowLogger):
            logger.experiment.log_text(logger.run_id, text, filename)
        elif isinstance(logger, WandbLogger):
            logger.log_text(tag, ["text"], [[text]], step=step)
        elif logger.log_dir:
            path = Path(logger.log_dir, filename)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
