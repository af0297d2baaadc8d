"""Random changes to a clip. Each is drawn once and applied to all its frames, so that they still show one road."""

import math
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.labels import Lane

type Effect = Callable[[RGBImage], Any]

EFFECT_PROBABILITY = 0.1


class Augmentation:
    """One draw, for images of the network's input size."""

    def __init__(self, height: int, width: int, rng: Generator) -> None:
        self.reversed, self.flipped = rng.random(2) < 0.5
        samplers = (
            _sample_channel_shuffle,
            _sample_brightness,
            _sample_hue_and_saturation,
            _sample_edge_blend,
            _sample_pixel_dropout,
            _sample_blur,
        )
        self.effects = [
            sample_effect(rng, height, width) for sample_effect in samplers if rng.random() < EFFECT_PROBABILITY
        ]
        self.size = (width, height)
        self.affine = None
        if rng.random() < EFFECT_PROBABILITY:
            center = ((width - 1) / 2, (height - 1) / 2)
            self.affine = cv2.getRotationMatrix2D(center, rng.uniform(-5, 5), rng.uniform(0.9, 1.1))
            self.affine[:, 2] = self.affine[:, 2] + rng.uniform(-0.1, 0.1, 2) * self.size

    def apply_to_image(self, image: RGBImage) -> RGBImage:
        output: Any = cv2.flip(image, 1) if self.flipped else image
        for effect in self.effects:
            output = effect(output)
        return output if self.affine is None else np.asarray(cv2.warpAffine(output, self.affine, self.size), np.uint8)

    def apply_to_lane(self, lane: Lane, source_width: int) -> Lane:
        """`lane` is in input pixels, scaled from an image of `source_width`."""
        if self.flipped:  # labels are scaled about the origin, so the source's last column is not the input's
            lane = lane * (-1, 1) + (self.size[0] * (1 - 1 / source_width), 0)
        return lane if self.affine is None else np.asarray(lane @ self.affine[:, :2].T + self.affine[:, 2], np.float64)


def _sample_channel_shuffle(rng: Generator, *size: int) -> Effect:
    order = rng.permutation(3)
    return lambda image: image.take(order, axis=2)


def _sample_brightness(rng: Generator, *size: int) -> Effect:
    table = (np.arange(256) * rng.uniform(0.9, 1.1) + rng.uniform(-10, 10)).clip(0, 255).astype(np.uint8)
    return lambda image: cv2.LUT(image, table)


def _sample_hue_and_saturation(rng: Generator, *size: int) -> Effect:
    levels = np.arange(256)
    hue, saturation = rng.integers(-10, 11, 2)
    table = np.dstack([(levels + hue) % 256, (levels + saturation).clip(0, 255), levels]).astype(np.uint8)
    return lambda image: cv2.cvtColor(
        cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), table), cv2.COLOR_HSV2RGB_FULL
    )


def _sample_edge_blend(rng: Generator, *size: int) -> Effect:
    strength = rng.uniform(0, 0.2)
    kernel = strength * np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]]) + (1 - strength) * np.diag([0, 1, 0])
    return lambda image: cv2.filter2D(image, -1, kernel)


def _sample_pixel_dropout(rng: Generator, height: int, width: int) -> Effect:
    block = rng.choice([1, max(1, height // 24)])
    keep_mask = rng.random((math.ceil(height / block), math.ceil(width / block), 1)) >= rng.uniform(0, 0.05)
    mask = keep_mask.repeat(block, 0).repeat(block, 1)[:height, :width]
    return lambda image: image * mask


def _sample_blur(rng: Generator, height: int, width: int) -> Effect:
    size = int(rng.choice([3, 5]))
    kind = rng.integers(3)
    sigma = rng.uniform(0.01, 3) * width / 768
    rotation = cv2.getRotationMatrix2D((size // 2, size // 2), rng.uniform(0, 180), 1)
    motion_kernel = np.asarray(cv2.warpAffine(np.eye(size), rotation, (size, size)), np.float64)
    if kind == 0:
        return lambda image: cv2.filter2D(image, -1, motion_kernel / motion_kernel.sum())
    if kind == 1:
        return lambda image: cv2.medianBlur(image, size)
    return lambda image: cv2.GaussianBlur(image, (0, 0), sigma)
