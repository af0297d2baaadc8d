"""Identifying frames and labels by content, wherever they are stored and whatever they are named."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from rehearse.core.files import atomic_write, get_file_version
from rehearse.datamodules.lanes.layouts import Video
from rehearse.errors import UserError
from rehearse.storage.lineage import Digests, compute_digest

IMAGE_TAIL_BYTES = 4096  # with the file's size, the end of a compressed image identifies it
MIN_CACHED_FILE_COUNT = 1000


def compute_frame_digests(videos: list[Video]) -> list[Digests]:
    """Return the digests of each video's images."""
    paths = [dataset.get_image_path(name) for dataset, names in videos for name in names]
    offsets = np.cumsum([len(video.frames) for video in videos], dtype=int)
    return np.split(_compute_file_digests(paths, IMAGE_TAIL_BYTES), offsets)[:-1]


def compute_label_digests(videos: list[Video]) -> Digests:
    paths = dict.fromkeys(dataset.get_label_path(name) for dataset, names in videos for name in names)
    return _compute_file_digests(list(paths), None)


def require_files(videos: list[Video]) -> None:
    """Report a missing file now, not hours into the first epoch."""
    missing = [
        path
        for dataset, names in videos
        for name in names
        for path in (dataset.get_image_path(name), dataset.get_label_path(name))
        if not path.is_file()
    ]
    if missing:
        others = f", as are {len(missing) - 1} more files" if len(missing) > 1 else ""
        raise UserError(f"{missing[0]} is missing{others}. Restore it, or remove it from the dataset's list.")


def _compute_file_digests(paths: list[Path], tail_bytes: int | None) -> Digests:
    """A large set of files is read once. Its digests are cached until any file's size or timestamps change."""

    def hash_file(path: Path) -> int:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, size - (tail_bytes or size)))
            return compute_digest(size.to_bytes(8) + file.read())

    if len(paths) < MIN_CACHED_FILE_COUNT:
        return np.fromiter(map(hash_file, paths), np.int64)
    key = compute_digest(repr([(str(path), get_file_version(path)) for path in paths]).encode())
    cache_path = user_cache_path("rehearse") / "digests" / f"{key:016x}"
    if cache_path.exists():
        return np.fromfile(cache_path, np.int64)
    with ThreadPoolExecutor() as pool:
        digests = np.fromiter(pool.map(hash_file, paths), np.int64)
    with suppress(OSError):  # the cache may be read-only, or another rank may be writing the same entry
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(cache_path) as temporary_path:
            digests.tofile(temporary_path)
    return digests
