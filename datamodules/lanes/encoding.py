"""Lanes as the network's vectors.

A vector holds two class scores, the start's height and x, the angle, the length, and then x at each of the evenly
spaced rows. Row 0 is the image's bottom edge. In a target, x is in pixels; the four before it are fractions.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import make_interp_spline

from rehearse.datamodules.lanes.labels import Lane

LOGITS = slice(0, 2)
GEOMETRY = slice(2, 6)
POSE = slice(2, 5)
XS = slice(6, None)
IS_LANE = 1
START_Y = 2
START_X = 3
THETA = 4
LENGTH = 5
ABSENT = -1e5


class LaneGrid(NamedTuple):
    """The network's input size, its rows, and the most lanes in a frame."""

    height: int = 384
    width: int = 768
    rows: int = 72
    max_lanes: int = 4


def encode_lanes(lanes: list[Lane], grid: LaneGrid) -> tuple[NDArray[np.float32], int]:
    """The (slots, 6 + rows) target of lanes in input pixels, and how many did not fit. The outermost go first."""
    vectors = [vector for lane in lanes if (vector := _encode_lane(lane, grid)) is not None]
    dropped_count = max(0, len(vectors) - grid.max_lanes)
    if dropped_count:
        vectors.sort(key=lambda vector: abs(vector[XS][0] - grid.width / 2))
    target = np.full((grid.max_lanes, 6 + grid.rows), ABSENT, np.float32)
    target[:, LOGITS] = 1, 0
    for slot, vector in zip(target, vectors, strict=False):
        slot[:] = vector
    return target, dropped_count


def downsample_lane(lane: Lane, band: float = 12) -> Lane:
    """One mean point for each `band` pixels of height."""
    _, index = np.unique(lane[:, 1] // band, return_inverse=True)
    return np.column_stack([np.bincount(index, values) for values in lane.T]) / np.bincount(index)[:, None]


def _encode_lane(lane: Lane, grid: LaneGrid) -> NDArray[np.float64] | None:
    """Return the (6 + rows,) target vector of a lane, or None if it covers fewer than two rows."""
    y, unique_indices = np.unique(lane[:, 1], return_index=True)  # from the top down
    if len(lane) < 3 or len(y) < 2:
        return None
    x = lane[unique_indices, 0]
    interval_count = grid.rows - 1
    row_y = grid.height * (1 - np.arange(grid.rows) / interval_count)
    row_y = row_y[row_y >= y[0]]
    is_below = row_y > y[-1]
    if is_below.all():
        return None
    extrapolated = x[-1] + (row_y[is_below] - y[-1]) * (x[-1] - x[-2]) / (y[-1] - y[-2])
    xs = np.concatenate(
        [extrapolated, make_interp_spline(y, x, min(3, len(y) - 1), check_finite=False)(row_y[~is_below])]
    )
    # A lane starts at the row nearest to its label's lower end. The rows beneath only steady its shape.
    visible_rows = np.flatnonzero((xs >= 0) & (xs < grid.width) & (row_y <= y[-1] + grid.height / interval_count / 2))
    if len(visible_rows) < 2:
        return None
    start = visible_rows[0]
    angles = (
        np.arctan((visible_rows[1:] - start) * grid.height / interval_count / (xs[visible_rows[1:]] - xs[start] + 1e-5))
        / np.pi
    )
    attributes = [
        0,
        1,
        start / interval_count,
        xs[start] / (grid.width - 1),
        np.mean(angles + (angles <= 0)),
        len(visible_rows) / interval_count,
    ]
    return np.concatenate([attributes, xs, np.full(grid.rows - len(xs), ABSENT)])
