"""Lane vectors, laid out as in datamodules/lanes/encoding.py: priors, straight lines and decoding."""

import numpy as np
import torch
from torch import Tensor

from rehearse.datamodules.lanes.encoding import IS_LANE, LENGTH, LOGITS, START_Y, XS, LaneGrid
from rehearse.datamodules.lanes.labels import Lane

PUBLISHED_WIDTH = 768  # distances in pixels are stated at this input width, and scale with it
SUPPRESSION_PIXELS = 50
LINE_IOU_RADIUS = 15


def make_initial_priors(count: int) -> Tensor:
    """Return (count, 3) starts and angles: up the left edge, along the bottom and up the right edge, two at each."""
    start_count = count // 8
    indices = torch.arange(start_count).repeat_interleave(2)
    heights = 0.8 * indices / max(1, start_count - 1)
    bottom_xs = (indices + 1) / (2 * start_count + 2)
    zeros = torch.zeros(len(indices))
    groups = [
        (heights, zeros, [0.16, 0.32]),
        (zeros, bottom_xs, [0.2, 0.4]),
        (zeros, 0.5 + bottom_xs, [0.6, 0.8]),
        (heights, zeros + 1, [0.68, 0.84]),
    ]
    return torch.cat([torch.stack([y, x, torch.tensor(angles).repeat(start_count)], 1) for y, x, angles in groups])


def compute_straight_line(pose: Tensor, grid: LaneGrid) -> Tensor:
    """(..., 3) starts and angles to x at each row, as a fraction of the width."""
    start_y, start_x, theta = pose[..., None].unbind(-2)
    heights = torch.linspace(0, 1, grid.rows, device=pose.device)
    return start_x + (heights - start_y) * (grid.height / (grid.width - 1) / torch.tan(torch.pi * theta + 1e-5))


def get_lane_probability(lanes: Tensor) -> Tensor:
    return lanes[..., LOGITS].softmax(-1)[..., IS_LANE]


def get_covered_rows(lanes: Tensor, grid: LaneGrid) -> Tensor:
    """(..., rows): from each lane's start, for its length."""
    interval_count = grid.rows - 1
    start = (lanes[..., START_Y, None] * interval_count).round().clamp(0, interval_count)
    rows = torch.arange(grid.rows, device=lanes.device)
    return (rows >= start) & (rows < start + (lanes[..., LENGTH, None] * interval_count).round())


def apply_nms(lanes: Tensor, grid: LaneGrid, threshold: float) -> tuple[Tensor, Tensor]:
    """Greedy non-maximum suppression of (B, P, V) lanes: the (B, G) indices of the best, and which are valid.

    Each of a fixed number of rounds takes the best lane left, so the host never waits for a result.
    """
    scores = get_lane_probability(lanes)
    xs = lanes[..., XS]
    covered = get_covered_rows(lanes, grid)
    scores = torch.where((scores >= threshold) & (covered.sum(-1) >= 2), scores, -1)
    max_distance = SUPPRESSION_PIXELS / (PUBLISHED_WIDTH - 1)
    queries = torch.arange(lanes.shape[1], device=lanes.device)
    indices = []
    is_kept = []
    for _ in range(grid.max_lanes):
        score, best_index = scores.max(-1, keepdim=True)
        row = best_index[..., None].expand(-1, 1, grid.rows)
        shared_rows = covered & covered.gather(1, row)
        is_duplicate = torch.where(shared_rows, (xs - xs.gather(1, row)).abs(), 0).sum(
            -1
        ) < max_distance * shared_rows.sum(-1)
        scores = scores.masked_fill(is_duplicate | (queries == best_index), -1)
        indices.append(best_index)
        is_kept.append(score >= 0)
    return torch.cat(indices, 1), torch.cat(is_kept, 1)


def get_visible_rows(lanes: Tensor, grid: LaneGrid) -> Tensor:
    """(..., rows): those that a lane covers inside the image."""
    return get_covered_rows(lanes, grid) & (lanes[..., XS] >= 0) & (lanes[..., XS] <= 1)


def decode_points(lanes: Tensor, grid: LaneGrid) -> list[Lane]:
    """(N, V) lanes as points in input pixels, from the bottom up."""
    xs = lanes[:, XS].double().numpy() * (grid.width - 1)
    ys = grid.height * np.linspace(1, 0, grid.rows)
    return [np.c_[x[rows], ys[rows]] for x, rows in zip(xs, get_visible_rows(lanes, grid).numpy(), strict=True)]


def is_valid_lane(targets: Tensor) -> Tensor:
    return targets[..., IS_LANE] > 0


def compute_mean_distance(predicted: Tensor, targets: Tensor, grid: LaneGrid) -> Tensor:
    """Return the mean horizontal distance in pixels, over the rows where the target is in view. The two broadcast."""
    xs = targets[..., XS]
    is_visible = (xs >= 0) & (xs < grid.width)
    distances = (predicted[..., XS] * (grid.width - 1) - xs).abs()
    return (distances * is_visible).sum(-1) / is_visible.sum(-1).clamp(min=1)


def compute_line_iou(distance: Tensor, grid: LaneGrid) -> Tensor:
    """Return the IoU of two strips that are a mean `distance` apart. It is negative where they do not touch."""
    thickness = 2 * LINE_IOU_RADIUS * grid.width / PUBLISHED_WIDTH
    return (thickness - distance) / (thickness + distance)
