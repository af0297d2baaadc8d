"""Random changes to a training batch, on the training device, with a separate draw for each sample.

torchvision's and LeRobot's transforms draw once for a whole batch, on the host, so they would have to run image by
image. Here the color changes are one affine map of RGB for each sample, and nothing needs a host sync.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rehearse.core.validation import require_at_most, require_non_negative
from rehearse.models.act.normalization import FeatureNormalizer, MeanStdNormalizer, ObservationLike, RawObservation
from rehearse.models.kernels.dispatch import get_compute_dtype

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class AugmentationConfig:
    """The strength of each transform. 0 turns one off.

    Args:
        enabled: Whether to augment training batches.
        shift: The largest translation, as a fraction of the image's height and width. Edges are repeated.
        brightness: The largest relative change of brightness.
        contrast: The largest relative change of contrast.
        saturation: The largest relative change of saturation.
        hue: The largest rotation of hue, as a fraction of a full turn.
        sharpness: The largest relative change of sharpness.
        state_noise: The standard deviation of Gaussian noise on the state vectors, relative to each value's own.
    """

    enabled: bool = False
    shift: float = 0.05
    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.3
    hue: float = 0.02
    sharpness: float = 0.5
    state_noise: float = 0.01

    def __post_init__(self) -> None:
        strengths = {name: value for name, value in vars(self).items() if name != "enabled"}
        require_non_negative("model.augmentation", **strengths)
        require_at_most("model.augmentation", 1, **strengths)


class Augmentation(nn.Module):
    """Draws from PyTorch's generator for the device, whose state is in every checkpoint."""

    luma_weights: Tensor
    hue_generator: Tensor

    def __init__(self, config: AugmentationConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("luma_weights", torch.tensor(LUMA_WEIGHTS), persistent=False)
        # The cross-product matrix of the gray axis, around which hue rotates.
        hue_generator = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
        self.register_buffer("hue_generator", hue_generator, persistent=False)

    def forward(self, batch: ObservationLike, normalizer: FeatureNormalizer) -> RawObservation:
        if not (self.config.enabled and self.training):
            return RawObservation(batch.state, batch.environment, batch.images)
        return RawObservation(
            self._add_noise(batch.state, normalizer.state),
            self._add_noise(batch.environment, normalizer.environment),
            [self.augment_images(images) for images in batch.images],
        )

    def augment_images(self, images: Tensor) -> Tensor:
        """Map (B, H, W, 3) uint8 images to floats from 0 to 255."""
        config = self.config
        if config.shift:
            height, width = images.shape[1:3]
            row_offsets = (self._draw(images, config.shift) * height).round().long()
            column_offsets = (self._draw(images, config.shift) * width).round().long()
            images = shift_images(images, row_offsets, column_offsets)
        pixels = images.to(get_compute_dtype(self.luma_weights))
        with torch.autocast(images.device.type, enabled=False):
            if config.sharpness:
                pixels = adjust_sharpness(pixels, 1 + self._draw(images, config.sharpness))
            if config.brightness or config.contrast or config.saturation or config.hue:
                pixels = self._adjust_colors(pixels)
        return pixels.clamp_(0, 255)

    def _adjust_colors(self, pixels: Tensor) -> Tensor:
        config = self.config
        brightness, contrast, saturation = (
            1 + self._draw(pixels, strength)[:, None, None]
            for strength in (config.brightness, config.contrast, config.saturation)
        )
        angle = 2 * math.pi * self._draw(pixels, config.hue)[:, None, None]
        identity = torch.eye(3, device=pixels.device)
        generator = self.hue_generator
        rotation = identity + angle.sin() * generator + (1 - angle.cos()) * (generator @ generator)
        desaturation = saturation * identity + (1 - saturation) * self.luma_weights
        matrix = (brightness * contrast * (rotation @ desaturation)).to(pixels.dtype)

        # Contrast scales around the image's mean luma, which every eighth pixel estimates well enough.
        mean_luma = (pixels[:, ::8, ::8].mean((1, 2), dtype=torch.float32) * self.luma_weights).sum(1)
        output = (brightness * (1 - contrast) * mean_luma[:, None, None])[..., None].to(pixels.dtype)
        if pixels.is_cpu:
            return torch.baddbmm(output[:, 0], pixels.flatten(1, 2), matrix.mT).view(pixels.shape)
        for channel in range(3):  # a GPU's matrix kernels are slow for an inner size of 3
            output = torch.addcmul(output, pixels[..., channel, None], matrix[:, None, None, :, channel])
        return output

    def _add_noise(self, values: Tensor | None, normalizer: MeanStdNormalizer | None) -> Tensor | None:
        if values is None or normalizer is None or not self.config.state_noise:
            return values
        return values + torch.randn_like(values) * (self.config.state_noise * normalizer.std)

    def _draw(self, images: Tensor, strength: float) -> Tensor:
        """Return (B,) values that are uniform from -strength to strength."""
        return (2 * torch.rand(images.shape[0], device=images.device) - 1) * strength


def shift_images(images: Tensor, row_offsets: Tensor, column_offsets: Tensor) -> Tensor:
    """Translate each of (B, H, W, 3) images by whole pixels, repeating its edges."""
    batch_size, height, width, _ = images.shape
    device = images.device
    rows = (torch.arange(height, device=device) - row_offsets[:, None]).clamp(0, height - 1)
    columns = (torch.arange(width, device=device) - column_offsets[:, None]).clamp(0, width - 1)
    rows = rows + height * torch.arange(batch_size, device=device)[:, None]
    shifted_rows = images.reshape(batch_size * height, width * 3).index_select(0, rows.flatten())
    channel_columns = (3 * columns[..., None] + torch.arange(3, device=device)).view(batch_size, 1, width * 3)
    return (
        shifted_rows.view(batch_size, height, -1).gather(2, channel_columns.expand(-1, height, -1)).view(images.shape)
    )


def adjust_sharpness(pixels: Tensor, factors: Tensor) -> Tensor:
    """Blend (B, H, W, 3) floats in place with a five-point blur: a factor of 0 gives the blur and 2 sharpens."""
    center = pixels[:, 1:-1, 1:-1]
    neighbor_sum = pixels[:, :-2, 1:-1] + pixels[:, 2:, 1:-1]
    neighbor_sum.add_(pixels[:, 1:-1, :-2]).add_(pixels[:, 1:-1, 2:])
    laplacian = neighbor_sum.sub_(center, alpha=4)
    center.addcmul_(laplacian, ((1 - factors) / 8).to(pixels.dtype)[:, None, None, None])
    return pixels
