import numpy as np
import pytest

from rehearse.datamodules.lanes.augmentation import Augmentation
from rehearse.datamodules.lanes.encoding import ABSENT, LaneGrid, encode_lanes
from rehearse.datamodules.lanes.transforms import CropResize


@pytest.mark.parametrize(
    ("points", "head", "first", "rows"),
    [
        ([(200, 384), (300, 284), (400, 184)], [0, 0.26076, 0.25, 37 / 71], [200, 205.408], 37),
        ([(0, 300), (100, 250), (200, 200)], [16 / 71, 0.00661, 0.14758, 19 / 71], [-168, -157.183], 35),
    ],
)
def test_worked_examples_in_either_order(points, head, first, rows):
    for lane in (np.array(points, float), np.array([*points[::-1], points[0]], float)):
        target, dropped = encode_lanes([lane], LaneGrid())
        assert target[0, :6] == pytest.approx([0, 1, *head], abs=1e-5)
        assert target[0, 6:8] == pytest.approx(first, abs=1e-3)
        assert (target[0, 6:] != ABSENT).sum() == rows
        assert dropped == 0
        assert (target[1:, :2] == (1, 0)).all()
        assert (target[1:, 2:] == ABSENT).all()


def test_lane_that_leaves_sideways_keeps_its_rows():
    (vector,), _ = encode_lanes([np.array([(600, 384), (792, 192), (984, 0)], float)], LaneGrid(max_lanes=1))
    assert vector[2] == 0
    assert vector[6:] == pytest.approx(600 + 384 * np.arange(72) / 71)


def test_lane_that_stops_at_hood_starts_there():
    (vector,), _ = encode_lanes([np.array([(300, 200), (350, 150), (400, 100)], float)], LaneGrid(max_lanes=1))
    assert vector[2:6] == pytest.approx([34 / 71, 299.887 / 767, 0.25, 19 / 71], abs=1e-5)


def test_outermost_lanes_are_dropped_and_counted():
    lanes = [np.array([(x, 384), (x, 200), (x, 100)], float) for x in (10, 300, 760, 400, -50)]
    target, dropped = encode_lanes(lanes, LaneGrid(max_lanes=2))
    assert sorted(target[:, 6]) == [300, 400]
    assert dropped == 2


@pytest.mark.parametrize("seed", range(60))
def test_lanes_move_with_image(seed):
    source = np.zeros((400, 600, 3), np.uint8)
    source[235:266, 185:216] = 255
    view = CropResize(600, 400, 0.25, LaneGrid(96, 192))
    augmentation = Augmentation(96, 192, np.random.default_rng(seed))
    rows, columns = np.nonzero(augmentation.apply_to_image(view.apply(source)).max(2) > 110)
    assert augmentation.apply_to_lane(view.to_input(np.array([[200.0, 250]])), 600)[0] == pytest.approx(
        [columns.mean(), rows.mean()], abs=1.6
    )


def test_flipped_label_is_label_of_flipped_source():
    transform = CropResize(640, 368, 0.35, LaneGrid(64, 192))
    augmentation = Augmentation(64, 192, np.random.default_rng(0))
    augmentation.flipped = True
    augmentation.affine = None
    flipped = augmentation.apply_to_lane(transform.to_input(np.array([[0.0, 200], [100, 300]])), 640)
    assert transform.to_source(flipped) == pytest.approx(np.array([[639, 200], [539, 300]]))
