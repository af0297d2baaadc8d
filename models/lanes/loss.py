"""PHNet's losses, in fp32. Predictions are (..., P, V) and targets (..., G, V), for G slots."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rehearse.datamodules.lanes.encoding import GEOMETRY, LOGITS, START_Y, THETA, LaneGrid
from rehearse.models.lanes.assignment import assign_queries
from rehearse.models.lanes.geometry import compute_line_iou, compute_mean_distance, is_valid_lane

CLASS_WEIGHT = 8.0
GEOMETRY_WEIGHT = 0.5
ROW_GEOMETRY_WEIGHTS = (3.0, 0.3, 0.3, 3.0)  # start_y, start_x, theta and end_y: only the ends are drawn
PERPENDICULAR_SCALE = 2  # leaves the distance of a lane at 30 degrees unchanged


class LossConfig(NamedTuple):
    """`min_head_weight` keeps a head learning where the router does not choose it."""

    shape_weight: float = 1.5
    min_head_weight: float = 0.1
    refine_rows: bool = False


def compute_query_losses(
    predicted: Tensor, targets: Tensor, queries: Tensor, grid: LaneGrid, config: LossConfig
) -> dict[str, Tensor]:
    """Each weighted term for each query, (..., P), given the (..., G) assignment."""
    is_lane = is_valid_lane(targets).expand_as(queries)
    lane_weights = is_lane / is_lane.sum(-1, keepdim=True).clamp(min=1)

    def scatter_to_queries(values: Tensor) -> Tensor:
        return predicted.new_zeros(predicted.shape[:-1]).scatter_add(-1, queries, values)

    is_assigned = scatter_to_queries(is_lane.float()) > 0
    background, lane = predicted[..., LOGITS].log_softmax(-1).unbind(-1)
    log_p = torch.where(is_assigned, lane, background)
    assigned_lanes = predicted.take_along_dim(queries[..., None], -2)
    focal_losses = -torch.where(is_assigned, 0.9, 0.1) * (1 - log_p.exp()) ** 2 * log_p
    geometry_losses = _compute_geometry_losses(assigned_lanes, targets, grid, config.refine_rows)
    distances = compute_mean_distance(assigned_lanes, targets, grid)
    if config.refine_rows:  # as F1 measures it; horizontal distances overstate the errors of flat lanes
        distances = distances * PERPENDICULAR_SCALE * torch.sin(torch.pi * targets[..., THETA].clamp(0.02, 0.98))
    iou_losses = 1 - compute_line_iou(distances, grid)
    return {
        "class_loss": CLASS_WEIGHT * focal_losses,
        "geometry_loss": GEOMETRY_WEIGHT * scatter_to_queries(geometry_losses * lane_weights),
        "shape_loss": config.shape_weight * scatter_to_queries(iou_losses * lane_weights),
    }


def _compute_geometry_losses(lanes: Tensor, targets: Tensor, grid: LaneGrid, refine_rows: bool) -> Tensor:
    """The smooth L1 loss in rows, pixels and degrees. `refine_rows` puts the lane's end in place of its length."""
    errors = list((lanes - targets)[..., GEOMETRY].unbind(-1))
    if refine_rows:
        errors[3] = errors[3] + lanes[..., START_Y].clamp(min=0) - targets[..., START_Y]
    units = grid.rows - 1, grid.width - 1, 180, grid.rows - 1
    scaled_errors = torch.stack([error * unit for error, unit in zip(errors, units, strict=True)])
    losses = F.smooth_l1_loss(scaled_errors, torch.zeros_like(scaled_errors), reduction="none")
    if refine_rows:
        losses = torch.stack([loss * weight for loss, weight in zip(losses, ROW_GEOMETRY_WEIGHTS, strict=True)])
    return losses.mean(0)


def compute_router_loss(logits: Tensor, advantage: Tensor) -> Tensor:
    """Raises a query's difficulty where the cross-frame head's (N, P) `advantage` is above its frame's median.

    The published loss is linear in the difficulty, and drives the sigmoid to where it has no gradient within a few
    dozen steps. This cross-entropy pulls the same way, and can always come back. `logits` has a first axis of stages.
    """
    excess = advantage - advantage.median(-1, keepdim=True).values
    labels = (excess > 0).float().expand_as(logits)
    return (excess.abs() * F.binary_cross_entropy_with_logits(logits, labels, reduction="none")).sum(-1).mean()


def compute_clip_losses(
    heads: Tensor, logits: Tensor, targets: Tensor, grid: LaneGrid, config: LossConfig
) -> dict[str, Tensor]:
    """The loss of both heads' (2, stages, N, P, V) lanes and the routers' (stages, N, P) logits, and its parts.

    The router weights each head's loss.
    """
    queries = assign_queries(heads, targets, grid)
    terms = compute_query_losses(heads, targets, queries, grid, config)
    head_losses = torch.stack(list(terms.values())).sum(0).mean(1)
    with torch.no_grad():
        # Each on its own assignment alone, a head would win a query merely by calling it background.
        swapped_terms = compute_query_losses(heads, targets, queries.flip(0), grid, config)
        swapped_losses = torch.stack(list(swapped_terms.values())).sum(0).mean(1)
        advantage = (head_losses[0] + swapped_losses[0] - head_losses[1] - swapped_losses[1]) / 2
        difficulty = logits.sigmoid().mean(0)
    router_loss = compute_router_loss(logits, advantage)
    logged_terms = {name: term.sum(-1).mean() for name, term in terms.items()} | {
        "router_loss": router_loss,
        "spatial_loss": head_losses[0].sum(-1).mean(),
        "temporal_loss": head_losses[1].sum(-1).mean(),
        "temporal_share": (difficulty > 0.5).float().mean(),
        "difficulty_spread": difficulty.std(),
    }
    temporal_weight = config.min_head_weight + (1 - 2 * config.min_head_weight) * difficulty
    loss = torch.lerp(head_losses[0], head_losses[1], temporal_weight).sum(-1).mean() + router_loss
    return {"loss": loss} | {name: term.detach() for name, term in logged_terms.items()}
