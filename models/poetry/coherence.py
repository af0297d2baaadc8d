"""How parallel a 律诗's middle couplets are, and how well a poem keeps to its title.

Both are the mean pointwise mutual information of character pairs, in nats, estimated from the training poems. Each
comes with the same measure after the poems' halves have been mismatched, which is the level of chance.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rehearse.datamodules.poetry.cleaning import FORMS, Poem
from rehearse.datamodules.poetry.vocabulary import FIRST_HAN_TOKEN, Vocabulary

type TextPair = tuple[str, str]
type TokenPairs = NDArray[np.int64]  # (2, N)

MAX_TRAINING_POEMS = 50_000
PSEUDO_COUNT = 0.5  # added to both the observed and the expected count, so that a rare pair scores near 0


class PairAssociation:
    """Counts of character pairs. With `is_aligned`, two texts pair position by position, and otherwise all with all."""

    def __init__(self, texts: list[TextPair], vocabulary: Vocabulary, is_aligned: bool) -> None:
        self.vocabulary = vocabulary
        self.is_aligned = is_aligned
        pairs = self._encode(texts)
        self.counts = csr_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(vocabulary), len(vocabulary)))
        self.marginals = [np.bincount(tokens, minlength=len(vocabulary)) for tokens in pairs]
        self.total = max(1, pairs.shape[1])

    def score(self, texts: list[TextPair]) -> float | None:
        first, second = self._encode(texts)
        if not len(first):
            return None
        expected = self.marginals[0][first] * self.marginals[1][second] / self.total
        return float(np.log((self.counts[first, second] + PSEUDO_COUNT) / (expected + PSEUDO_COUNT)).mean())

    def _encode(self, texts: Iterable[TextPair]) -> TokenPairs:
        parts = [np.empty((2, 0), np.int64)]
        for text_pair in texts:
            first, second = (np.array(self.vocabulary.encode(text), np.int64) for text in text_pair)
            parts.append(np.stack([first, second] if self.is_aligned else np.meshgrid(first, second)).reshape(2, -1))
        pairs = np.concatenate(parts, axis=1)
        return pairs[:, (pairs >= FIRST_HAN_TOKEN).all(0)]


def compute_coherence(
    training: list[Poem], held_out: list[Poem], sampled: list[Poem], vocabulary: Vocabulary
) -> dict[str, dict[str, float | None]]:
    """Return each measure for the model's poems, the held-out poems, and those mismatched. None if there is no pair."""
    results = {}
    for name, get_pairs, is_aligned in (("parallelism", _get_couplets, True), ("title_relevance", _get_titles, False)):
        association = PairAssociation(list(get_pairs(training[:MAX_TRAINING_POEMS])), vocabulary, is_aligned)
        human_pairs = list(get_pairs(held_out))
        results[name] = {
            "model": association.score(list(get_pairs(sampled))),
            "human": association.score(human_pairs),
            "shuffled": association.score(_mismatch(human_pairs)),
        }
    return results


def _get_couplets(poems: list[Poem]) -> Iterator[TextPair]:
    for poem in poems:
        line_count, width = FORMS.get(poem.form, (0, 0))
        lines = poem.lines
        if line_count == 8 and [len(line) for line in lines] == [width] * 8:
            yield from ((lines[2], lines[3]), (lines[4], lines[5]))


def _get_titles(poems: list[Poem]) -> Iterator[TextPair]:
    return ((poem.title, poem.text) for poem in poems if poem.title)


def _mismatch(pairs: list[TextPair]) -> list[TextPair]:
    """Give each first text the second text of another poem, of the same length."""
    mismatched = []
    for length in sorted({len(second) for _, second in pairs}):
        group = [pair for pair in pairs if len(pair[1]) == length]
        mismatched += [(first, group[index - len(group) // 2][1]) for index, (first, _) in enumerate(group)]
    return mismatched
