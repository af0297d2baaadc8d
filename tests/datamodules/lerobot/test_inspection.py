import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from lerobot_data import CAMERA, edit_column, edit_info, write_dataset, write_video
from run_files import TINY_ACT

LENGTH = 60
FAULTS = {
    1: "action_spike",
    2: "action_jump",
    3: "stuck",
    4: "offset",
    5: "lag",
    6: "idle",
    7: "time_gap",
    8: "duplicate",
    9: "black_camera",
    10: "frozen_camera",
    11: "blurred_camera",
    12: "non_finite",
    13: "unreadable",
}


def write_faulty_dataset(root, scale=1.0):
    write_dataset(root, 2, (LENGTH,) * 24)
    rng = np.random.default_rng(0)
    motions = np.sin(np.arange(LENGTH + 8)[:, None] / 6 + rng.uniform(0, 6, (24, 1, 3)))
    motions += rng.normal(0, 0.002, motions.shape)
    motions[6, 30:] = motions[6, 30]
    motions[8] = motions[0]
    actions, states = motions[:, 8:].copy(), motions[:, 7:-1].copy()
    actions[1, 20, 0] += 2
    actions[2, 50:, 1] += 2
    states[3, 20:, 2] = states[3, 20, 2]
    states[4] += 0.5
    states[5] = motions[5, 2:-6]
    actions[12, 5] = np.nan
    texture = rng.integers(0, 256, (32, 48, 1), np.uint8).repeat(3, 2)
    for index in range(24):
        table = root / f"data/chunk-000/episode_{index:06}.parquet"
        edit_column(table, "action", lambda _, x=actions[index]: (scale * x).tolist())
        edit_column(table, "observation.state", lambda _, x=states[index]: (scale * x).tolist())
        frames = [np.roll(texture, 0 if index == 10 else frame, 1) for frame in range(LENGTH)]
        if index == 9:
            frames = [frame // 50 for frame in frames]
        elif index == 11:
            frames = [cv2.blur(frame, (5, 5)) for frame in frames]
        write_video(root / f"videos/chunk-000/{CAMERA}/episode_{index:06}.mp4", frames[: 9 if index == 13 else None])
    edit_column(root / "data/chunk-000/episode_000007.parquet", "timestamp", lambda t: [x + 2 * (x > 3) for x in t])
    return root


@pytest.mark.parametrize("scale", [1, 2000])
def test_each_fault_is_found_in_any_unit(run_cli_ok, tmp_path, scale):
    root = write_faulty_dataset(tmp_path / "data", scale)
    output = run_cli_ok("inspect", "--data.root", root, "--output=report").output
    report = json.loads(Path("report/report.json").read_text())
    checks = {e["episode_index"]: [f["check"] for f in e["findings"]] for e in report["episodes"] if e["findings"]}
    assert checks.keys() == FAULTS.keys()
    for index, check in FAULTS.items():
        assert check in checks[index]
    assert report["suggested_exclusions"] == [index for index in FAULTS if index != 6]
    assert "--data.exclude_episodes 1-5,7-13" in output


def test_fit_warns_and_keeps_flagged_episodes_out_of_validation(run_cli_ok, tmp_path):
    root = write_faulty_dataset(tmp_path / "data")
    output = run_cli_ok("fit", *TINY_ACT, "--data.root", root, "--data.episodes=0-2,14-20").output
    assert "--data.exclude_episodes 1-2" in output
    assert "10 episodes" in output
    assert "Held-out episodes: 14\n" in output


def test_dataset_text_stays_text_in_the_report(run_cli_ok, dataset):
    name = '"><script>alert(1)</script>'
    edit_info(dataset, lambda info: info["features"]["action"].update(names=[name + suffix for suffix in "abc"]))
    run_cli_ok("inspect", "--data.root", dataset, "--output=report")
    page = Path("report/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


@pytest.mark.parametrize("name", ["g1_bottle_v21", "g1_bottle_v30"])
def test_real_recordings_need_no_exclusion(run_cli_ok, real_recordings, name):
    assert "None of the 3 episodes" in run_cli_ok("inspect", "--data.root", real_recordings / name).output


def test_report_is_never_written_into_the_dataset(run_cli_error, dataset):
    assert "inside the dataset" in run_cli_error("inspect", "--data.root", dataset, "--output", dataset / "report")
