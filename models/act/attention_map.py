"""Where the decoder's cross-attention lies in each camera's image."""

import math
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from rehearse.core.images import RGBImage, make_image_grid
from rehearse.datamodules.lerobot.dataset import Batch

BACKBONE_STRIDE = 32
TILE_SIZE = (256, 192)


@torch.inference_mode()
def draw_attention_maps(attention: nn.Module, run_policy: Callable[[], Any], batch: Batch) -> RGBImage:
    """Return a row of overlays for each camera, averaged over heads and chunk positions.

    Args:
        attention: The `nn.MultiheadAttention` that reads the observation's tokens, of which the images' come last.
        run_policy: Calls that layer on `batch`.
        batch: On the CPU.
    """
    captured: list[Tensor] = []
    with attention.register_forward_hook(lambda _, inputs, outputs: captured.append(outputs[1])):
        run_policy()
    grids = [[math.ceil(size / BACKBONE_STRIDE) for size in images.shape[1:3]] for images in batch.images]
    token_counts = [math.prod(grid) for grid in grids]
    weights = captured[0].float().mean(1)[:, -sum(token_counts) :].cpu()
    weights = weights / weights.amax(1, keepdim=True).clamp(min=1e-12)  # one scale for all of a sample's cameras
    tiles = []
    for images, grid, camera_weights in zip(batch.images, grids, weights.split(token_counts, 1), strict=True):
        for image, heat in zip(images.numpy(), camera_weights.unflatten(1, grid).numpy(), strict=True):
            levels = (255 * cv2.resize(heat, TILE_SIZE)).astype(np.uint8)
            colors = cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO)[..., ::-1]
            tiles.append((0.5 * cv2.resize(image, TILE_SIZE) + 0.5 * colors).astype(np.uint8))
    return make_image_grid(tiles, column_count=len(batch.frame))
