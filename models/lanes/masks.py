"""Lanes as the benchmarks' scorers draw them, and their overlaps.

The pixels are those of drawing each segment on a whole canvas. But a lane is drawn once, in one call, on just the part
of the canvas that it touches, and kept as bits.
"""

import math
from itertools import product
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import splev, splprep
from scipy.linalg.lapack import dgtsv

from rehearse.datamodules.lanes.labels import Lane

type ScoringProtocol = Literal["C", "R"]

THICKNESS = 30
SAMPLES_IN_SEGMENT = {"C": 50, "R": 5}
POWERS = np.vander(np.arange(SAMPLES_IN_SEGMENT["C"]) / SAMPLES_IN_SEGMENT["C"], 4, increasing=True)


class Mask(NamedTuple):
    """`bits` holds a box of the canvas. Its `left` and `right` count words of 64 pixels."""

    top: int
    bottom: int
    left: int
    right: int
    bits: NDArray[np.uint64]
    area: int


def rasterize_lanes(lanes: list[Lane], canvas: tuple[int, int], protocol: ScoringProtocol) -> list[Mask]:
    """Protocol R leaves out a lane of under two points; under C it stays, and overlaps nothing."""
    lanes = [lane[np.append(True, (lane[1:] != lane[:-1]).any(1))] for lane in lanes]
    if protocol == "R":
        return [_rasterize(_sample_b_spline(lane).astype(np.int32), canvas) for lane in lanes if len(lane) > 1]
    return [_rasterize(np.rint(_sample_natural_spline(lane)).astype(np.int32), canvas) for lane in lanes]


def compute_iou_matrix(first: list[Mask], second: list[Mask]) -> NDArray[np.float64]:
    """The IoU of each pair."""
    ious = np.zeros((len(first), len(second)))
    for (row, a), (column, b) in product(enumerate(first), enumerate(second)):
        top = max(a.top, b.top)
        bottom = min(a.bottom, b.bottom)
        left = max(a.left, b.left)
        right = min(a.right, b.right)
        if top < bottom and left < right:
            intersection_bits = a.bits[top - a.top : bottom - a.top, left - a.left : right - a.left]
            intersection_bits = intersection_bits & b.bits[top - b.top : bottom - b.top, left - b.left : right - b.left]
            if intersection_bits.any():
                intersection = int(np.bitwise_count(intersection_bits).sum())
                ious[row, column] = intersection / (a.area + b.area - intersection)
    return ious


def _sample_natural_spline(lane: Lane) -> Lane:
    """Sample a natural cubic spline, parameterized by chord length. SciPy's class is too slow for this."""
    if len(lane) < 3:
        return lane
    deltas = lane[1:] - lane[:-1]
    chords = np.hypot(*deltas.T)
    slopes = deltas / chords[:, None]
    second_derivatives = np.zeros_like(lane)
    diagonal = 2 * (chords[:-1] + chords[1:])
    off_diagonal = chords[1:-1]
    right_side = 6 * (slopes[1:] - slopes[:-1])
    second_derivatives[1:-1] = (
        dgtsv(off_diagonal, diagonal, off_diagonal, right_side)[3] if len(lane) > 3 else right_side / diagonal
    )
    start_terms, end_terms = (
        chords[:, None] ** 2 / 6 * side for side in (second_derivatives[:-1], second_derivatives[1:])
    )
    coefficients = np.stack(
        [lane[:-1], deltas - 2 * start_terms - end_terms, 3 * start_terms, end_terms - start_terms], 1
    )
    return np.concatenate([(POWERS @ coefficients).reshape(-1, 2), lane[-1:]])


def _sample_b_spline(lane: Lane) -> Lane:
    curve = splprep(lane.T, s=0, k=min(3, len(lane) - 1))[0]
    return np.column_stack(splev(np.linspace(0, 1, SAMPLES_IN_SEGMENT["R"] * (len(lane) - 1) + 1), curve))


def _rasterize(points: NDArray[np.int32], canvas: tuple[int, int]) -> Mask:
    x, y, width, height = cv2.boundingRect(points)
    left = max(0, x - THICKNESS) // 64 * 64
    top = max(0, y - THICKNESS)
    right = min(canvas[0], x + width + THICKNESS)
    bottom = min(canvas[1], y + height + THICKNESS)
    if len(points) < 2 or left >= right or top >= bottom:
        return Mask(0, 0, 0, 0, np.zeros((0, 0), np.uint64), 0)
    pairs = np.ascontiguousarray(points).view(np.int64)[:, 0]
    is_new_point = np.append(True, pairs[1:] != pairs[:-1])
    is_new_point[-1] = True  # one point alone would draw nothing
    pixels = np.zeros((bottom - top, math.ceil((right - left) / 64) * 64), np.uint8)
    cv2.polylines(
        pixels[:, : right - left], [points[is_new_point] - np.array([left, top], np.int32)], False, 1, THICKNESS
    )
    bits = np.packbits(pixels).view(np.uint64).reshape(len(pixels), -1)
    return Mask(top, bottom, left // 64, left // 64 + bits.shape[1], bits, int(np.bitwise_count(bits).sum()))
