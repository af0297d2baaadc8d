"""Splashes on the windshield of a generated video.

A lane behind a truck can be inferred from the other lanes in the same frame. A splash may hide those as well.
"""

import cv2
import numpy as np

from rehearse.core.images import RGBImage

SPLASH_PROBABILITY = 0.1  # after a clear frame
MAX_SPLASH_FRAMES = 2


class Spray:
    frames_until_splash: int
    splash_frames: int

    def __init__(self, seed: list[int]) -> None:
        self.rng = np.random.default_rng(seed).spawn(1)[0]  # independent of the road's generator
        self._sample_splash()

    def draw_next_frame(self, image: RGBImage, occlusion_mask: RGBImage) -> None:
        if self.frames_until_splash:
            self.frames_until_splash -= 1
            return
        height, width = occlusion_mask.shape
        texture = np.asarray(cv2.resize(self.texture, (width, height), interpolation=cv2.INTER_CUBIC), np.float32)
        distance = np.abs(np.linspace(0, 1, width, dtype=np.float32) - self.center) + 0.03 * texture
        opacity = ((self.radius - distance) / 0.1).clip(0, 1)[..., None]
        image[:] = (image + opacity * (self.color + 12 * texture[..., None] - image)).clip(0, 255)
        occlusion_mask |= opacity[..., 0] == 1
        self.splash_frames -= 1
        if not self.splash_frames:
            self._sample_splash()

    def _sample_splash(self) -> None:
        """`center` and `radius` are fractions of the image's width."""
        self.frames_until_splash = int(self.rng.geometric(SPLASH_PROBABILITY))
        self.splash_frames = int(self.rng.integers(1, MAX_SPLASH_FRAMES + 1))
        self.center = self.rng.uniform(0, 1)
        self.radius = self.rng.uniform(0.4, 1.0)
        self.color = self.rng.uniform(90, 200) + self.rng.uniform(-10, 10, 3)
        self.texture = self.rng.standard_normal((9, 16), np.float32)
