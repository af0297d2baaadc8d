"""The benchmarks' scores, by their official definitions. docs/lanes.md states them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from rehearse.datamodules.lanes.labels import Labels, Lane
from rehearse.models.lanes.masks import Mask, ScoringProtocol, compute_iou_matrix, rasterize_lanes

type VideoCounts = dict[str, float]  # sums over one video's frames

THRESHOLDS = {"50": 0.5, "80": 0.8}
LINK_THRESHOLD = 0.5
PROTOCOLS = {"C": "C (CULane's tool)", "R": "R (RVLD's scorer)"}


class _MatchedFrame(NamedTuple):
    labels: list[Mask]
    ious: NDArray[np.float64]  # of each label with its prediction, or 0
    predictions: int


class LaneMetrics:
    """Accumulates counts over a dataset's videos, whose frames must come in order.

    Args:
        protocol: Decides F1 and mIoU. Flickering and missing are always by protocol R, which defines them.
    """

    def __init__(self, protocol: ScoringProtocol) -> None:
        self.protocol = protocol
        self.videos: list[VideoCounts] = []
        self.previous: _MatchedFrame | None = None

    def add(
        self, predicted: list[Lane], labels: Labels, canvas: tuple[int, int], is_first: bool, is_video: bool = True
    ) -> None:
        """Score a frame, with lanes in the canvas's pixels."""
        if is_first:
            self.videos.append(defaultdict(float))
            self.previous = None
        counts = self.videos[-1]
        frame = _match_frame(predicted, labels.lanes, canvas, self.protocol)
        counts["frames"] += 1
        counts["labels"] += len(frame.labels)
        counts["predictions"] += frame.predictions
        counts["iou"] += frame.ious.sum()
        counts["frame_iou"] += frame.ious.sum() / frame.predictions if frame.predictions else not frame.labels
        for name, threshold in THRESHOLDS.items():
            counts[f"true_{name}"] += (frame.ious > threshold).sum()
        if len(labels.occluded) == len(frame.labels) and any(labels.occluded):
            counts["occluded"] += sum(labels.occluded)
            counts["occluded_detected"] += (frame.ious[list(labels.occluded)] > THRESHOLDS["50"]).sum()
        if labels.rows:
            ground_truth = interpolate_at_rows(labels.lanes, labels.rows)
            for xs, lane in zip(ground_truth, labels.lanes, strict=True):
                xs[~np.isin(labels.rows, lane[:, 1])] = -2  # a gap in a label stays a gap
            accuracy, false_positive_rate, false_negative_rate = compute_tusimple_metrics(
                interpolate_at_rows(predicted, labels.rows), ground_truth, labels.rows
            )
            counts.update(
                accuracy=accuracy, false_positive_rate=false_positive_rate, false_negative_rate=false_negative_rate
            )
        if is_video:
            self._update_temporal_counts(
                frame if self.protocol == "R" else _match_frame(predicted, labels.lanes, canvas, "R"), counts
            )

    def _update_temporal_counts(self, frame: _MatchedFrame, counts: VideoCounts) -> None:
        if self.previous:
            previous_indices, current_indices, ious = _match_masks(self.previous.labels, frame.labels)
            linked_ious = np.stack([self.previous.ious[previous_indices], frame.ious[current_indices]])[
                :, ious > LINK_THRESHOLD
            ]
            counts["links"] += linked_ious.shape[1]
            for name, threshold in THRESHOLDS.items():
                detected = (linked_ious > threshold).sum(0)
                counts[f"flickering_{name}"] += (detected == 1).sum()
                counts[f"missing_{name}"] += (detected == 0).sum()
        self.previous = frame


def compute_metrics(videos: list[VideoCounts], protocol: ScoringProtocol) -> dict[str, float]:
    """A score that the data cannot give, such as flickering in stills, is left out."""

    def sum_counts(name: str) -> float:
        return float(sum(video.get(name, 0) for video in videos))

    lanes = sum_counts("labels") + sum_counts("predictions")
    predictions = sum_counts("predictions")
    scores = {f"f1_{name}": 2 * sum_counts(f"true_{name}") / max(1, lanes) for name in THRESHOLDS}
    mean_video_iou = sum(video["frame_iou"] / video["frames"] for video in videos) / len(videos)
    scores["miou"] = float(mean_video_iou) if protocol == "C" else sum_counts("iou") / max(1, predictions)
    scores["precision_50"] = sum_counts("true_50") / max(1, predictions)
    scores["recall_50"] = sum_counts("true_50") / max(1, sum_counts("labels"))
    if links := sum_counts("links"):
        for kind in ("flickering", "missing"):
            scores |= {
                f"{kind}_rate": sum_counts(f"{kind}_50") / links,
                f"{kind}_rate_80": sum_counts(f"{kind}_80") / links,
            }
    if sum_counts("occluded"):
        scores["hidden_recall_50"] = sum_counts("occluded_detected") / sum_counts("occluded")
    if "accuracy" in videos[0]:
        scores |= {
            name: sum_counts(name) / len(videos) for name in ("accuracy", "false_positive_rate", "false_negative_rate")
        }
    return scores


def interpolate_at_rows(lanes: list[Lane], rows: tuple[float, ...]) -> NDArray[np.float64]:
    """TuSimple's form of lanes: x at each of the rows, and -2 where a lane is absent."""
    ordered = (lane[lane[:, 1].argsort()] for lane in lanes)
    xs = [np.interp(rows, lane[:, 1], lane[:, 0], left=-2, right=-2) for lane in ordered]
    return np.reshape(xs, (len(lanes), len(rows))).round(2)


def compute_tusimple_metrics(
    predicted: NDArray[np.float64], labels: NDArray[np.float64], rows: tuple[float, ...]
) -> tuple[float, float, float]:
    """One image's accuracy, false-positive rate and false-negative rate."""
    if len(predicted) > len(labels) + 2:
        return 0, 0, 1
    slopes = [np.polyfit(np.array(rows)[xs >= 0], xs[xs >= 0], 1)[0] if (xs >= 0).sum() > 1 else 0 for xs in labels]
    tolerances = 20 / np.cos(np.arctan(slopes))
    errors = np.abs(np.where(labels < 0, -100, labels)[:, None] - np.where(predicted < 0, -100, predicted))
    best_accuracies = (errors < tolerances[:, None, None]).mean(2).max(1, initial=0)
    matched = int((best_accuracies >= 0.85).sum())
    has_extra_lane = len(labels) > 4
    lane_count = min(4, max(1, len(labels)))
    return (
        (best_accuracies.sum() - (best_accuracies.min() if has_extra_lane else 0)) / lane_count,
        (len(predicted) - matched) / len(predicted) if len(predicted) else 0,
        max(0, len(labels) - matched - has_extra_lane) / lane_count,
    )


def _match_frame(
    predicted: list[Lane], labels: list[Lane], canvas: tuple[int, int], protocol: ScoringProtocol
) -> _MatchedFrame:
    ground_truth = rasterize_lanes(labels, canvas, protocol)
    predicted_masks = rasterize_lanes(predicted, canvas, protocol)
    ious = np.zeros(len(ground_truth))
    indices, _, matched = _match_masks(ground_truth, predicted_masks)
    ious[indices] = matched
    return _MatchedFrame(ground_truth, ious, len(predicted_masks))


def _match_masks(
    first: list[Mask], second: list[Mask]
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]:
    """The one-to-one pairs of the greatest total IoU."""
    ious = compute_iou_matrix(first, second)
    rows, columns = linear_sum_assignment(ious, maximize=True)
    return rows, columns, ious[rows, columns]
