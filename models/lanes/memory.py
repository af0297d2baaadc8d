"""What PHNet keeps of earlier frames. Shapes: N frames, P priors, G lane slots, M memory slots, V a lane vector."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rehearse.datamodules.lanes.encoding import GEOMETRY, LOGITS, XS, LaneGrid
from rehearse.models.lanes.geometry import get_visible_rows

DISTANCE_PENALTY = 20  # logits for each image width between a query's lane and a remembered one
OWN_LOGIT_SCALE = 4
EMBEDDING_SCALE = 2
MASKED_LOGIT = -1e4


class Memory(NamedTuple):
    """One stage's queue, oldest first. A frame takes G + 1 slots: its lanes' tokens, and the mean of all others."""

    tokens: Tensor  # (N, M, token width)
    valid: Tensor  # (N, M)

    @classmethod
    def from_frame(cls, tokens: Tensor, queries: Tensor, valid: Tensor) -> Memory:
        """From a frame's (N, P, token width) tokens, keep the `valid` ones of the (N, G) `queries`."""
        tokens = tokens.detach()
        lanes = tokens.gather(1, queries[..., None].expand(-1, -1, tokens.shape[2])) * valid[..., None]
        background = (tokens.sum(1) - lanes.sum(1)) / (tokens.shape[1] - valid.sum(1, keepdim=True))
        return cls(torch.cat([lanes, background[:, None]], 1), torch.cat([valid, torch.ones_like(valid[:, :1])], 1))

    def append(self, frame: Memory) -> Memory:
        """Add a frame and drop the oldest."""
        slot_count = frame.valid.shape[1]
        return Memory(*(torch.cat(pair, 1)[:, slot_count:] for pair in zip(self, frame, strict=True)))

    def gather_previous_frames(self, is_first: Tensor, frame_count: int) -> Memory:
        """Turn each frame's own slots into those of the `frame_count` frames before it in the same video."""
        # Frames are numbered across the batch, and each clip's first frame starts a video.
        video_indices = is_first.flatten().cumsum(0)
        frame_indices = torch.arange(len(video_indices), device=is_first.device)
        sources = frame_indices[:, None] + torch.arange(-frame_count, 0, device=is_first.device)
        is_same_video = (sources >= 0) & (video_indices[sources.clamp(min=0)] == video_indices[:, None])
        sources = sources.clamp(min=0)
        return Memory(self.tokens[sources].flatten(1, 2), (self.valid[sources] & is_same_video[..., None]).flatten(1))


class LaneEmbedding(nn.Module):
    """Tells a token where its lane is. A feature alone says only how far the lane is from its prior."""

    def __init__(self, width: int, samples: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(XS.start + samples, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, lanes: Tensor, sampled_rows: Tensor) -> Tensor:
        """(N, P, V) to (N, P, width)."""
        xs = lanes[..., XS][..., sampled_rows]
        standardized = [lanes[..., LOGITS].softmax(-1), 4 * lanes[..., GEOMETRY] - 2, (2 * xs - 1).clamp(-3, 3)]
        embedding: Tensor = self.layers(torch.cat(standardized, -1))
        return EMBEDDING_SCALE * embedding


class LanePointer(nn.Module):
    """Blends each query's lane with remembered lanes by attention, so that a hidden lane can be copied exactly."""

    def __init__(self, width: int, grid: LaneGrid) -> None:
        super().__init__()
        self.grid = grid
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.output = nn.Linear(width, 1)

    def forward(self, features: Tensor, lanes: Tensor, memory: Memory, remembered_lanes: Tensor) -> Tensor:
        """Replace the geometry of (N, P, V) `lanes`. `remembered_lanes` is (N, M, V)."""
        with torch.no_grad():
            rows = get_visible_rows(remembered_lanes, self.grid)[:, None]
            differences = lanes[:, :, None, XS] - remembered_lanes[:, None, :, XS]
            distances = (differences.abs() * rows).sum(-1) / rows.sum(-1).clamp(min=1)
        slots = torch.arange(memory.valid.shape[1], device=lanes.device)
        is_background = slots % (self.grid.max_lanes + 1) == self.grid.max_lanes
        is_lane = (memory.valid & ~is_background)[:, None] & rows.any(-1)

        similarities = (self.query(features) @ self.key(memory.tokens).mT).float() * features.shape[-1] ** -0.5
        logits = torch.where(is_lane, similarities - DISTANCE_PENALTY * distances, MASKED_LOGIT)
        weights = torch.cat([OWN_LOGIT_SCALE * self.output(features).float(), logits], -1).softmax(-1)
        with torch.autocast(lanes.device.type, enabled=False):  # bf16 cannot locate a point within a pixel
            blended = weights[..., :1] * lanes + weights[..., 1:] @ remembered_lanes
        return torch.cat([lanes[..., LOGITS], blended[..., LOGITS.stop :]], -1)
