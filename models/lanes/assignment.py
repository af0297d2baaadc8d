"""One-to-one assignment of queries to lanes. Shapes: B problems, P queries, G slots, V a lane vector."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from rehearse.datamodules.lanes.encoding import IS_LANE, START_X, START_Y, THETA, LaneGrid
from rehearse.models.kernels.dispatch import should_use_cpu_kernels
from rehearse.models.lanes.geometry import compute_line_iou, compute_mean_distance, is_valid_lane

MAX_LANES = 10  # on a GPU, the work grows as 3 to the power of the lanes

_subset_tables: dict[tuple[int, torch.device], tuple[Tensor, ...]] = {}


@torch.no_grad()
def assign_queries(predicted: Tensor, targets: Tensor, grid: LaneGrid) -> Tensor:
    """Return the (..., G) index of the query that is assigned to each target slot."""
    cost = compute_assignment_cost(predicted, targets, grid)
    problems = cost.flatten(0, -3)
    if should_use_cpu_kernels(problems):
        queries = torch.from_numpy(np.stack([linear_sum_assignment(problem.T)[1] for problem in problems.numpy()]))
    else:
        queries = solve_assignment(problems)
    return queries.view(*cost.shape[:-2], -1)


def compute_assignment_cost(predicted: Tensor, targets: Tensor, grid: LaneGrid) -> Tensor:
    """Return the (..., P, G) cost of (..., P, V) lanes for (..., G, V) targets. An empty slot costs nothing."""
    predicted = predicted[..., :, None, :]
    targets = targets[..., None, :, :]
    is_lane = is_valid_lane(targets)
    distance = compute_mean_distance(predicted, targets, grid)
    dy, dx, dtheta = (predicted[..., index] - targets[..., index] for index in (START_Y, START_X, THETA))
    start_distance = torch.hypot(dy * (grid.height - 1), dx * (grid.width - 1))
    errors = torch.stack([distance, start_distance, 180 * dtheta.abs()]) * is_lane
    similarity = (1 - errors / (errors.amax((-2, -1), keepdim=True) + 1e-4)).prod(0)
    p = predicted[..., IS_LANE].sigmoid()
    focal_cost = 0.75 * p**2 * torch.log(1 - p + 1e-12) - 0.25 * (1 - p) ** 2 * torch.log(p + 1e-12)
    return (focal_cost - 3 * similarity**2 - compute_line_iou(distance, grid)).nan_to_num(0, 0, 0) * is_lane


def solve_assignment(cost: Tensor) -> Tensor:
    """Map (B, P, G) costs to each lane's query, (B, G), exactly and without a host sync.

    This is dynamic programming over subsets of the lanes. A group of queries is summarized by the minimum cost of
    assigning each subset to it. Groups are merged in pairs until one is left, and the choices are then traced back.
    """
    query_count, lane_count = cost.shape[1:]
    subsets, singletons, left_subsets, right_subsets, unions = _get_subset_tables(lane_count, cost.device)
    # Other lanes can take at most G - 1 of a lane's G cheapest queries, so it needs no further candidates.
    cheapest = cost.topk(lane_count, 1, largest=False).indices.flatten(1)
    is_candidate = cost.new_zeros(cost.shape[:2]).scatter_(1, cheapest, 1.0)
    candidate_count = min(query_count, lane_count**2)
    candidates = is_candidate.topk(candidate_count, 1).indices
    level_count = math.ceil(math.log2(candidate_count))
    candidate_costs = cost.take_along_dim(candidates[..., None], 1)
    min_costs = cost.new_full((len(cost), 2**level_count, len(subsets)), torch.inf)
    min_costs[..., 0].zero_()
    min_costs[..., singletons] = F.pad(candidate_costs, (0, 0, 0, 2**level_count - candidate_count), value=torch.inf)

    merged_pairs = []
    for _ in range(level_count):
        left = min_costs[:, 0::2]
        right = min_costs[:, 1::2]
        merged_pairs.append((left, right))
        sums = left[..., left_subsets] + right[..., right_subsets]
        min_costs = torch.full_like(left, torch.inf).scatter_reduce_(2, unions.expand_as(sums), sums, "amin")

    assigned = subsets[-1].expand(len(cost), 1, 1)  # the subset of each group
    for left, right in reversed(merged_pairs):
        sums = (left + right.gather(2, assigned ^ subsets)).masked_fill_(subsets & ~assigned != 0, torch.inf)
        left_subset = sums.argmin(2, keepdim=True)
        assigned = torch.cat([left_subset, assigned ^ left_subset], 2).flatten(1)[..., None]
    return candidates.gather(1, (assigned & singletons).argmax(1).clamp(max=candidate_count - 1))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _get_subset_tables(lane_count: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return every subset as a bit mask, the singletons, and every pair of disjoint subsets with its union."""
    if (lane_count, device) not in _subset_tables:
        with torch.inference_mode(False):
            subsets = np.arange(2**lane_count)
            left, right = np.nonzero(subsets[:, None] & subsets == 0)
            tables = (subsets, 2 ** np.arange(lane_count), left, right, left | right)
            _subset_tables[lane_count, device] = tuple(torch.tensor(table, device=device) for table in tables)
    return _subset_tables[lane_count, device]
