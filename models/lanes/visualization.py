"""Lanes drawn over images."""

from collections.abc import Sequence

import cv2
import numpy as np

from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.labels import Lane

SPATIAL_COLOR = np.array([0, 230, 255])
TEMPORAL_COLOR = np.array([255, 60, 200])
LABEL_COLOR = (60, 255, 60)
LABEL_OPACITY = 0.25
SUBPIXEL_BITS = 4


def draw_overlay(
    image: RGBImage, lanes: list[Lane], difficulties: list[float], labels: Sequence[Lane] = ()
) -> RGBImage:
    """Labels are green bands. Predictions go from cyan, for the spatial head, to magenta, for the cross-frame head."""
    overlay = image.copy()
    thickness = max(1, round(image.shape[1] / 320))

    def draw_lane(lane: Lane, color: Sequence[float], width: int) -> None:
        points = np.rint(lane * 2**SUBPIXEL_BITS).astype(np.int32)
        cv2.polylines(overlay, [points], False, color, width, cv2.LINE_AA, SUBPIXEL_BITS)

    if labels:
        for label in labels:
            draw_lane(label, LABEL_COLOR, 6 * thickness)
        cv2.addWeighted(overlay, LABEL_OPACITY, image, 1 - LABEL_OPACITY, 0, overlay)
    for lane, difficulty in zip(lanes, difficulties, strict=True):
        draw_lane(lane, (SPATIAL_COLOR + difficulty * (TEMPORAL_COLOR - SPATIAL_COLOR)).tolist(), thickness)
    return overlay
