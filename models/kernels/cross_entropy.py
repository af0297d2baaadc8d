"""An output layer and its cross-entropy, in one tensor of logits and one pass over it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rehearse.models.kernels.dispatch import get_compute_dtype, should_use_cpu_kernels

BLOCK_ROWS = 64  # their logits stay in the processor's cache


def compute_summed_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """`cross_entropy(x @ weight.T + bias, targets, reduction="sum")`, in fp32. `bias` is a constant."""
    if not should_use_cpu_kernels(x):
        return F.cross_entropy(F.linear(x, weight, bias.detach()).float(), targets, reduction="sum")
    total: Tensor = _CrossEntropy.apply(*(operand.to(get_compute_dtype(x)) for operand in (x, weight, bias)), targets)
    return total


class _CrossEntropy(torch.autograd.Function):
    """Overwrites the logits with their gradient, a few rows at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 0, -len(x) % BLOCK_ROWS))  # each new shape costs a kernel's compilation
        logits = torch.addmm(bias, padded, weight.T)
        total = torch.zeros(())
        for rows, row_targets in zip(
            logits[: len(x)].split(BLOCK_ROWS), targets[:, None].split(BLOCK_ROWS), strict=True
        ):
            probabilities = rows.softmax(1, dtype=torch.float32)
            target_probabilities = probabilities.gather(1, row_targets)
            total -= target_probabilities.clamp(min=1e-37).log().sum()
            rows.copy_(probabilities.scatter_(1, row_targets, target_probabilities - 1))
        ctx.save_for_backward(padded, weight, logits)
        ctx.count = len(x)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        padded, weight, grad_logits = ctx.saved_tensors
        return (grad_logits @ weight)[: ctx.count] * grad, grad_logits.T @ (padded * grad), None, None
