"""Conversion between the robot's units and the network's, as LeRobot's processors do it, but on the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rehearse.datamodules.lerobot.dataset import Batch
from rehearse.datamodules.lerobot.features import ACTION, ENVIRONMENT, STATE, VECTOR_FEATURES, PolicyFeatures
from rehearse.datamodules.lerobot.statistics import MeanStd
from rehearse.errors import UserError
from rehearse.models.act.network import NormalizedObservation
from rehearse.models.kernels.dispatch import get_compute_dtype

EPSILON = 1e-8  # LeRobot's


class RawObservation(NamedTuple):
    """A batch of inputs in the robot's units: (B, size) vectors, and (B, H, W, 3) images from 0 to 255."""

    state: Tensor | None
    environment: Tensor | None
    images: list[Tensor]


type ObservationLike = Batch | RawObservation


class MeanStdNormalizer(nn.Module):
    """The statistics stay out of the state dict, whose keys are those of LeRobot's policy."""

    mean: Tensor
    std: Tensor

    def __init__(self, statistics: MeanStd) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, statistics[name].flatten().clone(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / (self.std + EPSILON)

    def unnormalize(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean

    def normalize_image(self, pixels: Tensor) -> Tensor:
        """Map (B, H, W, 3) values from 0 to 255 to (B, 3, H, W), still channels-last in memory."""
        # Whole rows at a time, since broadcasting over three channels would not be vectorized.
        width = pixels.shape[2]
        gain = (1 / (255 * (self.std + EPSILON))).repeat(width)
        offset = (-self.mean / (self.std + EPSILON)).repeat(width)
        rows = pixels.flatten(2).to(gain.dtype, copy=True).mul_(gain).add_(offset)
        return rows.to(get_compute_dtype(rows)).reshape(pixels.shape).permute(0, 3, 1, 2)


class FeatureNormalizer(nn.Module):
    """Normalizes observations, and converts actions to and from the network's targets.

    Args:
        statistics: For each of the policy's features, cameras in their order.
        is_relative: For each action joint, whether its target is relative to the same joint of the state.
    """

    relative_mask: Tensor | None

    def __init__(self, statistics: dict[str, MeanStd], is_relative: Tensor | None = None) -> None:
        super().__init__()
        self.statistics = statistics
        self.action = MeanStdNormalizer(statistics[ACTION])
        self.state = MeanStdNormalizer(statistics[STATE]) if STATE in statistics else None
        self.environment = MeanStdNormalizer(statistics[ENVIRONMENT]) if ENVIRONMENT in statistics else None
        cameras = [MeanStdNormalizer(value) for name, value in statistics.items() if name not in VECTOR_FEATURES]
        self.cameras: Any = nn.ModuleList(cameras)
        self.register_buffer("relative_mask", None if is_relative is None else is_relative.float(), persistent=False)

    def forward(self, observation: ObservationLike) -> NormalizedObservation:
        return NormalizedObservation(
            self.state(observation.state) if self.state else None,
            self.environment(observation.environment) if self.environment else None,
            [camera.normalize_image(pixels) for camera, pixels in zip(self.cameras, observation.images, strict=True)],
        )

    def encode_actions(self, actions: Tensor, state: Tensor | None) -> Tensor:
        """Map (B, T, A) actions in the robot's units to the network's targets."""
        if self.relative_mask is not None:
            actions = actions - self._get_anchor(state)
        return self.action(actions)

    def decode_actions(self, outputs: Tensor, state: Tensor | None) -> Tensor:
        actions = self.action.unnormalize(outputs)
        return actions if self.relative_mask is None else actions + self._get_anchor(state)

    def _get_anchor(self, state: Tensor | None) -> Tensor:
        assert state is not None
        assert self.relative_mask is not None
        return state[:, None, : self.relative_mask.shape[0]] * self.relative_mask


def find_relative_joints(features: PolicyFeatures, absolute_joints: list[str]) -> Tensor:
    """Return which action joints are relative: all but those whose name contains one of `absolute_joints`."""
    action_names = features[ACTION]["names"]
    state_names = features[STATE]["names"] if STATE in features else []
    if len(state_names) < len(action_names):
        raise UserError(
            f"--model.relative_actions needs a state that starts with the action's {len(action_names)} joints, but the "
            f"state has {len(state_names)} values. Set --model.relative_actions false."
        )
    patterns = [pattern.lower() for pattern in absolute_joints if pattern]
    is_relative = [not any(pattern in name.lower() for pattern in patterns) for name in action_names]
    for index, name in enumerate(action_names):
        if is_relative[index] and name in state_names and state_names[index] != name:
            raise UserError(
                f"--model.relative_actions pairs joints by position, as LeRobot does, but {name} is value {index} of "
                f"the action and value {state_names.index(name)} of the state. Set --model.relative_actions false."
            )
    return torch.tensor(is_relative)
