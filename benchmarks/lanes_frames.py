"""Frames a second: scored, beside drawing each lane on a whole canvas; loaded; and streamed through both sizes.

python benchmarks/lanes_frames.py --root VIL100 --video VIDEO
"""

import argparse
import math
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch
import yaml

from act_step import SUPPORT
from rehearse.core.devices import configure_glibc_allocator, has_native_bf16
from rehearse.datamodules.lanes.datasets import ClipDataset
from rehearse.datamodules.lanes.encoding import LaneGrid
from rehearse.datamodules.lanes.frame_source import FrameSourceLoader
from rehearse.datamodules.lanes.labels import Labels
from rehearse.datamodules.lanes.layouts import open_dataset
from rehearse.datamodules.lanes.transforms import read_input
from rehearse.models.lanes.metrics import LaneMetrics, compute_metrics
from rehearse.models.lanes.module import PHNet

PROJECT = Path(__file__).parents[1]
sys.path.append(SUPPORT)


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def own_scores(frames, canvas, protocol):
    metrics = LaneMetrics(protocol)
    for index, (predicted, labels) in enumerate(frames):
        metrics.add(predicted, Labels(labels), canvas, is_first=index == 0)
    return compute_metrics(metrics.videos, protocol)


def scoring(video):
    """The predictions are the labels, moved sideways at random."""
    import lane_reference

    dataset, names = video
    rng = np.random.default_rng(0)
    size = read_input(dataset.get_image_path(names[0]), 0, LaneGrid())[1][:2]
    for protocol, canvas in (("C", size), ("R", size), ("R", (960, 640))):
        labels = [[lane * np.divide(canvas, size) for lane in dataset.read_labels(name).lanes] for name in names[:50]]
        frames = [([lane + rng.normal(0, [12, 1]) for lane in lanes], lanes) for lanes in labels]
        (own, fast), (plain, slow) = (timed(f, frames, canvas, protocol) for f in (own_scores, lane_reference.scores))
        assert all(math.isclose(own[name], value) for name, value in plain.items())
        print(
            f"{protocol} {canvas}: {len(frames) / fast:.0f}/s against {len(frames) / slow:.1f}, {slow / fast:.1f} times"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="a dataset of videos")
    parser.add_argument("--video", type=Path, required=True)
    options = parser.parse_args()
    configure_glibc_allocator()
    cv2.setNumThreads(0)
    videos = open_dataset(options.root).list_videos("train")
    scoring(videos[0])
    clips = ClipDataset(videos, LaneGrid(), 16, 50, augment=True)
    print(f"loading: {timed(lambda: [clips[n % len(clips)] for n in range(10)])[1] / 10:.2f} s a clip in one process")
    for name in ("lanes", "lanes_demo"):
        model = PHNet(**yaml.safe_load((PROJECT / "configs" / f"{name}.yaml").read_text())["model"]["init_args"])
        checkpoint = {"state_dict": model.state_dict(), "lanes": {"crop": 0.35}}
        detector = model.for_inference(checkpoint, torch.device("cpu"), has_native_bf16("cpu"))
        batches = zip(range(40), FrameSourceLoader(options.video, 0.35, model.grid, 1), strict=False)
        seconds = [timed(detector.detect, batch.frames[0].source)[1] for _, batch in batches]
        print(f"streaming, {name}.yaml: {1 / np.median(seconds):.1f} frames/s, one at a time")


if __name__ == "__main__":
    main()
