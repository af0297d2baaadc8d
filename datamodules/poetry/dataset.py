"""Poems as one flat run of tokens. A poem is its title if any, its form's token, its text, and the end token."""

import random
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rehearse.datamodules.poetry.cleaning import FREE, MAX_TITLE_LENGTH, PUNCTUATION, Poem
from rehearse.datamodules.poetry.prosody import analyze_prosody, get_tone_table
from rehearse.datamodules.poetry.vocabulary import EOS_TOKEN, FORM_TOKENS, UNKNOWN_TOKEN, Vocabulary

MAX_TEXT_LENGTH = 96  # a longer poem is cut between lines
TOKEN_MULTIPLE = 64  # each new shape costs a kernel's compilation, so training batches are trimmed to a few sizes
REGULARITY_PROBABILITY = 0.5  # that a training poem shows its regularity


class Regularity(IntEnum):
    """Whether a poem keeps the rules of tone and rhyme. Held-out poems are scored without it."""

    UNKNOWN = 0
    REGULAR = 1
    IRREGULAR = 2


class Batch(NamedTuple):
    """N tokens of B poems, of which the longest has L. Only attention lays them out as a rectangle.

    Attributes:
        tokens: (N,)
        positions: (N,) counted from 1 at the form's token, and 0 in a title.
        pad_indices: (B, L) each poem's indices into `tokens`. Those past its end are padding.
        unpad_indices: (N,) each token's index in the flattened (B, L) layout.
        loss_indices: (M,) the indices that predict a token of the text.
        targets: (M,) those tokens.
        titles: (B, characters) each poem's title, padded with the unknown token.
        regularities: (B,)
    """

    tokens: Tensor
    positions: Tensor
    pad_indices: Tensor
    unpad_indices: Tensor
    loss_indices: Tensor
    targets: Tensor
    titles: Tensor
    regularities: Tensor


class PoemDataset:
    """Poems, or the parts of long ones. In training, each shows its title with a chance of `title_probability`."""

    def __init__(self, poems: list[Poem], vocabulary: Vocabulary, title_probability: float, training: bool) -> None:
        self.vocabulary = vocabulary
        self.title_probability = title_probability
        self.training = training
        self.passages, self.incomplete_indices = _split_long_poems(poems)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, index: int) -> tuple[list[int], list[int]]:
        """The title's tokens, and the rest."""
        poem = self.passages[index]
        title = self.vocabulary.encode(poem.title) if random.random() < self.title_probability else []
        body = [FORM_TOKENS[poem.form], *self.vocabulary.encode(poem.text)]
        if index not in self.incomplete_indices:
            body.append(EOS_TOKEN)
        return [token for token in title if token != UNKNOWN_TOKEN], body

    def batch(self, indices: list[int]) -> Batch:
        tokens = []
        positions = []
        targets = []
        lengths = []
        titles = np.full((len(indices), MAX_TITLE_LENGTH), UNKNOWN_TOKEN)
        for row, (title, body) in enumerate(map(self.__getitem__, indices)):
            titles[row, : len(title)] = title
            tokens += title + body[:-1]
            positions += [0] * len(title) + list(range(1, len(body)))
            targets += title + body[1:]
            lengths.append(len(title) + len(body) - 1)
        count = len(tokens)
        if self.training and count > 8 * TOKEN_MULTIPLE:
            count -= count % TOKEN_MULTIPLE
        columns = np.arange(max(lengths))
        pad_indices = np.minimum(np.cumsum([0, *lengths[:-1]])[:, None] + columns, count - 1)
        unpad_indices = np.flatnonzero(columns < np.array(lengths)[:, None])[:count]
        loss_indices = np.flatnonzero(positions[:count])
        arrays = (
            np.array(tokens[:count]),
            np.array(positions[:count]),
            pad_indices,
            unpad_indices,
            loss_indices,
            np.array(targets)[loss_indices],
            titles,
            np.array([self._sample_regularity(index) for index in indices]),
        )
        return Batch(*map(torch.from_numpy, arrays))

    def _sample_regularity(self, index: int) -> Regularity:
        poem = self.passages[index]
        if not self.training or poem.form == FREE or random.random() >= REGULARITY_PROBABILITY:
            return Regularity.UNKNOWN
        _, pattern, rhyme = analyze_prosody(poem.lines, get_tone_table(self.vocabulary.script))
        return Regularity.REGULAR if pattern and rhyme else Regularity.IRREGULAR


def _split_long_poems(poems: list[Poem]) -> tuple[list[Poem], set[int]]:
    """Return the passages, and the indices of those that do not end their poem."""
    passages: list[Poem] = []
    incomplete_indices = set()
    for poem in poems:
        while len(poem.text) > MAX_TEXT_LENGTH:
            end = 1 + max(poem.text.rfind(mark, 0, MAX_TEXT_LENGTH) for mark in PUNCTUATION)
            incomplete_indices.add(len(passages))
            passages.append(poem._replace(text=poem.text[:end]))
            poem = poem._replace(text=poem.text[end:])
        passages.append(poem)
    return passages, incomplete_indices
