"""From features to lanes. Shapes: N frames, P priors, S sampled rows, C channels, V a lane vector."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rehearse.datamodules.lanes.encoding import LaneGrid
from rehearse.models.lanes.geometry import compute_straight_line

# An optimizer step moves every output by about as much, so outputs that need precision are scaled down.
STAGE_OFFSET_SCALES = (1.0, 0.3, 0.15)
ROW_OFFSET_SCALE = 0.05
# With these biases an untrained lane starts near the bottom edge, and ends at 0.7 of the height.
BELOW_LOGIT_BIAS = -2
START_BIAS = -0.03
END_BIAS = 0.2


class Priors(NamedTuple):
    """What a stage starts from. The first axis is 1 while all frames share it."""

    pose: Tensor  # (N, P, 3)
    xs: Tensor  # (N, P, rows)
    query: Tensor  # (N, P, C)


class RowEstimates(NamedTuple):
    """What the features along a prior say about its lane, in fractions of the image's size."""

    offsets: Tensor  # (N, P, rows)
    start_y: Tensor  # (N, P, 1)
    end_y: Tensor  # (N, P, 1)


class RowHead(nn.Module):
    """Estimates at each sampled row how far away the lane is, and whether the row is past either of its ends.

    All rows share the weights, so this learns from far fewer frames than a `Head`, which sees one vector a lane.
    """

    interpolation: Tensor

    def __init__(self, channels: int, grid: LaneGrid, sampled_rows: list[int]) -> None:
        super().__init__()
        self.hidden = nn.Linear(3 * channels, channels)
        self.output = nn.Linear(channels, 3)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        rows = np.array(sampled_rows)  # descending, and `interp` needs them ascending
        weights = [np.interp(-np.arange(grid.rows), -rows, one_hot) for one_hot in np.eye(len(rows))]
        self.register_buffer("interpolation", torch.tensor(np.stack(weights), dtype=torch.float32), persistent=False)

    def forward(self, sampled: Tensor) -> RowEstimates:
        """`sampled` is (N, P, S, C), from the top down."""
        padded = F.pad(sampled, (0, 0, 1, 1))
        hidden = self.hidden(torch.cat([padded[:, :, :-2], sampled, padded[:, :, 2:]], -1)).relu()
        with torch.autocast(sampled.device.type, enabled=False):
            offsets, below_end_logits, below_start_logits = self.output(hidden.float()).unbind(-1)
            return RowEstimates(
                ROW_OFFSET_SCALE * offsets @ self.interpolation,
                (below_start_logits + BELOW_LOGIT_BIAS).sigmoid().mean(-1, keepdim=True) + START_BIAS,
                below_end_logits.sigmoid().mean(-1, keepdim=True) + END_BIAS,
            )


class Head(nn.Module):
    """Turns a query's feature into a class, a step from its prior, and an offset for each row."""

    def __init__(self, width: int, grid: LaneGrid) -> None:
        super().__init__()
        self.grid = grid
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()) for _ in range(3)
        )
        self.outputs = nn.ModuleList(nn.Linear(width, size) for size in (2, 4, grid.rows))
        for parameter in self.outputs.parameters():
            nn.init.normal_(parameter, std=1e-3)

    def forward(self, x: Tensor, stage: int, priors: Priors, estimates: RowEstimates | None) -> Tensor:
        """(N, P, width) to (N, P, V). Without `estimates`, the offsets are from the new pose's straight line."""
        hidden = [tower(x) for tower in self.towers]
        with torch.autocast(x.device.type, enabled=False):  # bf16 cannot locate a point within a pixel
            logits, deltas, offsets = (output(h.float()) for output, h in zip(self.outputs, hidden, strict=True))
        pose = priors.pose + deltas[..., :3].tanh()
        if estimates is None:
            return torch.cat([logits, pose, deltas[..., 3:], compute_straight_line(pose, self.grid) + offsets], -1)

        if stage == 0:
            xs = compute_straight_line(pose, self.grid)
        else:  # the curve no longer depends on the pose, so that an end can move without moving it
            xs = priors.xs
            pose = torch.cat([estimates.start_y + deltas[..., :1], pose[..., 1:]], -1)
        length = estimates.end_y + deltas[..., 3:] - pose[..., :1].clamp(min=0)
        return torch.cat([logits, pose, length, xs + STAGE_OFFSET_SCALES[stage] * offsets + estimates.offsets], -1)
