"""Unlabeled input: a video, an image, or a directory of frames. It is read a few frames at a time."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import batched
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from rehearse.core.files import wrap_read_errors
from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.datasets import FrameBatch, FrameInfo, stack_images
from rehearse.datamodules.lanes.encoding import LaneGrid
from rehearse.datamodules.lanes.transforms import CropResize
from rehearse.errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
DEFAULT_FPS = Fraction(10)


class FrameSourceLoader:
    """Batches of frames, each with its source image.

    Attributes:
        fps: The rate at which to play them.
        frame_frame_count: How many there are, or 0 if the file does not say.
    """

    def __init__(self, path: Path, crop: float, grid: LaneGrid, batch_size: int) -> None:
        self.path = path
        self.crop = crop
        self.grid = grid
        self.batch_size = batch_size
        if not path.exists():
            raise UserError(
                f"There is nothing at {path}. Give --data.source a video, an image or a directory of frames."
            )
        paths = path.glob("[!.]*") if path.is_dir() else [path]
        self.files = sorted(
            (file for file in paths if file.suffix.lower() in IMAGE_SUFFIXES), key=_get_natural_sort_key
        )
        self.fps = DEFAULT_FPS
        self.frame_count = len(self.files)
        if path.is_dir() and not self.files:
            raise UserError(
                f"{path} holds no images. Give --data.source the directory that has the frames, or a video."
            )
        if not self.files:
            with wrap_read_errors(path, "a video"), av.open(path.absolute()) as container:
                stream = container.streams.video[0]
                self.fps = stream.average_rate or stream.guessed_rate or DEFAULT_FPS
                self.frame_count = stream.frames

    @property
    def expected_batches(self) -> int | None:
        """Not `__len__`, at which Lightning would stop even where a file's header counts too few frames."""
        return math.ceil(self.frame_count / self.batch_size) or None

    def __iter__(self) -> Iterator[FrameBatch]:
        frames = (
            FrameInfo(name, CropResize(image.shape[1], len(image), self.crop, self.grid), index == 0, source=image)
            for index, (name, image) in enumerate(self._read_images())
        )
        for batch in batched(frames, self.batch_size, strict=False):
            yield FrameBatch(stack_images([frame.transform.apply(frame.source) for frame in batch]), list(batch))

    def _read_images(self) -> Iterator[tuple[str, RGBImage]]:
        for file in self.files:
            with wrap_read_errors(file, "a complete image"), Image.open(file) as image:
                pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
            yield file.name, pixels
        if self.files:
            return
        with wrap_read_errors(self.path, "a whole video"), av.open(self.path.absolute()) as container:
            for frame in container.decode(video=0):
                upright = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)  # phones record sideways
                yield self.path.name, np.ascontiguousarray(upright, np.uint8)


def _get_natural_sort_key(path: Path) -> list[int | str]:
    """2.jpg comes before 10.jpg."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
