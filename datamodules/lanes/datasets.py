"""Samples: clips of consecutive frames to train on, and whole videos, frame by frame, to score."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.augmentation import Augmentation
from rehearse.datamodules.lanes.encoding import LaneGrid, downsample_lane, encode_lanes
from rehearse.datamodules.lanes.labels import Labels
from rehearse.datamodules.lanes.layouts import Video
from rehearse.datamodules.lanes.transforms import CropResize, read_input


class Clip(NamedTuple):
    """In a batch, each has a first axis of clips.

    Attributes:
        images: (T, H, W, 3) bytes.
        is_first: (T,) whether a frame opens a video, so that nothing before it may be remembered.
        targets: (T, slots, 6 + rows).
        dropped: How many lanes had no slot.
    """

    images: Tensor
    is_first: Tensor
    targets: Tensor
    dropped: Tensor


class FrameInfo:
    """The metadata of a frame that is evaluated or annotated. Lightning leaves this class on the host."""

    def __init__(
        self,
        name: str,
        transform: CropResize,
        is_first: bool,
        dataset: int = 0,
        labels: Labels | None = None,
        source: Any = None,
    ) -> None:
        self.name = name
        self.transform = transform
        self.is_first = is_first
        self.dataset = dataset
        self.source = source
        self.labels = labels or Labels([])


class FrameBatch(NamedTuple):
    """Frames in the order of their videos, with their (N, H, W, 3) bytes."""

    images: Tensor
    frames: list[FrameInfo]


def stack_images(images: Sequence[RGBImage]) -> Tensor:
    return torch.from_numpy(np.stack(images))


class ClipDataset:
    """One clip from each `spacing` frames of a video, at a random offset.

    Videos shorter than a clip, and stills, are concatenated, so that no work is spent on padding. Frames are indexed
    across all videos: first those of the long videos, then the concatenated ones.
    """

    def __init__(self, videos: list[Video], grid: LaneGrid, length: int, spacing: int, augment: bool) -> None:
        self.grid = grid
        self.length = length
        self.augment = augment
        long_videos = [video for video in videos if len(video.frames) >= length]
        short_videos = [video for video in videos if len(video.frames) < length]
        order = np.random.default_rng(0).permutation(len(short_videos))  # adjacent stills look alike
        self.videos = long_videos + [short_videos[index] for index in order]
        self.start_offsets = np.array([0, *accumulate(len(video.frames) for video in self.videos)])
        self.concatenated_frames = range(self.start_offsets[len(long_videos)], self.start_offsets[-1])

        self.start_ranges: list[range] = []  # for each sample, the frames at which its clip may begin
        for offset, video in zip(self.start_offsets, long_videos, strict=False):
            starts = range(offset, offset + len(video.frames) - length + 1)
            self.start_ranges += [starts[first : first + spacing] for first in range(0, len(starts), spacing)]
        self.start_ranges += [range(start, start + 1) for start in self.concatenated_frames[::length]]

    def __len__(self) -> int:
        return len(self.start_ranges)

    def __getitem__(self, index: int) -> Clip:
        rng = np.random.default_rng(np.random.randint(2**32))
        starts = self.start_ranges[index]
        frame_indices = rng.integers(starts.start, starts.stop) + np.arange(self.length)
        pool = self.concatenated_frames
        if frame_indices[-1] >= pool.stop:
            frame_indices = pool.start + (frame_indices - pool.start) % len(pool)
        augmentation = Augmentation(self.grid.height, self.grid.width, rng) if self.augment else None
        direction = -1 if augmentation and augmentation.reversed else 1
        frame_indices = frame_indices[::direction]
        video_indices = self.start_offsets.searchsorted(frame_indices, "right") - 1

        frames = [
            self._load_frame(self.videos[video_index], frame_index - self.start_offsets[video_index], augmentation)
            for frame_index, video_index in zip(frame_indices, video_indices, strict=True)
        ]
        images, targets, dropped_counts = zip(*frames, strict=True)
        is_first = np.r_[True, (np.diff(video_indices) != 0) | (np.diff(frame_indices) != direction)]
        return Clip(
            stack_images(images),
            torch.from_numpy(is_first),
            torch.from_numpy(np.stack(targets)),
            torch.tensor(sum(dropped_counts)),
        )

    def _load_frame(
        self, video: Video, index: int, augmentation: Augmentation | None
    ) -> tuple[RGBImage, NDArray[np.float32], int]:
        """Return the image, its target and the number of lanes that had no slot."""
        dataset = video.dataset
        image, transform = read_input(dataset.get_image_path(video.frames[index]), dataset.crop, self.grid)
        lanes = dataset.read_labels(video.frames[index]).lanes
        if dataset.has_dense_points:
            lanes = [downsample_lane(lane) for lane in lanes]
        lanes = [transform.to_input(lane) for lane in lanes]
        if augmentation:
            image = augmentation.apply_to_image(image)
            lanes = [augmentation.apply_to_lane(lane, transform.width) for lane in lanes]
        return image, *encode_lanes(lanes, self.grid)


class VideoFrameDataset:
    """Every frame once, in order. `videos` pairs each video with its dataset's index in the list of datasets."""

    def __init__(self, videos: list[tuple[int, Video]], grid: LaneGrid) -> None:
        self.videos = videos
        self.grid = grid
        self.start_offsets = np.array([0, *accumulate(len(video.frames) for _, video in videos)])
        self.shard_boundaries = self.start_offsets
        self.shard_unit = "video"  # a process takes whole videos

    def __len__(self) -> int:
        return int(self.start_offsets[-1])

    def __getitem__(self, index: int) -> tuple[RGBImage, FrameInfo]:
        video_index = int(self.start_offsets.searchsorted(index, "right")) - 1
        dataset_index, (dataset, names) = self.videos[video_index]
        index = int(index - self.start_offsets[video_index])
        image, transform = read_input(dataset.get_image_path(names[index]), dataset.crop, self.grid)
        return image, FrameInfo(names[index], transform, index == 0, dataset_index, dataset.read_labels(names[index]))

    def batch(self, indices: list[int]) -> FrameBatch:
        images, frames = zip(*map(self.__getitem__, indices), strict=True)
        return FrameBatch(stack_images(images), list(frames))
