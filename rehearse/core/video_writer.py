"""Writing an H.264 MP4 that any player opens."""

from fractions import Fraction
from pathlib import Path

import av

from rehearse.core.images import RGBImage


class VideoWriter:
    """Takes RGB images one at a time, and scales them to the size of the first. Close it after use."""

    def __init__(self, path: Path, fps: Fraction | int) -> None:
        self.container = av.open(path.absolute(), "w")
        rate = Fraction(fps).limit_denominator(1001)
        self.stream = self.container.add_stream("libx264", rate, {"preset": "veryfast"})
        self.is_empty = True

    def add(self, image: RGBImage) -> None:
        if self.is_empty:
            height, width = image.shape[:2]
            self.stream.height = height + height % 2  # H.264 needs even sizes
            self.stream.width = width + width % 2
            self.is_empty = False
        self.container.mux(self.stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))

    def close(self) -> None:
        if not self.is_empty:
            self.container.mux(self.stream.encode())
        self.container.close()
