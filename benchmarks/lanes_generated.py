"""F1, and the recall on fully hidden lanes, on newly generated videos that no run trains, validates or tests on.

To measure what the memory adds, train the demo with and without it, for several seeds:

    python main.py fit --config configs/lanes_demo.yaml --seed_everything 1
    python main.py fit --config configs/lanes_demo.yaml --seed_everything 1 --model.memory_frames 0
    python benchmarks/lanes_generated.py logs/PHNet/version_0 logs/PHNet/version_1
"""

import argparse
from functools import partial

import rehearse
from rehearse.datamodules.lanes.labels import Labels
from rehearse.datamodules.lanes.road_renderer import HEIGHT, WIDTH, Road
from rehearse.datamodules.lanes.varied_road import VariedRoad
from rehearse.models.lanes.metrics import LaneMetrics, compute_metrics

SPLIT_SEED = 2  # the demo's training videos have 0, and its test videos 1
ROAD_KINDS = {"plain": Road, "varied": VariedRoad, "spray": partial(VariedRoad, spray=True)}


def score_roads(detectors, make_road, video_count, frame_count):
    """Return each detector's metrics, and the number of fully hidden lanes."""
    all_metrics = [LaneMetrics("C") for _ in detectors]
    hidden_count = 0
    for video_index in range(video_count):
        frames = list(make_road([SPLIT_SEED, video_index]).render_frames(frame_count))
        for index, (image, markings) in enumerate(frames):
            is_hidden = tuple(marking.hidden_fraction == 1 for marking in markings)
            hidden_count += sum(is_hidden)
            labels = Labels([marking.points for marking in markings], occluded=is_hidden)
            for detector, metrics in zip(detectors, all_metrics, strict=True):
                if index == 0:
                    detector.reset()
                metrics.add(detector.detect(image).lanes, labels, (WIDTH, HEIGHT), index == 0, is_video=False)
    return [compute_metrics(metrics.videos, "C") for metrics in all_metrics], hidden_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", help="run directories or checkpoints")
    parser.add_argument("--videos", type=int, default=100, help="of each kind")
    parser.add_argument("--frames", type=int, default=10, help="in each video")
    options = parser.parse_args()
    detectors = [rehearse.load(run) for run in options.runs]
    for kind, make_road in ROAD_KINDS.items():
        results, hidden_count = score_roads(detectors, make_road, options.videos, options.frames)
        print(f"{kind} roads, with {hidden_count} fully hidden lanes")
        for run, metrics in zip(options.runs, results, strict=True):
            print(f"  {run}:", *(f"{name} {value:.3f}" for name, value in metrics.items()), flush=True)


if __name__ == "__main__":
    main()
