"""Generated dashcam videos: a flat road that bends, with dashes, lane changes, shadows, glare and traffic.

Distances are in meters: x to the right of the road's center line, and z ahead of the camera.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.labels import Lane
from rehearse.datamodules.lanes.spray import Spray

WIDTH = 640
HEIGHT = 368
FPS = 10
MIN_DISTANCE = 2.0
MAX_DISTANCE = 300.0
DASH_PERIOD = 9.0
SUBPIXEL_BITS = 3


class Marking(NamedTuple):
    """A lane line in one frame. They are numbered from 0, from the left."""

    line_index: int
    points: Lane
    dashed: bool
    hidden_fraction: float  # of its label


class Vehicle(NamedTuple):
    """It keeps to a lane, at `speed` meters a second relative to the camera."""

    x: float
    z: float
    speed: float
    width: float
    height: float
    length: float
    color: NDArray[np.float64]


class Road:
    """One video, decided by its seed. `spray` adds splashes to it and changes nothing else."""

    def __init__(self, seed: list[int], spray: bool = False) -> None:
        self.spray = Spray(seed) if spray else None
        self.rng = rng = np.random.default_rng(seed)
        uniform = rng.uniform
        lanes = int(rng.integers(2, 4))
        spacing = uniform(3.1, 3.8)
        self.lines = (np.arange(lanes + 1) - lanes / 2) * spacing
        self.dashed = [0 < line < lanes and rng.random() < 0.85 for line in range(lanes + 1)]
        lane_centers = self.lines[:-1] + spacing / 2
        ego_lane = int(rng.integers(lanes))
        self.start_x = lane_centers[ego_lane] + uniform(-0.4, 0.4)
        neighbor = ego_lane + (1 if ego_lane == 0 else -1 if ego_lane == lanes - 1 else rng.choice([-1, 1]))
        self.lane_change = (lane_centers[neighbor] - lane_centers[ego_lane]) * (rng.random() < 0.3)
        self.lane_change_time = uniform(-1, 2)
        self.speed = uniform(12, 28)
        self.phases = uniform(0, 2 * np.pi, 3)
        self.bend = uniform(0, 1 / 130) * (rng.random() < 0.8)
        self.horizon = uniform(0.38, 0.58) * HEIGHT
        self.focal_pixels = 520.0
        self.label_distance = 45.0
        self.hood_height = 0.0  # in pixels; labels end there
        self.camera_height = uniform(1.2, 1.8)
        self.yaw = uniform(-0.04, 0.04)
        self.paint_width = uniform(0.11, 0.2)
        shoulders = uniform(0.3, 2.5, 2)
        self.edges = (self.lines[0] - shoulders[0], self.lines[-1] + shoulders[1])

        light = uniform(0.35, 1.15)
        self.asphalt = light * (uniform(55, 130) + uniform(-6, 6, 3))
        self.paints = [self.asphalt + uniform(0.45, 1) * (light * 235 - self.asphalt) for _ in self.lines]
        if rng.random() < 0.35:
            self.paints[0] = light * np.array([230, 190, 60])
        self.verge = light * uniform([50, 70, 30], [170, 160, 110])
        self.sky = light * uniform([90, 140, 180], 235)
        self.skyline = np.abs(rng.normal(0, 22, 24))
        self.shadows = uniform([0, 1, -9, 4, 0.4], [150, 9, 3, 14, 0.8], (rng.integers(0, 9), 5))
        self.glare = uniform([0, -0.1, 40, 0], [WIDTH, 0.3, 110, 2 * np.pi]) if rng.random() < 0.3 else None
        other_centers = [
            center
            for lane, center in enumerate(lane_centers)
            if lane != ego_lane and (lane != neighbor or not self.lane_change)
        ]
        self.vehicles = [
            self._sample_vehicle(center, uniform(2, 14)) for center in other_centers if rng.random() < 0.55
        ]
        lead_vehicle = self._sample_vehicle(lane_centers[ego_lane], uniform(16, 35))
        if rng.random() < 0.5:
            self.vehicles.append(lead_vehicle)
        grain = cv2.resize(rng.normal(0, 4, (40, 40)), (2 * WIDTH, 2 * HEIGHT), interpolation=cv2.INTER_CUBIC)
        noise = grain[..., None] + rng.normal(0, uniform(1, 5), (2 * HEIGHT, 2 * WIDTH, 1))
        self.noise = noise.astype(np.int8).repeat(3, 2)

    def _sample_vehicle(self, x: float, z: float) -> Vehicle:
        uniform = self.rng.uniform
        size = (2.5, uniform(2.8, 3.6), uniform(8, 14)) if self.rng.random() < 0.45 else (1.8, 1.45, 4.4)
        return Vehicle(
            x + uniform(-0.4, 0.4),
            z,
            self.rng.choice([-1, 1]) * uniform(2, 6),
            *size,
            uniform(20, 220) * uniform(0.6, 1, 3),
        )

    def render_frames(self, count: int) -> Iterator[tuple[RGBImage, list[Marking]]]:
        for self.time in np.arange(count) / FPS:
            progress = np.clip((self.time - self.lane_change_time) / 3, 0, 1)
            self.x = (
                self.start_x + self.lane_change * (1 - np.cos(np.pi * progress)) / 2 + 0.15 * self._oscillate(0, 1.5)
            )
            self.heading = self.yaw + self.lane_change * np.pi * np.sin(np.pi * progress) / 6 / self.speed
            self.curvature = self.bend * self._oscillate(1, 0.4)
            self.pitch = 1.2 * self._oscillate(2, 5)
            image = self._draw_ground()
            occlusion_mask = np.zeros((HEIGHT, WIDTH), np.uint8)
            self._draw_traffic(image, occlusion_mask)
            if self.glare is not None:
                self._draw_glare(image, occlusion_mask, *self.glare)
            if self.spray:
                self.spray.draw_next_frame(image, occlusion_mask)
            top, left = self.rng.integers([HEIGHT, WIDTH])
            grainy = cv2.add(image, self.noise[top : top + HEIGHT, left : left + WIDTH], dtype=cv2.CV_8U)
            yield np.asarray(grainy, np.uint8), list(self._get_markings(occlusion_mask))

    def _oscillate(self, phase_index: int, rate: float) -> float:
        return float(np.sin(rate * self.time + self.phases[phase_index]))

    def _project(self, x: ArrayLike, z: ArrayLike, elevation: ArrayLike = 0.0) -> Lane:
        x, z, elevation = np.broadcast_arrays(x, z, elevation)
        lateral = x - self.x + self.curvature * z**2 / 2 - self.heading * z
        row_offset = self.focal_pixels * (self.camera_height - elevation) / z
        return np.stack([WIDTH / 2 + self.focal_pixels * lateral / z, self.horizon + self.pitch + row_offset], -1)

    def _project_strip(self, left: float, right: float, near: float, far: float) -> Lane:
        z = np.geomspace(max(near, MIN_DISTANCE), max(far, MIN_DISTANCE), 40 if far - near > DASH_PERIOD else 3)
        return np.concatenate([self._project(left, z), self._project(right, z[::-1])])

    def _draw_ground(self) -> RGBImage:
        image = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        distance = self.speed * self.time
        horizon = self.horizon + self.pitch
        cv2.rectangle(image, (0, 0), (WIDTH, HEIGHT), self.verge.tolist(), cv2.FILLED)
        cv2.rectangle(image, (0, 0), (WIDTH, int(horizon)), self.sky.tolist(), cv2.FILLED)
        hills = np.c_[np.linspace(0, WIDTH, len(self.skyline)), horizon - self.skyline]
        fill_polygon(image, np.r_[hills, [[WIDTH, horizon + 1], [0, horizon + 1]]], 0.6 * self.verge)
        fill_polygon(image, self._project_strip(*self.edges, MIN_DISTANCE, MAX_DISTANCE), self.asphalt)
        for x, dashed, paint in zip(self.lines, self.dashed, self.paints, strict=True):
            dashes = [(z, z + 3) for z in np.arange(-(distance % DASH_PERIOD), 90, DASH_PERIOD) if z + 3 > MIN_DISTANCE]
            for near, far in dashes if dashed else [(MIN_DISTANCE, 120)]:
                fill_polygon(
                    image, self._project_strip(x - self.paint_width / 2, x + self.paint_width / 2, near, far), paint
                )
        shade = np.full_like(image, 255)
        for z, length, left, width, strength in self.shadows:
            if (near := (z - distance) % 150 - length) < 60:
                fill_polygon(
                    shade, self._project_strip(left, left + width, near, near + length), np.full(3, 255 * strength)
                )
        return np.asarray(cv2.multiply(image, cv2.blur(shade, (7, 3)), scale=1 / 255), np.uint8)

    def _draw_traffic(self, image: RGBImage, occlusion_mask: RGBImage) -> None:
        for vehicle in sorted(self.vehicles, key=lambda vehicle: -abs(vehicle.x - self.x) - 9 * (vehicle.z > 15)):
            back = vehicle.z + vehicle.speed * self.time
            if back + vehicle.length < MIN_DISTANCE:
                continue
            xs = vehicle.x + np.array([-0.5, 0.5]) * vehicle.width
            ends = max(back, MIN_DISTANCE / 2), back + vehicle.length
            corners = self._project(*np.meshgrid(xs, ends, [0, vehicle.height])).reshape(-1, 2)
            outline = cv2.convexHull(corners.astype(np.float32))[:, 0]
            fill_polygon(image, outline, 0.7 * vehicle.color)
            fill_polygon(occlusion_mask, outline, np.ones(1))
            for low, high, color in (
                (0, 1, vehicle.color),
                (0, 0.2, np.full(3, 15)),
                (0.62, 0.9, vehicle.color / 3),
            ):
                heights = np.array([low, low, high, high]) * vehicle.height
                fill_polygon(image, self._project(xs[[0, 1, 1, 0]], ends[0], heights), color)

    def _draw_glare(
        self, image: RGBImage, occlusion_mask: RGBImage, x: float, below: float, radius: float, phase: float
    ) -> None:
        """Low sun on the windshield. It flares up for a few frames at a time."""
        rows, columns = np.ogrid[:HEIGHT:4, :WIDTH:4]
        reach = radius * (1 + 0.7 * np.sin(5 * self.time + phase))
        glow = np.exp(-((columns - x) ** 2 + (rows - self.horizon - below * HEIGHT) ** 2) / reach**2)
        light = cv2.resize((400 * glow).clip(0, 255).astype(np.uint8), (WIDTH, HEIGHT))
        cv2.add(image, cv2.merge([light] * 3), image)
        occlusion_mask |= light > 200

    def _get_markings(self, occlusion_mask: RGBImage) -> Iterator[Marking]:
        depth = self.focal_pixels * self.camera_height
        z = depth / np.linspace(
            HEIGHT - 1 - self.hood_height - self.horizon - self.pitch, depth / self.label_distance, 60
        )
        for index, x in enumerate(self.lines):
            points = self._project(x, z)
            points = points[(points[:, 0] >= 0) & (points[:, 0] <= WIDTH - 1)]
            if len(points) >= 6:
                columns, rows = points.astype(int).T
                kept_indices = np.linspace(0, len(points) - 1, min(len(points), 14)).astype(int)
                hidden_fraction = float(occlusion_mask[rows, columns].mean())
                yield Marking(index, points[kept_indices], self.dashed[index], hidden_fraction)


def fill_polygon(image: RGBImage, outline: NDArray[Any], color: NDArray[Any]) -> None:
    points = (outline * 2**SUBPIXEL_BITS).astype(np.int32)
    cv2.fillPoly(image, [points], color.clip(0, 255).tolist(), cv2.LINE_AA, SUBPIXEL_BITS)
