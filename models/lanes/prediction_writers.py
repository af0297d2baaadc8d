"""Predictions on disk: in each benchmark's own format for `test`, and as a video and JSON Lines for `predict`."""

import json
from fractions import Fraction
from pathlib import Path

from rehearse.core.video_writer import VideoWriter
from rehearse.datamodules.lanes.datasets import FrameInfo
from rehearse.datamodules.lanes.labels import Lane
from rehearse.datamodules.lanes.layouts import DatasetLayout, OpenLane, TuSimple
from rehearse.models.lanes.metrics import interpolate_at_rows
from rehearse.models.lanes.streaming import LaneDetections
from rehearse.models.lanes.visualization import draw_overlay


def write_for_benchmark(directory: Path, dataset: DatasetLayout, frame: FrameInfo, lanes: list[Lane]) -> None:
    if isinstance(dataset, TuSimple):
        record = {
            "raw_file": frame.name.removeprefix("test_set/").removeprefix("train_set/"),
            "lanes": interpolate_at_rows(lanes, frame.labels.rows).tolist(),
            "run_time": 0,  # the scorer requires it; time is not scored here
        }
        path = directory / "predictions.json"
        text = json.dumps(record) + "\n"
    elif isinstance(dataset, OpenLane):
        lines = [{"category": 0, "uv": lane.T.tolist()} for lane in lanes]
        path = (directory / frame.name).with_suffix(".json")
        text = json.dumps({"file_path": frame.name, "lane_lines": lines})
    else:
        path = (directory / frame.name).with_suffix(".lines.txt")
        text = "".join(" ".join(map(str, lane.ravel().tolist())) + "\n" for lane in lanes)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a" if isinstance(dataset, TuSimple) else "w", encoding="utf-8") as file:
        file.write(text)  # in one call, as other processes may append too


class PredictionWriter:
    """overlay.mp4 and lanes.jsonl, written as the frames come."""

    def __init__(self, directory: Path, fps: Fraction) -> None:
        self.video = VideoWriter(directory / "overlay.mp4", fps)
        self.lines = (directory / "lanes.jsonl").open("w", encoding="utf-8")
        self.count = 0

    def add(self, frame: FrameInfo, detections: LaneDetections) -> None:
        lanes = [
            {"score": round(score, 4), "difficulty": round(difficulty, 4), "points": lane.tolist()}
            for lane, score, difficulty in zip(
                detections.lanes, detections.scores, detections.difficulties, strict=True
            )
        ]
        size = {"width": frame.transform.width, "height": frame.transform.height}
        print(json.dumps({"frame": self.count, "file": frame.name, **size, "lanes": lanes}), file=self.lines)
        self.video.add(draw_overlay(frame.source, detections.lanes, detections.difficulties))
        self.count += 1

    def close(self) -> None:
        self.lines.close()
        self.video.close()
