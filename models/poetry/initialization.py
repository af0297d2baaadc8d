"""Initial values from the corpus's counts, which spare training the steps that would learn them."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from rehearse.datamodules.poetry.cleaning import Poem
from rehearse.datamodules.poetry.vocabulary import EOS_TOKEN, Vocabulary
from rehearse.models.poetry.network import GPT

MAX_POEM_COUNT = 50_000
CONTEXT_TOKEN_COUNT = 512  # tokens are sorted by frequency, so these are the commonest
CONTEXT_OFFSETS = (-2, -1, 1, 2)
PSEUDO_COUNT = 0.5
EMBEDDING_STD = 0.04
NOISE_SCALE = 0.25  # of the random initial embedding, which tells apart tokens with equal counts


@torch.no_grad()
def initialize_from_counts(network: GPT, poems: list[Poem], vocabulary: Vocabulary) -> None:
    """Set the output bias to the unigram distribution, and give characters with similar neighbors similar vectors."""
    sample = poems[:: 1 + len(poems) // MAX_POEM_COUNT]
    tokens = np.array([token for poem in sample for token in (*vocabulary.encode(poem.text), EOS_TOKEN)])
    log_counts = torch.from_numpy(np.bincount(tokens, minlength=len(vocabulary))).log1p()
    network.output_bias.copy_(log_counts - log_counts.mean())

    vectors = compute_cooccurrence_vectors(tokens, len(vocabulary), network.token_embedding.shape[1])
    network.token_embedding.mul_(NOISE_SCALE)
    network.token_embedding[:, : vectors.shape[1]] += EMBEDDING_STD * vectors


def compute_cooccurrence_vectors(tokens: NDArray[np.int64], vocabulary_size: int, max_rank: int) -> Tensor:
    """Factorize the pointwise mutual information of each token and its neighbors (Levy and Goldberg, 2014)."""
    blocks = []
    for offset in CONTEXT_OFFSETS:
        pairs = (tokens, np.roll(tokens, offset))
        all_counts = csr_array((np.ones(len(tokens), np.float32), pairs), (vocabulary_size, vocabulary_size))
        counts = torch.from_numpy(all_counts[:, :CONTEXT_TOKEN_COUNT].toarray())
        expected_counts = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum()
        blocks.append(((counts + PSEUDO_COUNT) / (expected_counts + PSEUDO_COUNT)).log())
    associations = torch.cat(blocks, 1)
    left_vectors, singular_values, _ = torch.svd_lowrank(associations, min(max_rank, *associations.shape), niter=1)
    vectors: Tensor = left_vectors * singular_values.sqrt()
    vectors /= vectors.norm(dim=1, keepdim=True).clamp(min=1e-9).sqrt()  # or rare tokens would start near zero
    return vectors / vectors[:CONTEXT_TOKEN_COUNT].std()
