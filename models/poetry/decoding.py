"""Autoregressive decoding of a batch of poems. Shapes: B poems, V tokens."""

import copy
from functools import cached_property, partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rehearse.datamodules.poetry.dataset import Regularity
from rehearse.models.kernels.dispatch import get_compute_dtype
from rehearse.models.poetry.network import GPT, HEAD_WIDTH, AttentionFn


class KVCacheDecoder:
    """Decodes with a cache of keys and values.

    Args:
        network: The model.
        count: The number of poems.
        title: For each of its positions, one token for all poems or a list with one for each.
        length: The most tokens that will follow the title.
        guidance: The strength of classifier-free guidance, away from the same poems without their title.
        regularity: Of the poems to write.
    """

    def __init__(
        self,
        network: GPT,
        count: int,
        title: list[int] | list[list[int]],
        length: int,
        guidance: float = 0.0,
        regularity: Regularity = Regularity.UNKNOWN,
    ) -> None:
        self.network = network
        self.embedding = network.compute_embedding()
        self.position = 0
        self.title_length = len(title)
        titles = torch.tensor(title, dtype=torch.long, device=self.embedding.device)
        titles = titles[None] if titles.ndim == 1 else titles.T
        self.conditions = network.compute_conditions(titles, titles.new_tensor([regularity]), self.embedding)
        head_count = self.embedding.shape[1] // HEAD_WIDTH
        # In fp32, since the CPU's bf16 attention takes twice as long for a single query.
        self.caches = self.embedding.new_empty(
            (len(network.blocks), 2, count, head_count, len(title) + length, HEAD_WIDTH), dtype=torch.float32
        )
        self.history = self.embedding.new_zeros(count, len(title) + length, dtype=torch.long)
        self.guidance = guidance
        self.untitled: KVCacheDecoder | None = None
        for tokens in title:
            self.advance(torch.tensor(tokens).view(-1))  # a shared token is computed once, and the caches broadcast it
        if guidance:
            self.untitled = KVCacheDecoder(network, count, [], length, regularity=regularity)

    @cached_property
    def output_weight(self) -> Tensor:
        return self.network.compute_output_weight(self.embedding).to(get_compute_dtype(self.embedding))

    def __call__(self, tokens: Tensor) -> Tensor:
        """Append (B,) tokens, and return the (B, V) logits of the next, on the CPU."""
        return F.linear(self.advance(tokens), self.output_weight, self.network.output_bias).float().cpu()

    def advance(self, tokens: Tensor) -> Tensor:
        """Append (B,) tokens, and return their hidden states."""
        tokens = tokens.to(self.embedding.device)
        positions = torch.full_like(tokens, max(0, self.position + 1 - self.title_length))
        attention_fns: list[AttentionFn] = [partial(self._attend, cache) for cache in self.caches]
        self.history[:, self.position] = tokens
        indices = torch.arange(len(tokens), device=tokens.device) * self.history.shape[1] + self.position
        hidden_states = self.network.compute_hidden_states(
            self.history.flatten(), indices, positions, self.embedding, self.conditions, attention_fns
        )
        self.position += 1
        if self.untitled:  # the output layer is linear, so guiding its input saves a second product
            return self.untitled.advance(tokens).lerp_(hidden_states, 1 + self.guidance)
        return hidden_states

    def fork(self, rows: Tensor) -> Self:
        """Return an independent decoder of these poems, with room for one more token. All share a title."""
        forked = copy.copy(self)
        forked.caches = self.caches[..., : self.position + 1, :].index_select(2, rows.to(self.caches.device))
        forked.history = self.history[rows.to(self.history.device)]
        forked.untitled = self.untitled and self.untitled.fork(rows)
        return forked

    def _attend(self, cache: Tensor, projected: Tensor) -> Tensor:
        queries, *new_entries = self.network.split_qkv(projected, torch.tensor([self.position], device=cache.device))
        cache[:, :, :, self.position] = torch.stack(new_entries)
        keys, values = cache[:, : len(queries), :, : self.position + 1]
        with torch.autocast(cache.device.type, enabled=False):
            return F.scaled_dot_product_attention(queries[:, :, None].float(), keys, values).flatten(1)
