import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lane_reference
from rehearse.datamodules.lanes.labels import Labels, read_openlane
from rehearse.models.lanes.masks import compute_iou_matrix, rasterize_lanes
from rehearse.models.lanes.metrics import LaneMetrics, compute_metrics, compute_tusimple_metrics

CANVAS = (960, 640)


def vertical(*xs):
    return [np.array([[x, 639], [x, 320], [x, 0]], float) for x in xs]


def score(video, protocol, canvas=CANVAS):
    metrics = LaneMetrics(protocol)
    for index, (predicted, labels) in enumerate(video):
        metrics.add(predicted, Labels(labels), canvas, is_first=index == 0)
    return compute_metrics(metrics.videos, protocol)


def test_worked_example_of_f1_and_miou():
    frame = (vertical(103, 310, 520, 800), vertical(100, 300, 500))
    exact = (vertical(200), vertical(200))
    one = score([frame], "C")
    assert (one["f1_50"], one["f1_80"], one["miou"]) == pytest.approx((4 / 7, 2 / 7, 0.3879), abs=1e-4)
    assert score([frame, exact], "C")["miou"] == pytest.approx(0.694, abs=1e-3)
    assert score([frame, exact], "R")["miou"] == pytest.approx(0.510, abs=0.01)


def test_worked_example_of_flickering():
    scores = score([(vertical(300) * detections, vertical(300)) for detections in (1, 1, 0, 0, 1)], "R")
    assert (scores["flickering_rate"], scores["missing_rate"]) == (0.5, 0.25)


def test_worked_example_of_tusimple():
    labels = np.array([[-2, 100, 100, 100, 100], [500, 510, 520, 530, 540]], float)
    predicted = np.array([[-2, 119, 120, 100, -2], [525, 535, 545, 555, 565], [900] * 5], float)
    rows = (300, 310, 320, 330, 340)
    assert compute_tusimple_metrics(predicted, labels, rows) == pytest.approx((0.8, 2 / 3, 0.5))
    assert compute_tusimple_metrics(np.tile(predicted, (2, 1)), labels, rows) == (0, 0, 1)
    five = np.arange(100, 600, 100)[:, None] * np.ones(5)
    assert compute_tusimple_metrics(five[:4], five, rows) == (1, 0, 0)


def test_openlanes_own_example(shared_data):
    directory = shared_data / "lanes/openlane/lane2d_example"
    detections = 0
    predictions = 0
    for path in directory.glob("annotations/*/*.json"):
        result = directory / "results" / path.parent.name / path.name
        table = compute_iou_matrix(
            *(rasterize_lanes(read_openlane(file).lanes, (1920, 1280), "C") for file in (path, result))
        )
        detections += (table.max(1) > 0.3).sum()
        predictions += len(json.loads(result.read_bytes())["lane_lines"])
    assert (detections, predictions) == (10, 12)


@pytest.mark.parametrize("protocol", ["C", "R"])
@given(seed=st.integers(0, 10**6))
def test_overlaps_are_those_of_whole_canvases(protocol, seed):
    """Lanes wander, turn back, repeat points and leave the canvas."""
    rng = np.random.default_rng(seed)
    steps = [rng.normal(rng.normal(0, 25, 2), rng.choice([1, 20]), (rng.integers(2, 14), 2)) for _ in "abcd"]
    lanes = [(rng.uniform(-20, 270, 2) + step.cumsum(0)).repeat(rng.integers(1, 3), 0) for step in steps]
    lanes += [lane + rng.normal(0, 4, 2) for lane in lanes]
    masks = rasterize_lanes(lanes, (333, 250), protocol)
    assert (
        compute_iou_matrix(masks[:4], masks[4:]) == lane_reference.ious(lanes[:4], lanes[4:], (333, 250), protocol)
    ).all()


@pytest.mark.parametrize("protocol", ["C", "R"])
def test_videos_scores_are_references(protocol):
    rng = np.random.default_rng(1)
    video = []
    for frame in range(12):
        labels = [lane + rng.normal(0, 3, (3, 2)) for lane in vertical(100, 300, 500) if frame != 5]
        video.append(([lane + rng.normal(0, 6, (3, 2)) for lane in labels if rng.random() < 0.6], labels))
    expected = lane_reference.scores(video, CANVAS, protocol)
    assert all(0 < value < 1 for value in expected.values())
    assert {name: score(video, protocol)[name] for name in expected} == pytest.approx(expected)
