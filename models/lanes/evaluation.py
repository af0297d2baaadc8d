"""One pass over the validation or test videos: scores, the router's split, and a few images."""

from pathlib import Path
from typing import Any

import numpy as np

from rehearse.core.distributed import all_gather_objects
from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.datasets import FrameBatch
from rehearse.datamodules.lanes.layouts import DatasetLayout
from rehearse.datamodules.lanes.transforms import read_input
from rehearse.models.lanes.masks import ScoringProtocol
from rehearse.models.lanes.metrics import PROTOCOLS, LaneMetrics, compute_metrics
from rehearse.models.lanes.prediction_writers import write_for_benchmark
from rehearse.models.lanes.streaming import StreamingPredictor
from rehearse.models.lanes.visualization import draw_overlay

IMAGE_COUNT = 8
IMAGE_WIDTH = 640
HISTOGRAM_BIN_COUNT = 20


class Evaluation:
    """Accumulates metrics over this rank's `frames` frames. If `directory` is given, predictions are written there."""

    def __init__(
        self,
        predictor: StreamingPredictor,
        datasets: list[DatasetLayout],
        protocol: ScoringProtocol | None,
        frames: int,
        directory: Path | None,
    ) -> None:
        self.predictor = predictor
        self.datasets = datasets
        self.directory = directory
        self.metrics = [LaneMetrics(protocol or dataset.protocol) for dataset in datasets]
        self.names = [f"{index + 1}-{d.name}" if len(datasets) > 1 else d.name for index, d in enumerate(datasets)]
        self.frame_count = 0
        self.image_interval = max(1, frames // IMAGE_COUNT)
        grid = predictor.network.grid
        self.overlay_grid = grid._replace(height=IMAGE_WIDTH * grid.height // grid.width, width=IMAGE_WIDTH)
        self.images: list[RGBImage] = []
        self.difficulties = np.zeros(HISTOGRAM_BIN_COUNT, np.int64)  # a histogram over all queries

    def add(self, batch: FrameBatch) -> None:
        for frame, detections in self.predictor(batch):
            dataset = self.datasets[frame.dataset]
            size = (frame.transform.width, frame.transform.height)
            canvas = dataset.get_canvas_size(*size)
            scale = np.subtract(canvas, 1) / np.subtract(size, 1)
            labels = frame.labels._replace(lanes=[lane * scale for lane in frame.labels.lanes])
            predicted = [lane * scale for lane in detections.lanes]
            self.metrics[frame.dataset].add(predicted, labels, canvas, frame.is_first, not dataset.has_single_images)
            self.difficulties += np.histogram(detections.all_difficulties, HISTOGRAM_BIN_COUNT, (0, 1))[0]
            if self.directory:
                write_for_benchmark(self.directory / self.names[frame.dataset], dataset, frame, detections.lanes)
            if self.frame_count % self.image_interval == self.image_interval // 2 and len(self.images) < IMAGE_COUNT:
                image, transform = read_input(dataset.get_image_path(frame.name), dataset.crop, self.overlay_grid)
                lanes = [transform.to_input(lane) for lane in detections.lanes]
                ground_truth = [transform.to_input(lane) for lane in frame.labels.lanes]
                self.images.append(draw_overlay(image, lanes, detections.difficulties, ground_truth))
            self.frame_count += 1

    def finish(self) -> dict[str, float]:
        """Return the metrics of all ranks' videos, averaged over the datasets."""
        self.difficulties = np.sum(all_gather_objects(self.difficulties), 0)
        self.by_dataset: dict[str, dict[str, Any]] = {}
        values_by_metric: dict[str, list[float]] = {}
        for name, metrics in zip(self.names, self.metrics, strict=True):
            videos = [video for rank_videos in all_gather_objects(metrics.videos) for video in rank_videos]
            if not videos:  # --trainer.limit_val_batches stopped before this dataset
                continue
            metric_values = compute_metrics(videos, metrics.protocol)
            frames = int(sum(video["frames"] for video in videos))
            self.by_dataset[name] = {"protocol": PROTOCOLS[metrics.protocol], "frames": frames} | metric_values
            for key, value in metric_values.items():
                values_by_metric.setdefault(key, []).append(value)
        temporal_share = float(self.difficulties[HISTOGRAM_BIN_COUNT // 2 :].sum() / self.difficulties.sum())
        return {key: sum(values) / len(values) for key, values in values_by_metric.items()} | {
            "temporal_share": temporal_share
        }
