from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from poetry_data import make_random_poems
from rehearse.datamodules.poetry.cleaning import clean_record
from rehearse.datamodules.poetry.readers import Record
from rehearse.datamodules.poetry.vocabulary import Vocabulary
from rehearse.models.poetry.initialization import compute_cooccurrence_vectors, initialize_from_counts
from rehearse.models.poetry.network import GPT


@pytest.mark.parametrize("width", [64, 1024])
def test_output_bias_is_unigram_distribution_at_any_width(width):
    poems = [clean_record(Record(*poem)) for poem in make_random_poems()]
    vocabulary = Vocabulary.from_poems(poems, "traditional")
    network = GPT(vocabulary, width, 1, 0.0, meter_inputs=True)
    initialize_from_counts(network, poems, vocabulary)
    counts = Counter("".join(poem.text for poem in poems))
    total = counts.total() + len(poems) + len(vocabulary)  # with the end tokens, and add-one smoothing
    expected = torch.tensor([(count + 1) / total for count in counts.values()])
    torch.testing.assert_close(network.output_bias.softmax(0)[vocabulary.encode("".join(counts))], expected)
    assert len(network.token_embedding.unique(dim=0)) == len(vocabulary)
    assert network.token_embedding.isfinite().all()


def test_tokens_with_same_neighbors_get_similar_vectors():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    classes = np.arange(20_000) % 7  # tokens 2k and 2k + 1 are interchangeable
    vectors = F.normalize(compute_cooccurrence_vectors(2 * classes + rng.integers(2, size=20_000), 14, 14))
    similarities = (vectors @ vectors.T).fill_diagonal_(-1)
    assert similarities.argmax(1).tolist() == [token ^ 1 for token in range(14)]
