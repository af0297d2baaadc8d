"""The irregular datasets that ../shared/cases/lerobot_cases.py writes. Each image's color identifies its row."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from rehearse.errors import UserError


@pytest.fixture
def write_case(shared_data):
    def write_case(name):
        root = Path("datasets", name).absolute()
        runpy.run_path(str(shared_data.parent / "cases/lerobot_cases.py"))[f"write_{name}"](root)
        return root

    return write_case


@pytest.mark.parametrize(
    ("name", "settings", "sample_count", "message"),
    [
        ("dropped_frames", {}, 46, ": 2 "),
        ("video_one_frame_short", {}, 44, ": 4 "),
        ("unlisted_episode", {}, 36, "Left out"),
        ("renumbered_files", {}, 36, "stale episode_index"),
        ("stale_file_index", {"episodes": [0, 1, 2]}, 36, "3 episodes"),
        ("killed_recorder", {"episodes": [0, 1]}, 24, "2 episodes"),
        ("mixed_path_template", {}, 48, "4 episodes"),
        ("camera_info_string", {}, 48, "4 episodes"),
        ("camera_without_videos", {"camera_keys": ["observation.images.top"]}, 48, "4 episodes"),
        ("overlapping_spans", {"exclude_episodes": "2-3"}, 24, "2 episodes"),
        ("extra_vectors", {}, 48, "Not used: observation.effort"),
    ],
)
def test_every_sample_gets_its_own_image(write_case, open_data, capsys, name, settings, sample_count, message):
    samples = open_data(write_case(name), **settings).samples("train")
    assert len(samples) == sample_count
    batch = samples.batch(range(sample_count))
    np.testing.assert_allclose(batch.images[0][:, 0, 0, :2], 20 + batch.state.flip(1).numpy() * (8, 40), atol=3.5)
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("sparse_video", r"9 frames.*27 rows"),
        ("overlapping_spans", "Episodes 0 and 2 overlap"),
        ("killed_recorder", r"--data.episodes \[?0[-,]1"),
        ("missing_video_path", "video_path"),
        ("escaping_video_path", "video_path"),
        ("camera_without_videos", "spare.*--data.camera_keys"),
    ],
)
def test_error_names_the_cause(write_case, open_data, name, pattern):
    with pytest.raises(UserError, match=pattern):
        open_data(write_case(name))
