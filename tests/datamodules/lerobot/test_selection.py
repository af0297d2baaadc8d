"""Combining datasets, choosing episodes and frames, and reducing images."""

import pytest
import torch
from torchvision.transforms.functional import resize

from lerobot_data import CAMERA, edit_column, edit_info, write_dataset
from rehearse.errors import UserError


def get_indices(data):
    return [episode.index for episode in data.episodes]


def test_datasets_of_both_versions_combine_with_renamed_cameras(open_data, tmp_path):
    roots = [write_dataset(tmp_path / "a"), write_dataset(tmp_path / "b", 2, (9, 10), ("observation.images.front",))]
    with pytest.raises(UserError, match=r"rename_map|camera_keys"):
        open_data(roots)
    settings = {"rename_map": {"observation.images.front": CAMERA}}
    assert [len(episode) for episode in open_data(roots, **settings).episodes] == [14, 11, 12, 9, 10]
    assert get_indices(open_data(roots, episodes="0,2-4", exclude_episodes=3, **settings)) == [0, 2, 4]


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda info: info.update(fps=30), "different fps, 10 and 30"),
        (lambda info: info["features"]["action"].update(names=["a", "b", "c"]), "joints of action"),
    ],
)
def test_conflict_is_named(open_data, tmp_path, change, pattern):
    roots = [write_dataset(tmp_path / name, cameras=()) for name in "ab"]
    edit_info(roots[1], change)
    with pytest.raises(UserError, match=pattern):
        open_data(roots)


def test_trimming_drops_only_idle_starts_and_ends(open_data, tmp_path):
    root = write_dataset(tmp_path / "data", cameras=(), lengths=(30,))
    ramp = [0] * 8 + [1, 2, 3, 4, 4, 4, 5, 6, 7, 8, 9, 10] + [11] * 10
    edit_column(next(root.glob("data/*/*")), "action", lambda _: [[float(x)] * 3 for x in ramp])
    samples = open_data(root, trim_idle=True).samples("train")
    assert samples.batch(range(len(samples))).frame.tolist() == list(range(7, 21))


def test_cache_holds_the_cropped_and_resized_frames(open_data, real_recordings, tmp_path):
    root = real_recordings / "g1_bottle_v30"
    source = open_data(root, cache_gb=0).samples("train")[50].images[0]
    expected = resize(source[:, 40:440, 100:600].permute(0, 3, 1, 2).float(), [60, 80]).permute(0, 2, 3, 1)
    for _ in ("decoded", "cached"):
        data = open_data(root, image_size=[60, 80], image_crop={"cam_high": [40, 100, 400, 500]})
        torch.testing.assert_close(data.samples("train")[50].images[0].float(), expected, atol=1.5, rtol=0)
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 1.1 * 1093 * 60 * 80 * 3
