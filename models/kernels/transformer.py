"""Attention and feed-forward blocks, batch first, on the weights of `nn.MultiheadAttention` and `nn.Linear`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rehearse.models.kernels.dispatch import get_compute_dtype, should_use_cpu_kernels
from rehearse.models.kernels.dropout import sample_keep_mask


def compute_multihead_attention(
    layer: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Tensor | None = None
) -> Tensor:
    """(B, N, D) queries attend to (B, M, D) keys, except those marked in the (B, M) `key_padding_mask`.

    Queries that the whole batch shares may be (1, N, D).
    """
    weights = layer.in_proj_weight.chunk(3)
    biases = layer.in_proj_bias.chunk(3)
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (layer.num_heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )
    attention_mask = None if key_padding_mask is None else key_padding_mask[:, None, None]
    attended = compute_attention(
        q.expand(k.shape[0], -1, -1, -1), k, v, attention_mask, layer.dropout if layer.training else 0.0
    )
    return F.linear(attended.transpose(1, 2).flatten(2), layer.out_proj.weight, layer.out_proj.bias)


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, p: float = 0.0, is_causal: bool = False
) -> Tensor:
    """Compute `scaled_dot_product_attention` with dropout `p`. `attention_mask` marks the pairs to exclude."""
    # The CPU's fused attention has no dropout, and in bf16 its backward pass is several times slower than this.
    if not (should_use_cpu_kernels(q) and (p or (q.requires_grad and get_compute_dtype(q) == torch.bfloat16))):
        return F.scaled_dot_product_attention(
            q, k, v, None if attention_mask is None else ~attention_mask, p, is_causal
        )
    scores = (q * q.shape[-1] ** -0.5) @ k.contiguous().mT
    if is_causal:
        attention_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    if attention_mask is not None:
        scores = scores + torch.zeros_like(attention_mask, dtype=scores.dtype).masked_fill_(attention_mask, -torch.inf)
    weights = scores.softmax(-1)
    return (weights * sample_keep_mask(weights, p)) @ v / (1 - p) if p else weights @ v


def compute_feed_forward(x: Tensor, first: nn.Linear, second: nn.Linear, p: float) -> Tensor:
    """`second(dropout(relu(first(x)), p))`."""
    y: Tensor
    if should_use_cpu_kernels(x):
        operands = (x, first.weight, first.bias, second.weight, second.bias)
        y = _FeedForward.apply(p, *(operand.to(get_compute_dtype(x)) for operand in operands))
    else:
        y = second(F.dropout(F.relu(first(x)), p))
    return y


class _FeedForward(torch.autograd.Function):
    """Keeps one wide tensor, not three: wherever ReLU or dropout left a zero, no gradient passes."""

    @staticmethod
    def forward(
        ctx: Any, p: float, x: Tensor, first: Tensor, first_bias: Tensor, second: Tensor, second_bias: Tensor
    ) -> Tensor:
        rows = x.flatten(0, -2)
        hidden = torch.ops.mkldnn._linear_pointwise(rows, first, first_bias, "relu", [], "")
        if p:
            hidden.mul_(sample_keep_mask(hidden, p))
        ctx.save_for_backward(rows, hidden, first, second)
        ctx.scale = 1 / (1 - p)
        return torch.addmm(second_bias, hidden, second.T, alpha=ctx.scale).view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, hidden, first, second = ctx.saved_tensors
        grad_rows = grad.flatten(0, -2)
        scaled = grad_rows * ctx.scale
        grad_hidden = scaled @ second
        torch.ops.aten.threshold_backward.grad_input(grad_hidden, hidden, 0, grad_input=grad_hidden)
        grad_x = (grad_hidden @ first).view(grad.shape)
        return None, grad_x, grad_hidden.T @ rows, grad_hidden.sum(0), scaled.T @ hidden, grad_rows.sum(0)
