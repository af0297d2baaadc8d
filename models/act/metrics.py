"""The error of predicted actions against recorded ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from rehearse.datamodules.lerobot.dataset import Batch


class ActionErrors(NamedTuple):
    """Each joint's mean absolute error in the robot's units, of the policy and of a robot that holds still.

    Attributes:
        holds_state: Whether holding still commands the measured state. Otherwise it repeats the previous action.
    """

    policy: Tensor
    baseline: Tensor
    holds_state: bool

    def to_metrics(self, action_std: Tensor) -> dict[str, Tensor]:
        metrics = {
            "loss": (self.policy / action_std).mean(),
            "mae": self.policy.mean(),
            "hold_still_mae": self.baseline.mean(),
        }
        if self.baseline.mean() > 0:
            metrics["relative_mae"] = self.policy.mean() / self.baseline.mean()
        return metrics


class ActionErrorMetric(Metric):
    """Accumulates absolute errors over every unpadded action of every chunk, across ranks."""

    full_state_update = False
    error_sums: Tensor  # (3, A): of the policy, of holding the previous action, and of holding the state
    action_count: Tensor

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.add_state("error_sums", torch.zeros(3, action_size), dist_reduce_fx="sum")
        self.add_state("action_count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, batch: Batch) -> None:
        state = batch.state
        if state is None or state.shape != batch.previous_action.shape:
            state = torch.full_like(batch.previous_action, torch.nan)
        is_valid = ~batch.is_pad[..., None]
        predictions = (predicted, batch.previous_action[:, None], state[:, None])
        self.error_sums += torch.stack([((x - batch.actions).abs() * is_valid).sum((0, 1)) for x in predictions])
        self.action_count += is_valid.sum()

    def compute(self) -> Tensor:
        return self.error_sums / self.action_count

    def finish(self) -> ActionErrors:
        """Return the errors, and reset."""
        policy, previous_action, state = self.compute()
        self.reset()
        # Where the state is in the action's space, a robot holds still by commanding it. Elsewhere it is far off.
        holds_state = bool(state.mean() < 2 * previous_action.mean())
        return ActionErrors(policy, state if holds_state else previous_action, holds_state)


class ErrorBreakdownMetric(Metric):
    """Accumulates the mean absolute error by position in the chunk and by episode, across ranks."""

    full_state_update = False
    position_sums: Tensor  # (2, T): errors and counts
    episode_sums: Tensor  # (2, episodes), likewise

    def __init__(self, chunk_size: int, episode_indices: list[int]) -> None:
        super().__init__()
        self.episode_indices = sorted(episode_indices)
        self.add_state("position_sums", torch.zeros(2, chunk_size), dist_reduce_fx="sum")
        self.add_state("episode_sums", torch.zeros(2, len(episode_indices)), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, batch: Batch) -> None:
        is_valid = (~batch.is_pad).float()
        sums = torch.stack([(predicted - batch.actions).abs().mean(2) * is_valid, is_valid])
        self.position_sums += sums.sum(1)
        columns = torch.searchsorted(batch.episode.new_tensor(self.episode_indices), batch.episode)
        self.episode_sums.index_add_(1, columns, sums.sum(2))

    def compute(self) -> dict[str, Any]:
        by_episode = zip(self.episode_indices, self.episode_sums.T.tolist(), strict=True)
        return {
            "mae_by_chunk_position": [error / count for error, count in self.position_sums.T.tolist() if count],
            "mae_by_episode": {str(index): error / count for index, (error, count) in by_episode if count},
        }
