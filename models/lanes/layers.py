"""PHNet's parts. Shapes: N frames, P priors, S sampled rows, C channels, V a lane vector."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rehearse.models.kernels.dispatch import should_use_cpu_kernels
from rehearse.models.kernels.dropout import add_with_dropout, apply_dropout
from rehearse.models.kernels.transformer import compute_multihead_attention

MIN_CHECKPOINTED_ELEMENTS = 1 << 22  # values in a tensor
FRAMES_PER_GROUP = 4


class Router(nn.Module):
    """Estimates each prior's difficulty from its sampled features. Difficult ones go to the cross-frame head."""

    def __init__(self, priors: int, samples: int, channels: int, blocks: int) -> None:
        super().__init__()
        normalized_shape = [channels, samples]
        self.norm = nn.LayerNorm(normalized_shape)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(priors, priors, 3, padding=1, groups=priors),
                nn.LayerNorm(normalized_shape),
                nn.ReLU(inplace=True),
                nn.Conv2d(priors, priors, 3, padding=1, groups=priors),
                nn.LayerNorm(normalized_shape),
            )
            for _ in range(blocks)
        )
        self.hidden = nn.Linear(channels * samples, channels * samples // 4)
        self.output = nn.Linear(channels * samples // 4, 1)
        for layer in (self.hidden, self.output):
            nn.init.xavier_uniform_(layer.weight, gain=5 / 3)

    def forward(self, sampled: Tensor) -> Tensor:
        """(N, P, S, C) to (N, P) logits."""
        x = _apply_activation_checkpointing(self._run_blocks, sampled)
        logits: Tensor = self.output(self.hidden(x.flatten(2)).relu()).float()
        return logits[..., 0]

    def _run_blocks(self, sampled: Tensor) -> Tensor:
        x: Tensor = self.norm(sampled.mT)
        for block in self.blocks:
            x = (x + block(x)).relu_()
        return x


class DynamicConv(nn.Module):
    """Passes the features along a prior through two matrices that are generated for each query."""

    def __init__(self, samples: int, channels: int, bottleneck: int) -> None:
        super().__init__()
        wide = 2 * channels
        self.widen = nn.Linear(channels, channels * wide)
        self.narrow = nn.Sequential(nn.Linear(samples * wide, bottleneck), nn.Linear(bottleneck, wide * channels))
        self.summarise = nn.Linear(samples * channels, channels)
        self.wide_norm = nn.LayerNorm(wide)
        self.narrow_norm = nn.LayerNorm(channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, sampled: Tensor, query: Tensor) -> Tensor:
        """(N, P, S, C) and (N, P, C) to (N, P, C). Queries that all frames share may be (1, P, C)."""
        channels = query.shape[-1]
        wide = self.wide_norm(_apply_activation_checkpointing(self._apply_first_matrix, sampled, query)).relu_()
        narrow = self.narrow_norm(wide @ self.narrow(wide.detach().flatten(2)).unflatten(-1, (-1, channels))).relu_()
        feature: Tensor = self.norm(self.summarise(narrow.flatten(2)))
        return feature

    def _apply_first_matrix(self, sampled: Tensor, query: Tensor) -> Tensor:
        return sampled @ self.widen(query).unflatten(-1, (query.shape[-1], -1))


class Decoder(nn.Module):
    """A pre-norm transformer decoder, through which a frame's queries read the memory."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, 2 * width, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(width)
        self.dropout = dropout

    def forward(self, tokens: Tensor, memory: Tensor, valid: Tensor) -> Tensor:
        """(N, P, width) tokens read the `valid` ones of (N, M, width). With none valid, they pass unchanged."""
        has_memory = valid.any(1, keepdim=True)
        x = tokens
        p = self.dropout if self.training else 0.0
        key_padding_mask = ~valid & has_memory
        layer: nn.TransformerDecoderLayer
        for layer in self.layers:  # type: ignore[assignment]
            normed = layer.norm1(x)
            x = add_with_dropout(x, compute_multihead_attention(layer.self_attn, normed, normed, normed), p)
            x = add_with_dropout(
                x,
                compute_multihead_attention(layer.multihead_attn, layer.norm2(x), memory, memory, key_padding_mask),
                p,
            )
            x = add_with_dropout(x, layer.linear2(apply_dropout(F.gelu(layer.linear1(layer.norm3(x))), p)), p)
        return torch.where(has_memory[..., None], self.norm(x), tokens)


def _apply_activation_checkpointing(function: Callable[..., Tensor], sampled: Tensor, *others: Tensor) -> Tensor:
    """For large inputs on the CPU, recompute the activations of `function` in the backward pass.

    Frames are processed in groups that fit the CPU's cache. On a GPU, recomputing would only cost time.
    """
    if not (
        torch.is_grad_enabled() and should_use_cpu_kernels(sampled) and sampled.numel() > MIN_CHECKPOINTED_ELEMENTS
    ):
        return function(sampled, *others)
    groups = sampled.split(FRAMES_PER_GROUP)
    columns = [x.split(FRAMES_PER_GROUP) if len(x) > 1 else [x] * len(groups) for x in others]
    calls = zip(groups, *columns, strict=True)
    return torch.cat([checkpoint(function, *call, use_reentrant=False, preserve_rng_state=False) for call in calls])
