import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from lane_data import TINY_LANES, write_file, write_roads
from rehearse.datamodules.lanes.datasets import ClipDataset
from rehearse.datamodules.lanes.encoding import LaneGrid
from rehearse.datamodules.lanes.layouts import LAYOUTS, open_dataset
from rehearse.datamodules.lanes.road_renderer import Road
from rehearse.datamodules.lanes.varied_road import VariedRoad

NAMES = [layout.name for layout in LAYOUTS]


def points(frames):
    return [[sorted(lane.tolist()) for lane in lanes] for lanes in frames]


@pytest.mark.parametrize("name", NAMES)
def test_each_layout_gives_back_its_lanes_in_order(name):
    ground_truth = write_roads("roads", name)
    dataset = open_dataset(Path("roads"))
    assert dataset.name == name
    for split, frames in ground_truth.items():
        read = [dataset.read_labels(frame).lanes for video in dataset.list_videos(split) for frame in video.frames]
        assert points(read) == points(frames)


@pytest.mark.parametrize(
    ("directory", "split", "frames"),
    [("vil100", "train", 20), ("culane", "train", 6), ("tusimple", "train", 6), ("openlane", "test", 2)],
)
def test_real_samples_become_targets(shared_data, directory, split, frames):
    videos = open_dataset(shared_data / "lanes" / directory).list_videos(split)
    assert sum(len(video.frames) for video in videos) == frames
    targets = ClipDataset(videos, LaneGrid(max_lanes=8), frames, 50, augment=False)[0].targets
    assert set(targets[..., 1].sum(1).tolist()) <= {3, 4, 5}


def test_clips_are_consecutive_and_mark_each_new_video():
    write_roads("roads", "VIL-100", [("train", 7), ("train", 2), ("train", 1), ("train", 2)])
    videos = open_dataset(Path("roads")).list_videos("train")
    frames = [(number, name) for number, video in enumerate(videos) for name in video.frames]
    for shade, (_, name) in enumerate(frames):
        write_file(
            Path("roads/JPEGImages", name), np.full((90 + shade, 120, 3), 20 * shade, np.uint8)
        )  # of mixed sizes
    clips = ClipDataset(videos, LaneGrid(64, 64), 3, 2, augment=False)
    seen = set()
    np.random.seed(0)
    for clip in (clips[index] for index in range(len(clips)) for _ in range(12)):
        indices = (clip.images.float().mean((1, 2, 3)) / 20).round().int().tolist()
        follows = [b == a + 1 and frames[a][0] == frames[b][0] for a, b in zip(indices, indices[1:], strict=False)]  # noqa: RUF007
        assert clip.is_first.tolist() == [True, *(not same for same in follows)]
        seen |= set(indices)
    assert seen == set(range(12))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("layout", "file", "contents"),
    [
        ("VIL-100", "JPEGImages/video0/9.jpg", None),
        ("VIL-100", "JPEGImages/video0/9.jpg", b"\xff\xd8\xff cut"),
        ("VIL-100", "Json/video1/9.jpg.json", "{"),
        ("CULane", "driver_1_30frame/video0/9.lines.txt", "1 2 3"),
        ("CULane", "driver_1_30frame/video0/9.lines.txt", "1 2 nan 4 5 6"),
        ("CULane", "list/train.txt", "/../outside.jpg"),
        ("TuSimple", "label_data_0601.json", '{"lanes": []}'),
        ("OpenLane-V", "OpenLane-V/label/training/video0/9.pickle", pickle.dumps(Payload())),
    ],
)
def test_missing_or_broken_file_is_named(run_cli_error, layout, file, contents):
    write_roads("roads", layout)
    Path("roads", file).unlink() if contents is None else write_file(Path("roads", file), contents)
    assert file in run_cli_error("fit", *TINY_LANES, "--data.root=roads")
    assert not Path("ran").exists()


@pytest.mark.parametrize("flags", [["--data.root=."], ["--data.root=.", "--data.format=kitti"]])
def test_unknown_dataset_lists_known_ones(run_cli_error, flags):
    message = run_cli_error("fit", *TINY_LANES, *flags)
    assert all(name in message for name in NAMES)


@pytest.mark.parametrize("road_class", [Road, VariedRoad])
def test_generated_labels_lie_on_paint(road_class):
    contrasts = []
    for seed in range(12):
        image, markings = next(road_class([0, seed]).render_frames(1))
        gray = image.mean(2)
        for marking in markings:
            if not marking.dashed and marking.hidden_fraction < 0.5:
                columns, rows = marking.points.round().astype(int).T
                contrasts.append(np.median(gray[rows, columns] - gray[rows, (columns + 40) % 640]))
    assert np.median(contrasts) > 25


def test_spray_hides_paint_and_changes_nothing_else():
    hidden_count = 0
    for seed in range(3):
        clear_frames, sprayed_frames = (VariedRoad([0, seed], spray).render_frames(15) for spray in (False, True))
        is_changed = []
        for (clear, clear_markings), (sprayed, markings) in zip(clear_frames, sprayed_frames, strict=True):
            is_changed.append((clear != sprayed).any())
            for clear_marking, marking in zip(clear_markings, markings, strict=True):
                assert np.array_equal(clear_marking.points, marking.points)
                if marking.hidden_fraction == 1 and clear_marking.hidden_fraction == 0:
                    hidden_count += 1
                    columns, rows = marking.points.astype(int).T
                    assert (clear[rows, columns] != sprayed[rows, columns]).any(1).all()
        assert not is_changed[0]
        assert not any(all(is_changed[start : start + 3]) for start in range(13))
    assert hidden_count > 3
