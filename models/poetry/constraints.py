"""Which characters may come next, for a batch of regulated poems. Shapes: B poems, K patterns, V tokens."""

import torch
from torch import Tensor

from rehearse.datamodules.poetry.prosody import EITHER, LEVEL, LEVEL_GROUPS, OBLIQUE, get_tone_table
from rehearse.datamodules.poetry.script import simplify
from rehearse.datamodules.poetry.vocabulary import FIRST_HAN_TOKEN, UNKNOWN_TOKEN, Vocabulary
from rehearse.models.poetry.prompt import ConstraintSet

FREE_POSITION = 4  # marks a position that takes either tone, beside the bits for level and oblique


class Phonology:
    """The vocabulary's tones and rhymes, as tensors."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        table = get_tone_table(vocabulary.script)
        special_tones = [0] * FIRST_HAN_TOKEN
        self.tones = torch.tensor(special_tones + vocabulary.tones)
        has_tone = (
            torch.tensor(special_tones + [bool(table.get_groups(character)) for character in vocabulary.characters]) > 0
        )
        # Row n is what to add to the logits when the feasible patterns allow the tone bits n.
        allowed = [
            has_tone if required_tones & FREE_POSITION else self.tones & required_tones > 0
            for required_tones in range(2 * FREE_POSITION)
        ]
        self.penalties = torch.where(torch.stack(allowed), 0, -torch.inf)
        self.doubled = torch.zeros(len(vocabulary), dtype=torch.bool)
        self.doubled[vocabulary.encode(vocabulary.doubled)] = True
        self.rhymes = torch.zeros(len(vocabulary), LEVEL_GROUPS)
        for token, character in enumerate(vocabulary.characters, FIRST_HAN_TOKEN):
            self.rhymes.numpy()[token, list(table.get_rhymes(character))] = 1
        # A token's variants are the same character in simplified script, so they count as repeats.
        variant_tokens: dict[str, list[int]] = {}
        keys = [simplify(symbol) for symbol in vocabulary.symbols]
        for token, key in enumerate(keys[FIRST_HAN_TOKEN:], FIRST_HAN_TOKEN):
            variant_tokens.setdefault(key, []).append(token)
        max_count = max(map(len, variant_tokens.values()))
        self.variant_tokens = torch.tensor(
            [(variant_tokens.get(key, []) + [UNKNOWN_TOKEN] * max_count)[:max_count] for key in keys]
        )


class ProsodyConstraints:
    """Keeps every pattern and rhyme group that is still possible, and narrows them as characters are chosen."""

    def __init__(self, phonology: Phonology, constraint_sets: list[ConstraintSet], width: int) -> None:
        self.phonology = phonology
        self.width = width
        max_count = max(len(constraint_set.patterns) for constraint_set in constraint_sets)
        length = len(constraint_sets[0].patterns[0].tones)
        # (B, K, positions), with each poem's patterns repeated up to K
        patterns = [(constraint_set.patterns * max_count)[:max_count] for constraint_set in constraint_sets]
        self.required_tones = torch.tensor([[pattern.tones for pattern in row] for row in patterns])
        self.is_feasible = torch.ones(self.required_tones.shape[:2], dtype=torch.bool)
        self.groups = torch.tensor(
            [[group in constraint_set.rhymes for group in range(LEVEL_GROUPS)] for constraint_set in constraint_sets]
        ).float()
        large_groups = self.groups * (phonology.rhymes.sum(0) >= 2 * length // width)  # a small group would run out
        self.groups = large_groups.where(large_groups.any(1, keepdim=True), self.groups)
        self.tokens = torch.full((len(constraint_sets), length), UNKNOWN_TOKEN)
        for row, constraint_set in zip(self.tokens.numpy(), constraint_sets, strict=True):
            row[list(constraint_set.fixed)] = [fixed.token for fixed in constraint_set.fixed.values()]
        self.fixed = self.tokens != UNKNOWN_TOKEN

    def mask_logits(self, logits: Tensor, position: int) -> Tensor:
        """Change the (B, V) logits in place, so that what the rules forbid is impossible."""
        required_tones = self.required_tones[..., position] * self.is_feasible
        tones = sum(
            bit * (required_tones == tone).any(1) for tone, bit in ((LEVEL, 1), (OBLIQUE, 2), (EITHER, FREE_POSITION))
        )
        logits += self.phonology.penalties[tones]
        if self._may_rhyme(position):
            rhyming = self.groups @ self.phonology.rhymes.T > 0
            oblique = (required_tones == OBLIQUE).any(1, keepdim=True) & (self.phonology.tones & OBLIQUE > 0)
            logits.masked_fill_(~(rhyming | oblique), -torch.inf)
        previous = self.tokens[:, position - 1, None]
        doubled = logits.gather(1, previous)
        logits.scatter_(1, self.phonology.variant_tokens[self.tokens].flatten(1), -torch.inf)
        # A character may come twice only as a customary doublet, such as 蕭蕭, that spans no pause in the line.
        if position % self.width % 2 or (position + 1) % self.width == 0:
            allowed = self.phonology.doubled[previous] & ((self.tokens == previous).sum(1, True) == 1)
            logits.scatter_(1, previous, doubled.where(allowed, -torch.inf))
        return logits

    def update_state(self, tokens: Tensor, position: int) -> Tensor:
        """Record the (B,) sampled tokens, except where the user fixed one, and return the tokens at `position`."""
        is_sampled = ~self.fixed[:, position, None]
        tokens = self.tokens[:, position] = tokens.where(is_sampled[:, 0], self.tokens[:, position])
        required_tones = self.required_tones[..., position]
        is_compatible = (required_tones == EITHER) | (required_tones & self.phonology.tones[tokens, None] > 0)
        if self._may_rhyme(position):
            shared_groups = self.groups * self.phonology.rhymes[tokens]
            rhymes = shared_groups.any(1, keepdim=True) & (
                is_compatible & self.is_feasible & (required_tones == LEVEL)
            ).any(1, keepdim=True)
            is_compatible &= (required_tones == LEVEL) == rhymes
            self.groups = shared_groups.where(rhymes & is_sampled, self.groups)
        self.is_feasible &= is_compatible | ~is_sampled  # the constraint set already fits the user's characters
        return tokens

    def _may_rhyme(self, position: int) -> bool:
        return position == self.width - 1 or (position + 1) % (2 * self.width) == 0
