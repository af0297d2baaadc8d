import multiprocessing
import os
import shutil

import numpy as np
import pytest
import torch

from lerobot_data import make_image, write_dataset, write_video
from rehearse.datamodules.lerobot.device_cache import DeviceFrameCache
from rehearse.datamodules.lerobot.frame_cache import get_cache_directory
from rehearse.datamodules.lerobot.video_reader import VideoFrameReader

SLOT = 32 * 48 * 3 + 8


@pytest.fixture
def decoded(monkeypatch):
    """Every (episode, frame) that is decoded."""
    frames = []
    decode = VideoFrameReader.decode

    def track_progress(clip, row, with_neighbors):
        for frame in decode(clip, row, with_neighbors):
            frames.append((clip.episode, frame[0]))
            yield frame

    monkeypatch.setattr(VideoFrameReader, "decode", track_progress)
    return frames


def images(data, order=range(37)):
    return data.samples("train").batch(order).images[0]


def cache_size():
    return sum(path.stat().st_size for path in get_cache_directory().glob("*.frames"))


def test_each_frame_is_decoded_once_and_only_when_needed(open_data, dataset, decoded):
    data = open_data(dataset)
    assert not decoded
    assert data.status() == "cache 0%"
    images(data, [20])
    assert (1, 6) in decoded
    assert len(decoded) <= 6
    first = images(data)
    assert torch.equal(images(later := open_data(dataset)), first)
    assert len(decoded) == len(set(decoded)) == 37
    assert later.status() == ""


def test_changed_video_is_noticed_and_its_old_frames_go(open_data, dataset):
    before = images(open_data(dataset))
    video = next(dataset.rglob("*.mp4"))
    status = video.stat()
    write_video(video, [make_image(4, 20)] * 37)
    os.truncate(video, status.st_size)  # the same size and modification time
    os.utime(video, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = images(open_data(dataset))
    assert torch.equal(after, images(open_data(dataset, cache_gb=0)))
    assert not torch.equal(after, before)
    assert cache_size() == 37 * SLOT


@pytest.mark.parametrize("damage", ["half written", "cut", "deleted"])
def test_corrupt_cache_never_gives_wrong_image(open_data, dataset, damage):
    data = open_data(dataset)
    expected = images(data)
    for path in get_cache_directory().glob("*.frames"):
        if damage == "half written":
            with path.open("rb+") as file:
                file.seek(3 * SLOT + 100)
                file.write(bytes(500))
        elif damage == "cut":
            os.truncate(path, 2 * SLOT + 7)
        else:
            path.unlink()
    assert torch.equal(images(data), expected)


def test_runs_can_fill_one_cache_at_once(open_data, dataset, decoded):
    expected = images(open_data(dataset, cache_gb=0)).numpy()

    def read(seed):
        order = torch.randperm(37, generator=torch.Generator().manual_seed(seed)).tolist()
        assert (images(open_data(dataset), order).numpy() == expected[order]).all()

    runs = [multiprocessing.get_context("fork").Process(target=read, args=(seed,)) for seed in range(4)]
    for action in ("start", "join"):
        for run in runs:
            getattr(run, action)()
    assert [run.exitcode for run in runs] == [0] * 4
    decoded.clear()
    assert (images(open_data(dataset)).numpy() == expected).all()
    assert not decoded


def test_dataset_over_limit_is_cached_in_part(open_data, dataset, decoded):
    data = open_data(dataset, cache_gb=30 * SLOT / 1e9)
    first = images(data)
    decoded.clear()
    assert torch.equal(images(data), first)
    assert cache_size() == 25 * SLOT
    assert decoded == [(2, frame) for frame in range(12)]


def test_least_recently_used_dataset_makes_room(open_data, dataset, tmp_path, decoded):
    limit = {"cache_gb": 74.5 * SLOT / 1e9}
    second = shutil.copytree(dataset, tmp_path / "second")
    third = write_dataset(tmp_path / "third")
    for root in (dataset, second, dataset, third):
        images(open_data(root, **limit))
    decoded.clear()
    images(open_data(dataset, **limit))
    assert not decoded
    assert cache_size() == 74 * SLOT


def test_training_does_not_need_writable_cache(open_data, dataset, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert len(images(open_data(dataset))) == 37
    assert "XDG_CACHE_HOME" in capsys.readouterr().err


@pytest.mark.parametrize("is_faulty", [False, True])
def test_device_cache_gives_the_loaders_images_or_is_not_adopted(open_data, dataset, monkeypatch, is_faulty):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**9, 10**9))
    if is_faulty:
        monkeypatch.setattr(DeviceFrameCache, "_write", lambda cache, batch: cache.images[0].zero_())
    samples = open_data(dataset).samples("train")
    (expected,) = samples.batch(range(len(samples))).images
    cache = DeviceFrameCache(len(samples), None)
    samples.is_resident = cache.is_resident
    rng = np.random.default_rng(0)
    for _ in range(80):
        batch = samples.batch(rng.permutation(len(samples))[:4])
        assert torch.equal(cache.complete_batch(batch, batch.index).images[0], expected[batch.index])
    assert bool(batch.images) == is_faulty
