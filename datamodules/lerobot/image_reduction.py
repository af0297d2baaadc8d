"""Cropping and resizing a camera's frames, as LeRobot's `image_crop_resize_processor` does."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from rehearse.datamodules.lerobot.features import PolicyFeature
from rehearse.errors import UserError

MAX_IMAGE_SIDE = 8192


class ImageReduction(NamedTuple):
    """A crop of [top, left, height, width], then an antialiased bilinear resize to `size`. Either may be None."""

    crop: list[int] | None = None
    size: list[int] | None = None

    @classmethod
    def from_feature(cls, feature: PolicyFeature) -> ImageReduction:
        return cls(feature.get("crop"), feature.get("size"))

    @property
    def is_identity(self) -> bool:
        return self.crop is None and self.size is None

    def get_output_shape(self, source_shape: Sequence[int]) -> tuple[int, int, int]:
        """Map a source's (H, W, 3) to the reduced one."""
        height, width = self.size or (self.crop[2:] if self.crop else source_shape[:2])
        return height, width, 3

    def apply_crop(self, images: Tensor) -> Tensor:
        if self.crop is None:
            return images
        top, left, height, width = self.crop
        return images[:, top : top + height, left : left + width]

    def apply(self, images: Tensor) -> Tensor:
        """Reduce (B, H, W, 3) images. uint8 stays uint8, which the CPU resizes several times faster than floats."""
        images = self.apply_crop(images)
        if self.size is None or list(images.shape[1:3]) == self.size:
            return images
        return F.interpolate(images.permute(0, 3, 1, 2), self.size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)


def build_reduction(
    camera: str, source_shape: Sequence[int], crops: Mapping[str, list[int]], size: list[int] | None
) -> ImageReduction:
    """`crops` may name a camera by its whole key or by its last part, such as "front"."""
    crop = next((crop for name, crop in crops.items() if matches_camera(name, camera)), None)
    if crop is not None:
        height, width = source_shape[:2]
        fits = len(crop) == 4 and min(crop[:2]) >= 0 and min(crop[2:]) > 0
        if not fits or crop[0] + crop[2] > height or crop[1] + crop[3] > width:
            raise UserError(
                f"--data.image_crop has {crop} for {camera}. Give [top, left, height, width] inside its frames of "
                f"{height}x{width}."
            )
    return ImageReduction(crop, size)


def matches_camera(name: str, camera: str) -> bool:
    return name == camera or camera.endswith(f".{name}")
