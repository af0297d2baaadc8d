import json
import shutil

import numpy as np
import pytest
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from lerobot_data import CAMERA, FPS, edit_column, edit_info, make_image, make_trajectory, write_dataset, write_video
from rehearse.datamodules.lerobot.video_reader import require_backend
from rehearse.errors import UserError

LENGTHS = (14, 11, 12)


def load_all_samples(data):
    samples = data.samples("train")
    return samples.batch(range(len(samples)))


def assert_as_recorded(data, cameras=1):
    batch = load_all_samples(data)
    indices = [(episode, frame) for episode, length in enumerate(LENGTHS) for frame in range(length)]
    assert list(zip(batch.episode.tolist(), batch.frame.tolist(), strict=True)) == indices
    assert len(batch.images) == cameras
    for row, (episode, frame) in enumerate(indices):
        motion = make_trajectory(episode, LENGTHS[episode] + 1)
        ahead = np.arange(frame, frame + 4)
        assert np.array_equal(batch.state[row], motion[frame])
        assert np.array_equal(batch.actions[row], motion[1:][np.minimum(ahead, LENGTHS[episode] - 1)])
        assert np.array_equal(batch.is_pad[row], ahead >= LENGTHS[episode])
        for camera, images in enumerate(batch.images):
            assert np.abs(images[row].numpy().astype(int) - make_image(episode, frame, camera)).max() < 5


def assert_as_lerobot(data, root, key, indices):
    offsets = {"action": [step / data.recordings.fps for step in range(data.chunk_size)]}
    reference = LeRobotDataset("local/data", root, delta_timestamps=offsets, video_backend="pyav")
    samples = data.samples("train")
    assert len(samples) == len(reference)
    for index in indices:
        actual = samples[index]
        expected = reference[index]
        assert torch.equal(actual.images[0][0].permute(2, 0, 1), (expected[key] * 255).round().byte())
        assert torch.equal(actual.state[0], expected["observation.state"])
        assert torch.equal(actual.actions[0], expected["action"])
        assert torch.equal(actual.is_pad[0], expected["action_is_pad"])


@pytest.mark.parametrize("version", ["v21", "v30"])
def test_real_recordings_give_lerobots_samples(open_data, real_recordings, version):
    data = open_data(real_recordings / f"g1_bottle_{version}", chunk_size=100)
    indices = [0, 1, 392, 393, 700, 735, 736, 1092]
    assert_as_lerobot(data, real_recordings / "g1_bottle_v30", "observation.images.cam_high", indices * 2)


@pytest.mark.parametrize("storage", ["video", "image"])
def test_what_lerobot_writes_gives_its_samples(open_data, tmp_path, storage):
    features = {key: {"dtype": "float32", "shape": (3,), "names": None} for key in ("observation.state", "action")}
    features[CAMERA] = {"dtype": storage, "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    writer = LeRobotDataset.create("local/data", FPS, features, tmp_path / "data", use_videos=storage == "video")
    for episode in range(2):
        for frame, values in enumerate(make_trajectory(episode, 9)):
            pixels = make_image(episode, frame, size=(64, 64))
            writer.add_frame({"observation.state": values, "action": -values, CAMERA: pixels, "task": "wave"})
        writer.save_episode()
    writer.finalize()
    assert_as_lerobot(open_data(tmp_path / "data"), tmp_path / "data", CAMERA, range(18))


@pytest.mark.parametrize("cache_gb", [0, 1])
@pytest.mark.parametrize("storage", ["video", "image"])
@pytest.mark.parametrize("version", [2, 3])
def test_every_layout_gives_what_was_recorded_and_is_left_untouched(open_data, tmp_path, version, storage, cache_gb):
    root = write_dataset(tmp_path / "data", version, cameras=(CAMERA, "observation.images.wrist"), storage=storage)
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    assert_as_recorded(open_data(root, cache_gb=cache_gb), cameras=2)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


def test_torchcodec_gives_what_was_recorded(open_data, dataset):
    try:
        require_backend("torchcodec")
    except UserError:
        pytest.skip("FFmpeg is not installed")
    assert_as_recorded(open_data(dataset, video_backend="torchcodec"))


def edit_tables(root, name, change):
    for path in root.glob("data/*/*.parquet"):
        edit_column(path, name, change)


def reverse_rows(root):
    for name in ("observation.state", "action", "timestamp", "frame_index", "episode_index"):
        edit_tables(root, name, lambda rows: rows[::-1])


def save_on_windows(root):
    for path in root.glob("meta/*.json*"):
        path.write_text(path.read_text() + "\n\n", "utf-8-sig", newline="\r\n")


IRREGULARITIES = {
    "channels first": lambda root: edit_info(root, lambda info: info["features"][CAMERA].update(shape=[3, 32, 48])),
    "wrong shapes": lambda root: edit_info(root, lambda info: [f.update(shape=[7]) for f in info["features"].values()]),
    "wrong totals": lambda root: edit_info(
        root, lambda info: info.update(total_episodes=9, total_frames=1, fps="10.0")
    ),
    "wrong version": lambda root: edit_info(root, lambda info: info.update(codebase_version="v2.0")),
    "stale statistics": lambda root: (root / "meta/stats.json").write_text(
        json.dumps({"action": {"mean": [9], "std": [0]}})
    ),
    "wall clock": lambda root: edit_tables(root, "timestamp", lambda rows: [1.7e9 + time for time in rows]),
    "jittery clock": lambda root: edit_tables(root, "timestamp", lambda rows: [time * 1.1 for time in rows]),
    "nested vectors": lambda root: edit_tables(root, "action", lambda rows: [[row] for row in rows]),
    "listed scalars": lambda root: edit_tables(root, "episode_index", lambda rows: [[row] for row in rows]),
    "reversed rows": reverse_rows,
    "windows": save_on_windows,
    "macos": lambda root: (root / "data/chunk-000/._file-000.parquet").write_text("resource fork"),
}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("irregularity", IRREGULARITIES)
def test_irregular_recording_gives_same_samples(open_data, tmp_path, version, irregularity):
    root = write_dataset(tmp_path / "data", version)
    IRREGULARITIES[irregularity](root)
    assert_as_recorded(open_data(root))


def test_video_with_more_frames_than_rows_is_read_by_timestamp(open_data, tmp_path):
    root = write_dataset(tmp_path / "data", 2)
    write_video(
        root / f"videos/chunk-000/{CAMERA}/episode_000001.mp4", [make_image(1, frame // 2) for frame in range(22)]
    )
    edit_column(root / "data/chunk-000/episode_000001.parquet", "timestamp", lambda rows: [2 * time for time in rows])
    assert_as_recorded(open_data(root))


def test_open_groups_of_pictures_decode_from_any_frame(open_data, dataset):
    images = [make_image(episode, frame) for episode, length in enumerate(LENGTHS) for frame in range(length)]
    write_video(next(dataset.rglob("*.mp4")), images, **{"x264-params": "open-gop=1:b-adapt=0:scenecut=0", "bf": "3"})
    assert_as_recorded(open_data(dataset, cache_gb=0))


def test_features_named_as_for_openpi(open_data, tmp_path):
    root = write_dataset(tmp_path / "data", 2, LENGTHS, ("image", "wrist_image"), "image", ("state",), "actions")
    data = open_data(root)
    assert_as_recorded(data, cameras=2)
    names = ["action", "observation.state", "observation.images.image", "observation.images.wrist_image"]
    assert list(data.recordings.features) == names


def test_extra_vectors_are_inputs_only_when_listed(open_data, tmp_path, capsys):
    states = ("observation.velocity", "observation.state", "observation.effort", "next.reward")
    root = write_dataset(tmp_path / "data", states=states)
    assert load_all_samples(open_data(root)).environment is None
    assert "observation.effort" in capsys.readouterr().out.partition("Not used: ")[2]
    batch = load_all_samples(open_data(root, state_keys=[states[1], states[0], states[2]]))
    assert torch.allclose(batch.environment, torch.cat([batch.state - 100, batch.state + 100], 1), atol=1e-4)


def test_statistics_come_from_training_episodes_and_still_joints_are_named(open_data, dataset, capsys):
    edit_tables(dataset, "action", lambda rows: [[*row[:2], 0.5] for row in rows])
    data = open_data(dataset, val_episodes=[1], imagenet_stats=False)
    statistics = {name: data.compute_statistics(name) for name in ("action", CAMERA)}
    actions = np.concatenate([make_trajectory(episode, LENGTHS[episode] + 1)[1:, :2] for episode in (0, 2)])
    assert statistics["action"]["mean"].tolist() == pytest.approx([*actions.mean(0), 0.5])
    assert statistics["action"]["std"].tolist() == pytest.approx([*actions.std(0), 0.01])
    assert "is 0.01: gripper" in capsys.readouterr().err
    pixels = load_all_samples(data).images[0].flatten(0, 2) / 255
    torch.testing.assert_close(statistics[CAMERA]["mean"].flatten(), pixels.mean(0), atol=1e-4, rtol=0)
    assert data.samples("val").batch(range(11)).episode.unique().tolist() == [1]


def test_chosen_episodes_need_only_their_own_files(open_data, tmp_path):
    root = write_dataset(tmp_path / "data", 2)
    (root / "data/chunk-000/episode_000001.parquet").write_text("broken")
    shutil.move(root / f"videos/chunk-000/{CAMERA}/episode_000001.mp4", tmp_path)
    assert load_all_samples(open_data(root, episodes=[2, 0, 2])).episode.tolist() == [0] * 14 + [2] * 12


def test_long_evaluation_is_subsampled_evenly(dataset, open_data):
    data = open_data(dataset, val_episodes=[0], val_samples=5, test_samples=7)
    for split, frames in (("val", [0, 3, 6, 9, 12]), ("test", [0, 2, 4, 6, 8, 10, 12])):
        samples = data.samples(split)
        assert samples.batch(range(len(samples))).frame.tolist() == frames
    assert len(data.samples("predict")) == 37
