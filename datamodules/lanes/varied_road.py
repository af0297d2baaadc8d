"""Roads with more of what real ones have: other lenses, concrete, barriers, seams, unpainted edges and a hood."""

from typing import override

import cv2
import numpy as np

from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.road_renderer import HEIGHT, MAX_DISTANCE, MIN_DISTANCE, WIDTH, Road, fill_polygon

SEAM_WIDTH = 0.05


class VariedRoad(Road):
    """Most of the additions look like a lane line but have no label."""

    def __init__(self, seed: list[int], spray: bool = False) -> None:
        super().__init__(seed, spray)
        rng = self.rng
        uniform = rng.uniform
        self.focal_pixels = uniform(330, 700)
        self.horizon = uniform(0.34, 0.6) * HEIGHT
        self.label_distance = uniform(0.075, 0.095) * self.focal_pixels
        shoulders = uniform(0.3, [2.5, 6][rng.integers(2)], 2)
        self.edges = (self.lines[0] - shoulders[0], self.lines[-1] + shoulders[1])
        if rng.random() < 0.5:  # pavement or gravel, which may be brighter than the road
            self.verge = self.asphalt * uniform(0.5, 1.9) + uniform(-8, 8, 3)
        self.dashed = [is_dashed or rng.random() < 0.25 for is_dashed in self.dashed]
        if rng.random() < 0.3:
            self._remove_outer_line(-int(rng.integers(2)))

        self.barriers = [
            (edge, uniform(0, 0.5), uniform(0.55, 1.1), self.asphalt * uniform(0.5, 1.9))
            for edge in self.edges
            if rng.random() < 0.5
        ]
        self.seams = uniform(*self.edges, rng.integers(0, 4))
        self.roadside = uniform([0, 1, 1, 20, 0], [150, 12, 9, 130, 2], (rng.integers(0, 25), 5))
        self.hood_height = uniform(0.03, 0.12) * HEIGHT if rng.random() < 0.3 else 0.0
        self.hood_color = uniform(10, 120) * uniform(0.7, 1, 3)

    @override
    def _draw_ground(self) -> RGBImage:
        image = super()._draw_ground()
        for x in self.seams:
            if np.abs(self.lines - x).min() > 0.3:
                fill_polygon(image, self._project_strip(x, x + SEAM_WIDTH, MIN_DISTANCE, 80), 0.6 * self.asphalt)
        for z, offset, height, brightness, side in self.roadside:  # trees and buildings
            distance = (z - self.speed * self.time) % 150 + MIN_DISTANCE
            x = self.edges[1] + offset if side > 1 else self.edges[0] - offset - 3
            corners = self._project([x, x + 3, x + 3, x], distance, [0, 0, height, height])
            fill_polygon(image, corners, brightness * np.array([0.8, 1, 0.7]))
        distances = np.geomspace(MIN_DISTANCE, MAX_DISTANCE, 40)
        for x, bottom, top, color in self.barriers:
            outline = np.concatenate([self._project(x, distances, bottom), self._project(x, distances[::-1], top)])
            fill_polygon(image, outline, color)
        return image

    @override
    def _draw_traffic(self, image: RGBImage, occlusion_mask: RGBImage) -> None:
        super()._draw_traffic(image, occlusion_mask)
        if self.hood_height:
            axes = (WIDTH, round(self.hood_height))
            cv2.ellipse(image, (WIDTH // 2, HEIGHT), axes, 0, 0, 360, self.hood_color.tolist(), cv2.FILLED)

    def _remove_outer_line(self, index: int) -> None:
        self.lines = np.delete(self.lines, index)
        del self.dashed[index], self.paints[index]
