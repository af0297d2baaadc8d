"""The template's data: random signals, and what a fixed hidden filter makes of them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rehearse.core.validation import require_at_most, require_non_negative, require_positive
from rehearse.datamodules.base import DataModule

SPLITS = ("train", "val", "test", "predict")


def hidden_filter(seed: int) -> Tensor:
    """The (2, 8, 5) convolution weights that a model should find."""
    return torch.randn(2, 8, 5, generator=torch.Generator().manual_seed(seed)) / math.sqrt(8 * 5)


class Signals:
    """Pairs of an (8, length) signal and its (2, length) target, made on demand."""

    def __init__(self, seeds: range, length: int, weights: Tensor) -> None:
        self.seeds = seeds
        self.length = length
        self.weights = weights

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        signal = torch.randn(8, self.length, generator=torch.Generator().manual_seed(self.seeds[index]))
        return signal, F.conv1d(signal, self.weights, padding="same")


class BoringData(DataModule):
    """Random eight-channel signals, with a two-channel target.

    Args:
        size: Signals in each split.
        length: Time steps in a signal.
        seed: Decides the signals and the hidden filter.
    """

    def __init__(self, size: int = 640, length: int = 64_000, seed: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive("data", size=size, length=length)
        require_at_most("data", 10**9, size=size, length=length)
        require_non_negative("data", seed=seed)
        self.size = size
        self.length = length
        self.seed = seed

    def samples(self, split: str) -> Signals:
        first = self.seed + 1 + SPLITS.index(split) * self.size
        return Signals(range(first, first + self.size), self.length, hidden_filter(self.seed))

    def fingerprint(self) -> dict[str, Any]:
        return {"data.size": self.size, "data.length": self.length, "data.seed": self.seed}
