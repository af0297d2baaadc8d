"""Running the network over videos, frame after frame."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rehearse.datamodules.lanes.datasets import FrameBatch, FrameInfo
from rehearse.datamodules.lanes.labels import Lane
from rehearse.errors import UserError
from rehearse.models.lanes.geometry import decode_points, get_lane_probability
from rehearse.models.lanes.network import Detections, PHNetNetwork

MIN_POINT_COUNT = 3


class LaneDetections(NamedTuple):
    """A frame's lanes in the source's pixels, by descending score. Difficulty is the router's, from 0 to 1."""

    lanes: list[Lane]
    scores: list[float]
    difficulties: list[float]
    all_difficulties: NDArray[np.float32]


class StreamingPredictor:
    """Carries the memory from batch to batch, and clears it where a video starts."""

    def __init__(self, network: PHNetNetwork, threshold: float) -> None:
        self.network = network
        self.threshold = threshold
        self.memory = network.make_empty_memory(1)

    def __call__(self, batch: FrameBatch) -> Iterator[tuple[FrameInfo, LaneDetections]]:
        feature_maps = self.network.encoder(batch.images)
        results = []
        for index, frame in enumerate(batch.frames):
            memory = self.network.make_empty_memory(1) if frame.is_first else self.memory
            detections, self.memory = self.network.detect(
                [x[index, None] for x in feature_maps], memory, self.threshold
            )
            results.append(detections)
        host_detections = Detections(*(torch.cat(parts).cpu() for parts in zip(*results, strict=True)))
        if not host_detections.difficulty.isfinite().all():
            raise UserError("The network's output is not finite. Use an earlier checkpoint.")
        for frame, vectors, is_kept, difficulty, queries in zip(batch.frames, *host_detections, strict=True):
            points = decode_points(vectors, self.network.grid)
            slots = [slot for slot, lane in enumerate(points) if is_kept[slot] and len(lane) >= MIN_POINT_COUNT]
            lanes = [frame.transform.to_source(points[slot]).round(2) for slot in slots]  # as they are written
            scores = get_lane_probability(vectors[slots]).tolist()
            difficulties = difficulty[queries[slots]].tolist()
            yield frame, LaneDetections(lanes, scores, difficulties, difficulty.numpy())
