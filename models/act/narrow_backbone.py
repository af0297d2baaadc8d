"""A ResNet with fewer channels, which exports as LeRobot's own with zeros in the others.

A quarter of the width needs a sixteenth of the arithmetic. No pretrained weights fit it, so it suits plain scenes.
"""

from typing import Any

import torch
from torch import Tensor, nn

STOCK_WIDTH = 64  # the channels of a ResNet's stem
STEM_WEIGHT = "model.backbone.conv1.weight"
PROJECTION_WEIGHT = "model.encoder_img_feat_input_proj.weight"


def narrow_backbone(model: Any, width: int) -> None:
    """Scale the channels of an ACT network's ResNet by `width` / 64, in place, with new random weights."""

    def scale(channel_count: int) -> int:
        return channel_count * width // STOCK_WIDTH

    for name, layer in model.backbone.named_modules():
        if isinstance(layer, nn.Conv2d):
            layer.out_channels = scale(layer.out_channels)
            if name != "conv1":
                layer.in_channels = scale(layer.in_channels)
            layer.weight = nn.Parameter(torch.empty(layer.out_channels, layer.in_channels, *layer.kernel_size))
            # Batch norm is frozen, so nothing else keeps the activations from growing with the depth.
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        for buffer_name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, buffer_name, buffer[: scale(len(buffer))].clone())
    projection = model.encoder_img_feat_input_proj
    model.encoder_img_feat_input_proj = nn.Conv2d(scale(projection.in_channels), projection.out_channels, 1)


def pad_to_stock_width(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a policy's state dict in LeRobot's shapes. The added channels are always zero, so no output changes."""
    if STEM_WEIGHT not in weights or (width := len(weights[STEM_WEIGHT])) == STOCK_WIDTH:
        return weights
    padded_weights = dict(weights)
    for name, weight in weights.items():
        if name == PROJECTION_WEIGHT:
            channel_axes = [1]
        elif name.startswith("model.backbone."):
            channel_axes = [0] if name == STEM_WEIGHT or weight.ndim == 1 else [0, 1]
        else:
            continue
        shape = [
            size * STOCK_WIDTH // width if axis in channel_axes else size for axis, size in enumerate(weight.shape)
        ]
        padded_weights[name] = weight.new_zeros(shape)
        padded_weights[name][tuple(map(slice, weight.shape))] = weight
    return padded_weights
