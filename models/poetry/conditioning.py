"""What every position knows of the whole poem: its title's characters, and whether it keeps the rules."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rehearse.datamodules.poetry.dataset import Regularity
from rehearse.datamodules.poetry.vocabulary import UNKNOWN_TOKEN

REGULARITY_SCALE = 2


class Conditions(NamedTuple):
    """Two (B, width) vectors, to add before the first block and after the last."""

    inputs: Tensor
    outputs: Tensor

    def select(self, poem_indices: Tensor) -> Conditions:
        return Conditions(*(vectors.index_select(0, poem_indices) for vectors in self))


class ConditionEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.regularity_embedding = nn.Parameter(torch.zeros(len(Regularity), width))
        self.title_projection = nn.Parameter(torch.zeros(2 * width, width))

    def forward(self, titles: Tensor, regularities: Tensor, embedding: Tensor) -> Conditions:
        """`titles` is (B, characters), padded with the unknown token, and `regularities` is (B,)."""
        is_character = (titles != UNKNOWN_TOKEN)[..., None]
        title_sums = (F.embedding(titles, embedding) * is_character).sum(1)
        title_vectors = title_sums * is_character.sum(1).clamp(min=1) ** -0.5
        inputs, outputs = F.linear(title_vectors, self.title_projection).chunk(2, -1)
        return Conditions(inputs + REGULARITY_SCALE * F.embedding(regularities, self.regularity_embedding), outputs)
