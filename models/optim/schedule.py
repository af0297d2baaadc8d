"""Learning-rate schedules."""

import math

from pytorch_lightning.utilities.types import LRSchedulerConfigType
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def build_warmup_cosine_schedule(
    optimizer: Optimizer, warmup_steps: int, decay_steps: int | None, min_lr_ratio: float = 0.01
) -> LRSchedulerConfigType:
    """Return a linear warm-up times a cosine that reaches `min_lr_ratio` at `decay_steps` and stays there."""

    def get_lr_factor(step: int) -> float:
        warmup = min(1, (step + 1) / (warmup_steps + 1))
        cosine = (1 + math.cos(math.pi * min(1, step / decay_steps))) / 2 if decay_steps else 1.0
        return warmup * (1 - (1 - min_lr_ratio) * (1 - cosine))

    return {"scheduler": LambdaLR(optimizer, get_lr_factor), "interval": "step"}
