"""Decoded and reduced frames, kept on disk so that each is decoded once.

An episode's camera has one sparse file with a slot for each frame: its pixels, then their checksum. A slot is valid
only if the two agree. So a kill, a full disk or another run writing the same slot can cost a decode but never gives a
wrong image, and reading needs no lock. Slots are filled as training asks for them.
"""

import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from platformdirs import user_cache_path
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from rehearse.core.console import print_warning
from rehearse.core.images import RGBImage
from rehearse.datamodules.lerobot.frame_reader import FrameReader
from rehearse.datamodules.lerobot.image_reduction import ImageReduction
from rehearse.datamodules.lerobot.metadata import EXCLUSION_HINT
from rehearse.errors import UserError

CHECKSUM_BYTES = 8
BLOCK_BYTES = 512  # the unit of `st_blocks`


def get_cache_directory() -> Path:
    return user_cache_path("rehearse") / "frames"


class CachedFrameReader:
    """Reads reduced frames through a cache file, once `reserve_cache` has assigned `path`."""

    def __init__(self, source: FrameReader, reduction: ImageReduction) -> None:
        self.source = source
        self.reduction = reduction
        self.shape = reduction.get_output_shape(source.shape)
        self.slot_bytes = math.prod(self.shape) + CHECKSUM_BYTES
        self.file_bytes = len(source) * self.slot_bytes
        identity = source.name if reduction.is_identity else f"{source.name} {reduction}"
        self.stem = xxh3_64_hexdigest(os.fsencode(identity))
        self.filename = f"{self.stem}-{xxh3_64_hexdigest(f'{source.version} {self.file_bytes}'.encode())}.frames"
        self.path: Path | None = None

    def read(self, row: int, out: RGBImage) -> None:
        """Write a row's image into the contiguous array `out`."""
        try:
            descriptor = os.open(self.path, os.O_RDWR) if self.path else None
        except OSError:  # another run evicted the file
            descriptor = None
        if descriptor is None:
            return self._decode(row, out, None)
        try:
            checksum = bytearray(CHECKSUM_BYTES)
            os.preadv(descriptor, [out.data, checksum], row * self.slot_bytes)
            if checksum != xxh3_64_digest(out.data, row):
                self._decode(row, out, descriptor)
        finally:
            os.close(descriptor)

    def _decode(self, row: int, out: RGBImage, descriptor: int | None) -> None:
        for decoded_row, image in self.source.decode(row, with_neighbors=descriptor is not None):
            if image.shape != self.source.shape:
                raise UserError(
                    f"{self.source.path} has an image of {image.shape[0]}x{image.shape[1]} where the others are "
                    f"{self.source.shape[0]}x{self.source.shape[1]}. {EXCLUSION_HINT}"
                )
            if not self.reduction.is_identity:
                image = self.reduction.apply(torch.from_numpy(np.require(image, requirements="W"))[None])[0].numpy()
            if decoded_row == row:
                out[:] = image
            if descriptor is not None:
                pixels = np.ascontiguousarray(image).data
                with suppress(OSError):  # a full disk
                    os.pwritev(descriptor, [pixels, xxh3_64_digest(pixels, decoded_row)], decoded_row * self.slot_bytes)


def reserve_cache(readers: Sequence[CachedFrameReader], limit_bytes: float) -> None:
    """Give files to as many readers as fit, in order, and evict the least recently used files of other datasets."""
    if not readers or not limit_bytes:
        return
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".lock"):
            _assign_files(directory, readers, limit_bytes)
    except OSError as error:
        print_warning(
            f"Frames are not cached, as {directory} cannot be written ({error.strerror}). Set XDG_CACHE_HOME."
        )


def _assign_files(directory: Path, readers: Sequence[CachedFrameReader], limit_bytes: float) -> None:
    existing = {path: path.stat() for path in directory.glob("*.frames")}
    used_bytes = sum(status.st_blocks * BLOCK_BYTES for status in existing.values())
    # Checkpoints may share the disk, so the cache never takes more than half of what it could.
    available_bytes = min(limit_bytes, (shutil.disk_usage(directory).free + used_bytes) / 2)
    assigned = {}
    for reader in readers:
        if reader.file_bytes <= available_bytes:
            assigned[reader] = directory / reader.filename
            available_bytes -= reader.file_bytes

    stems = {reader.stem for reader in readers}
    for path in sorted(existing.keys() - assigned.values(), key=lambda path: -existing[path].st_mtime):
        is_outdated = path.name.partition("-")[0] in stems
        if is_outdated or existing[path].st_size > available_bytes:
            path.unlink()
        else:
            available_bytes -= existing[path].st_size
    for reader, path in assigned.items():
        path.touch()
        os.truncate(path, reader.file_bytes)
        reader.path = path


def get_filled_fraction(readers: Sequence[CachedFrameReader]) -> float:
    """Estimate how much of the reserved space holds frames. Workers fill it, so only the file system knows."""
    reserved_bytes = 0
    filled_bytes = 0
    for reader in readers:
        if reader.path:
            reserved_bytes += reader.file_bytes
            with suppress(OSError):
                filled_bytes += min(reader.file_bytes, reader.path.stat().st_blocks * BLOCK_BYTES)
    return filled_bytes / reserved_bytes if reserved_bytes else 1.0
