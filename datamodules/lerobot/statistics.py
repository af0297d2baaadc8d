"""Means and standard deviations, measured on the training episodes alone."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rehearse.core.console import print_warning
from rehearse.core.formatting import format_truncated_list
from rehearse.core.images import IMAGENET_MEAN, IMAGENET_STD
from rehearse.datamodules.lerobot.dataset import ActionChunkDataset
from rehearse.datamodules.lerobot.features import ACTION, STATE

type MeanStd = dict[str, Tensor]  # with the keys "mean" and "std", as LeRobot stores them

# LeRobot would divide the slightest later movement of a motionless joint by 1e-8.
MIN_STD = 1e-4
FALLBACK_STD = 1e-2
MEASURED_IMAGE_COUNT = 100


def compute_vector_statistics(dataset: ActionChunkDataset, feature: str, names: list[str]) -> MeanStd:
    values = dataset.arrays[feature].numpy()[dataset.rows]
    return _floor_std(values.mean(0, dtype=np.float64), values.std(0, dtype=np.float64), feature, names)


def compute_relative_action_statistics(dataset: ActionChunkDataset, is_relative: Tensor, names: list[str]) -> MeanStd:
    """Measure action[t + k] - state[t] over every unpadded chunk position k, for the joints in `is_relative`."""
    actions = dataset.arrays[ACTION].numpy().astype(np.float64)
    anchors = dataset.arrays[STATE].numpy()[dataset.rows, : len(is_relative)] * is_relative.numpy()
    stop_rows = dataset.stop_rows[dataset.get_episode_positions(dataset.rows)]
    count = 0
    total = np.zeros(len(is_relative))
    total_of_squares = np.zeros(len(is_relative))
    for offset in range(dataset.chunk_size):
        is_valid = dataset.rows + offset < stop_rows
        targets = actions[dataset.rows[is_valid] + offset] - anchors[is_valid]
        count += len(targets)
        total += targets.sum(0)
        total_of_squares += np.square(targets).sum(0)
    mean = total / count
    return _floor_std(mean, np.sqrt(np.maximum(total_of_squares / count - mean**2, 0)), ACTION, names)


def get_imagenet_statistics() -> MeanStd:
    """Return what the pretrained backbone expects, shaped (3, 1, 1), for pixels from 0 to 1."""
    return {"mean": torch.tensor(IMAGENET_MEAN).view(3, 1, 1), "std": torch.tensor(IMAGENET_STD).view(3, 1, 1)}


def compute_image_statistics(dataset: ActionChunkDataset, camera_index: int) -> MeanStd:
    means = []
    mean_squares = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, MEASURED_IMAGE_COUNT, dtype=int)):
        pixels = dataset[index].images[camera_index].view(-1, 3).double() / 255
        means.append(pixels.mean(0))
        mean_squares.append(pixels.square().mean(0))
    mean = torch.stack(means).mean(0)
    std = (torch.stack(mean_squares).mean(0) - mean.square()).clamp(min=FALLBACK_STD**2).sqrt()
    return {"mean": mean.float().view(3, 1, 1), "std": std.float().view(3, 1, 1)}


def _floor_std(mean: NDArray[np.float64], std: NDArray[np.float64], feature: str, names: list[str]) -> MeanStd:
    is_constant = std < MIN_STD
    if is_constant.any():
        joints = format_truncated_list([names[index] for index in np.flatnonzero(is_constant)], 32)
        print_warning(
            f"In {feature}, these never move in training, so their standard deviation is {FALLBACK_STD}: {joints}"
        )
    std = np.where(is_constant, FALLBACK_STD, std)
    return {"mean": torch.from_numpy(mean).float(), "std": torch.from_numpy(std).float()}
