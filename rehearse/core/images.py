"""Image types and constants that several workloads share."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

type RGBImage = NDArray[np.uint8]  # (height, width, 3)

# For pixels from 0 to 1, as the pretrained backbones expect.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def make_image_grid(images: Sequence[RGBImage], column_count: int = 2) -> RGBImage:
    """Tile equally sized images, each with a black border of two pixels."""
    blanks = [np.zeros_like(images[0])] * (-len(images) % column_count)
    padded = [np.pad(image, ((2, 2), (2, 2), (0, 0))) for image in [*images, *blanks]]
    return np.vstack([np.hstack(row) for row in batched(padded, column_count, strict=True)])


def render_figure(figure: Any) -> RGBImage:
    """Rasterize a matplotlib `Figure`."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.array(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
