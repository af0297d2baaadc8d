import math
import shutil
import sys
from pathlib import Path

import pytest

from lerobot_data import CAMERA, edit_column, edit_info, make_image, write_dataset, write_video
from run_files import TINY_ACT

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 99\n"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-120])


def set_row(value):
    return lambda path: edit_column(path, "action", lambda rows: [*rows[:-2], value, rows[-1]])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("pattern", "damage", "expected"),
    [
        ("videos/**/*.mp4", Path.unlink, "is missing"),
        ("videos/**/*.mp4", truncate, "truncated"),
        ("videos/**/*.mp4", lambda path: path.write_bytes(b""), "truncated"),
        ("videos/**/*.mp4", lambda path: write_video(path, [make_image(0, 0)] * 10), "too short"),
        ("videos/**/*.mp4", lambda path: path.write_text(POINTER), "git lfs pull"),
        ("data/*/*.parquet", Path.unlink, "is missing"),
        ("data/*/*.parquet", truncate, "truncated"),
        ("data/*/*.parquet", lambda path: path.write_text(POINTER), "git lfs pull"),
        ("data/*/*.parquet", set_row([0, math.nan, 0]), "action[1] is NaN or infinite in episode 2, frame 10"),
        ("data/*/*.parquet", set_row([0, None, 0]), "action[1] is NaN or infinite in episode 2, frame 10"),
        ("data/*/*.parquet", set_row([0.0]), "action in episode 2"),
        ("meta/info.json", lambda path: path.write_text("{"), "corrupt"),
        ("meta/info.json", lambda path: path.write_text("{}"), "it has no 'fps'"),
    ],
)
def test_broken_file_is_named_before_run_starts(run_cli_error, tmp_path, version, pattern, damage, expected):
    root = write_dataset(tmp_path / "data", version)
    path = max(root.glob(pattern))
    damage(path)
    message = run_cli_error("fit", *TINY_ACT, "--data.root", root)
    assert expected in message
    assert str(path) in message
    assert not Path("logs").exists()


def test_other_invalid_inputs_are_named(run_cli_error, dataset, monkeypatch):
    argv = ["fit", *TINY_ACT, "--data.root", dataset]
    assert "Episode 7 does not exist" in run_cli_error(*argv, "--data.episodes=[0,7]")
    assert "Episode 7 does not exist" in run_cli_error(*argv, "--data.val_episodes=[7]")
    assert f"Choose from {CAMERA}" in run_cli_error(*argv, "--data.camera_keys=[top]")
    assert "fewer than one batch of 64" in run_cli_error(*argv, "--data.batch_size=64")
    assert f"Did you mean {dataset}?" in run_cli_error(*argv, "--data.root", dataset.parent)
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    assert "install ffmpeg" in run_cli_error(*argv, "--data.video_backend=torchcodec")
    edit_info(dataset, lambda info: info["features"].pop("action"))
    assert "no action feature" in run_cli_error(*argv)


def test_stale_copy_and_another_resolution_are_named(run_cli_error, tmp_path):
    root = write_dataset(tmp_path / "data", 2)
    argv = ["fit", *TINY_ACT, "--data.root", root]
    write_video(max(root.rglob("*.mp4")), [make_image(0, 0, size=(16, 16))] * 12)
    assert "(episode 2) is 16x16" in run_cli_error(*argv)
    shutil.copy(root / "data/chunk-000/episode_000001.parquet", root / "data/chunk-000/backup.parquet")
    assert "Episode 1 is in both" in run_cli_error(*argv)


def test_image_found_corrupt_by_worker_gets_one_message(run_cli_error, tmp_path):
    root = write_dataset(tmp_path / "data", storage="image")
    broken = {"bytes": b"not an image", "path": None}
    edit_column(next(root.glob("data/*/*")), CAMERA, lambda rows: [*rows[:5], broken, *rows[6:]])
    message = run_cli_error("fit", *TINY_ACT, "--data.root", root, "--data.num_workers=1", "--trainer.max_steps=20")
    assert "episode 0, frame 5" in message


@pytest.mark.parametrize("dtype", [None, "", "uint8"])
def test_camera_of_unknown_type_is_not_dropped(run_cli_error, dataset, dtype):
    edit_info(dataset, lambda info: info["features"][CAMERA].update(dtype=dtype))
    assert f"{CAMERA} has an image's shape" in run_cli_error("fit", *TINY_ACT, f"--data.root={dataset}")
