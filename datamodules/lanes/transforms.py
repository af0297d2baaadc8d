"""From a source image to the network's input, and back."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from rehearse.core.files import wrap_read_errors
from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.encoding import LaneGrid
from rehearse.datamodules.lanes.labels import Lane


class CropResize(NamedTuple):
    """The part of a source image that the network sees: all but the top `crop` of its height."""

    width: int
    height: int
    crop: float
    grid: LaneGrid

    @property
    def top(self) -> int:
        return min(round(self.height * self.crop), self.height - 1)

    def apply(self, image: RGBImage) -> RGBImage:
        """`image` may be a reduced copy of the source."""
        cropped = image[min(round(self.top * len(image) / self.height), len(image) - 1) :]
        while (
            cropped.shape[1] >= 2 * self.grid.width and len(cropped) >= 2 * self.grid.height
        ):  # or thin lines would alias
            cropped = _resize(cropped, cropped.shape[1] // 2, len(cropped) // 2)
        return _resize(cropped, self.grid.width, self.grid.height)

    def to_input(self, lane: Lane) -> Lane:
        return (lane - (0, self.top)) * self._scale

    def to_source(self, lane: Lane) -> Lane:
        return lane / self._scale + (0, self.top)

    @property
    def _scale(self) -> tuple[float, float]:
        return self.grid.width / self.width, self.grid.height / (self.height - self.top)


def read_input(path: Path, crop: float, grid: LaneGrid) -> tuple[RGBImage, CropResize]:
    """A JPEG is decoded at the smallest size that still covers the input."""
    with wrap_read_errors(path, "a complete image"), Image.open(path) as image:
        transform = CropResize(*image.size, crop, grid)
        image.draft("RGB", (grid.width, round(grid.height / (1 - crop))))
        return transform.apply(np.asarray(image.convert("RGB"))), transform


def _resize(image: RGBImage, width: int, height: int) -> RGBImage:
    return np.asarray(cv2.resize(image, (width, height)), np.uint8)
