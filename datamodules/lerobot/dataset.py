"""ACT's samples: the observation at one frame, and the actions that followed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rehearse.datamodules.lerobot.features import ACTION, ENVIRONMENT, STATE
from rehearse.datamodules.lerobot.recordings import Episode


class Batch(NamedTuple):
    """Samples in the robot's own units. B is the batch size, T the chunk size, and A the action's size.

    Attributes:
        state: (B, S), or None if the policy has no such input.
        environment: (B, E), likewise.
        images: A (B, H, W, 3) uint8 tensor for each camera.
        actions: (B, T, A). Past the episode's end the last action repeats.
        is_pad: (B, T), true past the episode's end.
        previous_action: (B, A), or the first action at an episode's start.
        episode: (B,) episode indices.
        frame: (B,) frame indices within the episodes.
        index: (B,) sample indices within the dataset.
    """

    state: Tensor | None
    environment: Tensor | None
    images: list[Tensor]
    actions: Tensor
    is_pad: Tensor
    previous_action: Tensor
    episode: Tensor
    frame: Tensor
    index: Tensor  # type: ignore[assignment]


class ActionChunkDataset:
    """One sample for every `stride`-th usable frame of `episodes`, or at most `max_count` evenly spread samples.

    Attributes:
        arrays: The (rows, size) values of each vector feature, with all the episodes concatenated.
        rows: Each sample's row in `arrays`.
        stop_rows: For each episode, the row at which chunks start to be padded.
        is_resident: See `DeviceFrameCache`.
    """

    def __init__(
        self, episodes: Sequence[Episode], chunk_size: int, stride: int = 1, max_count: int | None = None
    ) -> None:
        self.episodes = episodes
        self.chunk_size = chunk_size
        self.episode_indices = np.array([episode.index for episode in episodes])
        self.start_rows = np.cumsum([0, *map(len, episodes)])[:-1]
        self.stop_rows = self.start_rows + [episode.active_frames.stop for episode in episodes]
        self.arrays = {
            name: torch.from_numpy(np.concatenate([episode.arrays[name] for episode in episodes]))
            for name in episodes[0].arrays
        }
        rows = np.concatenate(
            [start + e.get_sample_frames() for start, e in zip(self.start_rows, episodes, strict=True)]
        )
        if max_count is not None:
            stride = max(1, math.ceil(len(rows) / max_count))
        self.rows = rows[::stride]
        self.is_resident: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        return self.batch([index])

    def get_episode_positions(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the position in `episodes` of each row's episode."""
        return np.searchsorted(self.start_rows, rows, side="right") - 1

    def batch(self, indices: Sequence[int]) -> Batch:
        sample_indices = np.asarray(indices)
        rows = self.rows[sample_indices]
        positions = self.get_episode_positions(rows)
        start_rows = self.start_rows[positions]
        stop_rows = self.stop_rows[positions, None]
        frames = rows - start_rows
        chunk_rows = rows[:, None] + np.arange(self.chunk_size)
        actions = self.arrays[ACTION]
        is_on_device = self.is_resident is not None and bool(self.is_resident.numpy()[sample_indices].all())
        return Batch(
            state=self.arrays[STATE][rows] if STATE in self.arrays else None,
            environment=self.arrays[ENVIRONMENT][rows] if ENVIRONMENT in self.arrays else None,
            images=[] if is_on_device else self._read_images(positions.tolist(), frames.tolist()),
            actions=actions[torch.from_numpy(np.minimum(chunk_rows, stop_rows - 1))],
            is_pad=torch.from_numpy(chunk_rows >= stop_rows),
            previous_action=actions[np.maximum(rows - 1, start_rows)],
            episode=torch.from_numpy(self.episode_indices[positions]),
            frame=torch.from_numpy(frames),
            index=torch.from_numpy(sample_indices),
        )

    def _read_images(self, positions: list[int], frames: list[int]) -> list[Tensor]:
        images = [torch.empty(len(frames), *reader.shape, dtype=torch.uint8) for reader in self.episodes[0].cameras]
        for camera_index, camera_images in enumerate(images):
            for position, frame, out in zip(positions, frames, camera_images.numpy(), strict=True):
                self.episodes[position].cameras[camera_index].read(frame, out)
        return images
