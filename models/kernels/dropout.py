"""Dropout that draws one random number a mask.

On the CPU, drawing a number for each element costs more than the layer being regularized. A mask here is a window, at
a random offset, into a long fixed sequence of independent Bernoulli draws. The offset comes from PyTorch's global
generator, so seeding and resuming work as they do for `F.dropout`.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rehearse.models.kernels.dispatch import should_use_cpu_kernels

OFFSET_COUNT = 1 << 22


@lru_cache(maxsize=4)
def _get_bernoulli_sequence(length: int, p: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.random.default_rng(0).random(length, dtype=np.float32) >= p).to(dtype)


def sample_keep_mask(like: Tensor, p: float) -> Tensor:
    """Zeros with probability `p`, else ones, shaped as `like`. It is a shared view: do not write to it.

    The caller scales by 1 / (1 - p), which bf16 cannot hold exactly and which often folds into a later product.
    """
    count = like.numel()
    max_window_size = max(1 << 23, 1 << (count - 1).bit_length())
    offset = int(torch.randint(OFFSET_COUNT, ()))
    return _get_bernoulli_sequence(max_window_size + OFFSET_COUNT, p, like.dtype)[offset : offset + count].view(
        like.shape
    )


def apply_dropout(x: Tensor, p: float) -> Tensor:
    """`dropout(x, p)`."""
    return x * sample_keep_mask(x, p) / (1 - p) if p and should_use_cpu_kernels(x) else F.dropout(x, p)


def add_with_dropout(residual: Tensor, x: Tensor, p: float) -> Tensor:
    """`residual + dropout(x, p)`."""
    if p == 0:
        return residual + x
    if not should_use_cpu_kernels(x):
        return residual + F.dropout(x, p)
    total: Tensor = _AddMasked.apply(residual, x, sample_keep_mask(x, p), 1 / (1 - p))
    return total


class _AddMasked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.mask = mask
        ctx.scale = scale
        return torch.addcmul(residual, x, mask, value=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, (grad * ctx.mask).mul_(ctx.scale), None, None
