"""The earlier characters that constrain each position of a regulated poem.

Attention can find them, but a short run spends most of its steps on learning where they are.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rehearse.datamodules.poetry.cleaning import FORMS
from rehearse.datamodules.poetry.dataset import MAX_TEXT_LENGTH
from rehearse.datamodules.poetry.prosody import LEVEL_GROUPS
from rehearse.datamodules.poetry.vocabulary import FIRST_HAN_TOKEN, FIRST_PUNCTUATION_TOKEN, FORM_TOKENS

POSITION_COUNT = MAX_TEXT_LENGTH + 2
CONTEXT_COUNT = 5
OPPOSITE = 0  # indices into the contexts of `_get_context_cells`
AFTER_OPPOSITE = 1
RHYMES = slice(3, 5)
NO_CONTEXT = -1
OUTPUT_SCALE = 2  # embeddings are small beside the normalized input that this is added to
CLASS_EMBEDDING_SCALE = 3
RHYME_GATE_SCALE = 0.25


class Contexts(NamedTuple):
    slots: Tensor  # (N,)
    tokens: Tensor  # (N, contexts)
    is_present: Tensor  # (N, contexts)


class MeterEmbedding(nn.Module):
    """An input that tells a position its slot in the form, and the characters that the next one must agree with."""

    context_offsets: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.slot_embedding = nn.Parameter(0.02 * torch.randn(FIRST_PUNCTUATION_TOKEN * POSITION_COUNT, width))
        self.context_projection = nn.Parameter(torch.zeros(width, CONTEXT_COUNT * width))
        self.class_embedding = nn.Parameter(torch.zeros(FIRST_HAN_TOKEN + LEVEL_GROUPS, width))
        self.rhyme_gate = nn.Parameter(torch.zeros(RHYMES.stop - RHYMES.start, width))
        self.register_buffer("context_offsets", compute_context_offsets().flatten(0, 1), persistent=False)

    def find_contexts(self, tokens: Tensor, indices: Tensor, positions: Tensor) -> Contexts:
        form_tokens = tokens[indices - (positions - 1).clamp(min=0)]
        slots = (form_tokens * POSITION_COUNT + positions) * (positions > 0)  # all of a title has slot 0
        offsets = self.context_offsets[slots]
        return Contexts(slots, tokens[indices[:, None] - offsets.clamp(min=0)], offsets != NO_CONTEXT)

    def forward(self, contexts: Contexts, embedding: Tensor) -> Tensor:
        vectors = F.embedding(contexts.tokens, embedding) * contexts.is_present[..., None]
        projected = F.linear(vectors.flatten(1), self.context_projection)
        return OUTPUT_SCALE * (F.embedding(contexts.slots, self.slot_embedding) + projected)

    def append_rhyme_logits(self, hidden_states: Tensor, contexts: Contexts, phonetic_features: Tensor) -> Tensor:
        """Append a logit for each rhyme group: at a couplet's end, a learned gate on the earlier rhymes' groups."""
        is_couplet_end = contexts.is_present[:, OPPOSITE] & ~contexts.is_present[:, AFTER_OPPOSITE]
        is_gated = contexts.is_present[:, RHYMES] & is_couplet_end[:, None]
        gates = RHYME_GATE_SCALE * F.linear(hidden_states, self.rhyme_gate) * is_gated
        groups = _get_rhyme_groups(phonetic_features[contexts.tokens[:, RHYMES]])
        return torch.cat([hidden_states, (gates[..., None] * groups).sum(1)], -1)

    def compute_output_weight(self, embedding: Tensor, phonetic_features: Tensor) -> Tensor:
        """Add a vector for each mark and rhyme. They need large logits, and so large a vector would swamp the input."""
        marks = torch.eye(len(embedding), FIRST_HAN_TOKEN, device=embedding.device)
        classes = torch.cat([marks, phonetic_features[:, :LEVEL_GROUPS]], 1)
        weight = embedding + classes @ (CLASS_EMBEDDING_SCALE * self.class_embedding)
        return torch.cat([weight, _get_rhyme_groups(phonetic_features)], 1)


def _get_rhyme_groups(phonetic_features: Tensor) -> Tensor:
    """Return 1 for each level group that a token is in, padded to a width that suits matrix products."""
    return F.pad(phonetic_features[..., :LEVEL_GROUPS].sign(), (0, -LEVEL_GROUPS % 16))


def compute_context_offsets() -> Tensor:
    """(form tokens, positions, contexts): how many tokens back from an input position each context character is."""
    offsets = torch.full((FIRST_PUNCTUATION_TOKEN, POSITION_COUNT, CONTEXT_COUNT), NO_CONTEXT).numpy()
    for form, (line_count, width) in FORMS.items():
        stride = width + 1  # a line and its mark
        for line in range(line_count):
            for column in range(width):
                target = line * stride + column
                for index, source in enumerate(_get_context_cells(line, column, width)):
                    if source:
                        offsets[FORM_TOKENS[form], target + 1, index] = target - 1 - (source[0] * stride + source[1])
    return torch.from_numpy(offsets)


def _get_context_cells(line: int, column: int, width: int) -> list[tuple[int, int] | None]:
    """The (line, column) of each character that bears on the one at `line` and `column`."""
    closes_couplet = line % 2 == 1
    return [
        (line - 1, column) if closes_couplet else None,  # 对: the opposite tone, and a parallel meaning
        (line - 1, column + 1) if closes_couplet and column + 1 < width else None,  # the rest of that word
        (line - 1, column) if line and not closes_couplet else None,  # 粘: the same tone
        (line - 2, width - 1) if closes_couplet and line > 1 else None,  # the last rhyme
        (max(0, line - 4), width - 1) if closes_couplet else None,  # the one before, or the first line's end
    ]
