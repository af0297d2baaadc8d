"""Each finding on a policy that has the fault by construction."""

import pytest
import torch

from lerobot_data import edit_column, write_dataset
from rehearse.models.act.diagnostics import PolicyDiagnostics, select_executed_actions
from rehearse.models.act.lerobot_policy import build_temporal_ensembler
from rehearse.models.act.metrics import ActionErrorMetric
from rehearse.models.act.normalization import FeatureNormalizer

CHUNK_SIZE = 4
AHEAD = torch.arange(1, CHUNK_SIZE + 1.0)[:, None]


def get_frame_from_image(observation):
    return ((observation.images[0][:, 0, 0, :1] - 20.0) / 10).round()[:, None]


def predict_well(observation):
    """The recorded action is the frame's index plus one. The state and the image both show that index."""
    return (observation.state[:, None] + get_frame_from_image(observation)) / 2 + AHEAD


@pytest.fixture
def run_diagnostics(open_data, tmp_path):
    root = write_dataset(tmp_path / "data", lengths=(20,), storage="image")
    for name, start in (("observation.state", 0), ("action", 1)):
        edit_column(
            next(root.glob("data/*/*")), name, lambda _, start=start: [[start + i + 0.0] * 3 for i in range(20)]
        )
    data = open_data(root, CHUNK_SIZE)
    statistics = {name: data.compute_statistics(name) for name in data.recordings.features}

    def run_diagnostics(predict, is_relative=None):
        batch = data.samples("train").batch(range(20))
        metric = ActionErrorMetric(3)
        metric.update(predict(batch), batch)
        normalizer = FeatureNormalizer(statistics, is_relative)
        return PolicyDiagnostics(predict, normalizer, data, CHUNK_SIZE, None).run(metric.finish())

    return run_diagnostics


@pytest.fixture
def find_checks(run_diagnostics):
    return lambda predict: {finding["check"] for finding in run_diagnostics(predict)["findings"]}


@pytest.mark.parametrize("is_relative", [None, torch.ones(3, dtype=torch.bool)])
def test_ensembling_is_suggested_only_for_absolute_actions(run_diagnostics, is_relative):
    results = run_diagnostics(lambda x: predict_well(x) - 2 * (AHEAD - 1), is_relative)
    (message,) = (finding["message"] for finding in results["findings"] if finding["check"] == "chunk_jumps")
    assert ("temporal_ensemble_coeff" in message) == (is_relative is None)
    assert any(row["temporal_ensemble_coeff"] for row in results["replay"]) == (is_relative is None)


def test_good_policy_has_no_finding(find_checks):
    assert find_checks(predict_well) == set()


@pytest.mark.parametrize(
    ("check", "predict"),
    [
        ("constant_output", lambda x: torch.full((len(x.state), CHUNK_SIZE, 3), 10.0)),
        ("unused_camera", lambda x: x.state[:, None] + AHEAD),
        ("unused_state", lambda x: get_frame_from_image(x) + AHEAD.expand(-1, 3)),
        ("no_better_than_holding_still", lambda x: predict_well(x) - 4),
        ("stuck_at_start", lambda x: predict_well(x).where(x.state[:, None] > 0, 1)),
        ("chunk_jumps", lambda x: predict_well(x) - 2 * (AHEAD - 1)),
        ("out_of_range", lambda x: 2 * predict_well(x)),
    ],
)
def test_fault_is_found(find_checks, check, predict):
    assert check in find_checks(predict)


def test_replayed_ensembling_matches_lerobots():
    chunks = torch.randn(9, 4, 2)
    ensembler = build_temporal_ensembler(0.3, 4)
    expected = torch.cat([ensembler.update(chunk[None].clone()).clone() for chunk in chunks])
    torch.testing.assert_close(select_executed_actions(chunks, 1, 0.3), expected)
