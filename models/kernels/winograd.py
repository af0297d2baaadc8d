"""3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). The relative error is about 4e-6 in
fp32; bf16 has too few bits for it. Tensors are (N, H, W, C), and T counts 4x4 tiles.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_TILE_COUNT = 96  # below this, transforming the weights costs more than is saved
MIN_TILE_COUNT_IF_PREPARED = 16
MIN_CHANNELS = 64  # below this, transforming the images costs more than is saved
MIN_FORWARD_CHANNELS = 128  # below this, a direct convolution with its sum and ReLU fused is faster
CHUNK_VALUES = 1 << 20  # images are taken a few at a time, so that their transforms stay in the processor's cache


@cache
def _get_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """For flattened tiles: of the input (36, 36), the weights (36, 9) and the output (16, 36)."""
    points = torch.tensor([0.0, 1, -1, 2, -2], dtype=torch.float64)

    def make_evaluation_matrix(size: int) -> Tensor:
        """Evaluates a polynomial with `size` coefficients at the points and at infinity."""
        return torch.cat([torch.vander(points, size, increasing=True), torch.eye(size, dtype=points.dtype)[-1:]])

    with torch.inference_mode(False):
        interpolation = torch.linalg.inv(make_evaluation_matrix(6)).T
        scale = torch.tensor([4.0, -6, -6, 24, 24, 1], dtype=points.dtype)[
            :, None
        ]  # makes the input's entries integers
        sides = (interpolation * scale).round(), make_evaluation_matrix(3) / scale, make_evaluation_matrix(4).T
        inputs, weights, outputs = (torch.kron(side.contiguous(), side.contiguous()).float() for side in sides)
    return inputs, weights, outputs


def should_use_winograd(x: Tensor, weight: Tensor) -> bool:
    min_tile_count = MIN_TILE_COUNT_IF_PREPARED if hasattr(weight, "filters") else MIN_TILE_COUNT
    tile_count = len(x) * _count_tiles(x.shape[1]) * _count_tiles(x.shape[2])
    return x.dtype == torch.float32 and x.shape[3] >= MIN_CHANNELS and tile_count >= min_tile_count


def prepare_weight(weight: Tensor) -> None:
    """Transform weights that will not change once, not at each call."""
    weight.filters = _transform_weight(weight)  # type: ignore[attr-defined]


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """As `conv2d` with a padding of 1. `weight` is (K, C, 3, 3)."""
    filters = weight.filters if hasattr(weight, "filters") else _transform_weight(weight)
    y = x.new_empty(*x.shape[:3], len(weight))
    chunk_size = _get_chunk_size(x)
    for part, out in zip(x.split(chunk_size), y.split(chunk_size), strict=True):
        _apply_output_transform(_transform_overlapping(part) @ filters, out)
    return y


def compute_gradients(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `weight`, given that of `convolve(x, weight)`.

    The first is `grad` convolved with the flipped weights. That convolution's own gradient for its weights, with `x` as
    the incoming gradient, is the second. So both share one transform of `grad`, and the forward pass saves nothing.
    """
    _, weights, outputs = _get_transforms()
    filters = _transform_weight(weight.flip(2, 3).transpose(0, 1))
    grad_x = x.new_empty(x.shape)
    grad_filters = torch.zeros_like(filters)
    count = _get_chunk_size(grad)
    for grad_part, x_part, out in zip(grad.split(count), x.split(count), grad_x.split(count), strict=True):
        transformed = _transform_overlapping(grad_part)
        _apply_output_transform(transformed @ filters, out)
        grad_filters.baddbmm_(transformed.mT, _transform_tiles(x_part, outputs.T, size=4))
    grad_weight = (weights.T @ grad_filters.flatten(1)).view(3, 3, *weight.shape[:2])
    return grad_x, grad_weight.flip(0, 1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _count_tiles(side: int) -> int:
    return math.ceil(side / 4)


def _get_chunk_size(x: Tensor) -> int:
    return max(1, CHUNK_VALUES // x[0].numel())


def _transform_weight(weight: Tensor) -> Tensor:
    """(K, C, 3, 3) to (36, C, K)."""
    return (_get_transforms()[1] @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, weight.shape[1], -1)


def _transform_overlapping(x: Tensor) -> Tensor:
    return _transform_tiles(x, _get_transforms()[0], size=6)


def _transform_tiles(x: Tensor, transform: Tensor, size: int) -> Tensor:
    """Extract tiles of `size`, four pixels apart, and transform them to (36, T, C)."""
    margin = (size - 4) // 2
    bottom, right = (-side % 4 + margin for side in x.shape[1:3])
    padded = F.pad(x, (0, 0, margin, right, margin, bottom)) if bottom or right else x
    tiles = padded.unfold(1, size, 4).unfold(2, size, 4).permute(0, 1, 4, 5, 2, 3)
    rows = tiles.reshape(len(x) * tiles.shape[1], size * size, -1)
    transformed = x.new_empty(36, len(rows), rows.shape[2])
    # A product for each row of tiles: one long, thin product for all takes twice the time.
    torch.bmm(transform.expand(len(rows), -1, -1), rows, out=transformed.transpose(0, 1))
    return transformed.view(36, -1, x.shape[3])


def _apply_output_transform(products: Tensor, out: Tensor) -> None:
    """(36, T, K) into the (N, H, W, K) `out`."""
    count, height, width, channels = out.shape
    rows = products.view(36, count * _count_tiles(height), -1).transpose(0, 1)
    tiles = torch.bmm(_get_transforms()[2].expand(len(rows), -1, -1), rows)
    pixels = tiles.view(count, _count_tiles(height), 4, 4, _count_tiles(width), channels).transpose(3, 4)
    if height % 4 or width % 4:
        out.copy_(pixels.reshape(count, 4 * _count_tiles(height), -1, channels)[:, :height, :width])
    else:
        out.view(pixels.shape).copy_(pixels)
