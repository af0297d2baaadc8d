"""An episode's frames in a video file."""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest

from rehearse.core.files import get_file_version
from rehearse.core.images import RGBImage
from rehearse.datamodules.lerobot.episodes import EpisodeTable
from rehearse.datamodules.lerobot.frame_matching import MISSING, FrameMismatch, match_rows_to_frames
from rehearse.datamodules.lerobot.metadata import VideoSpan, require_real_file
from rehearse.errors import UserError

type Backend = Literal["pyav", "torchcodec"]

MAX_NEIGHBOR_DISTANCE = 256
RECOVERY_HINT = "Copy the file again, or leave the episode out with --data.exclude_episodes."


def require_backend(backend: Backend) -> None:
    if backend == "torchcodec":
        try:
            import torchcodec.decoders  # noqa: F401
        except (ImportError, OSError, RuntimeError) as error:
            raise UserError(
                "torchcodec cannot load FFmpeg. Install the ffmpeg package (`sudo apt install ffmpeg`), or use "
                "--data.video_backend pyav, which includes its own."
            ) from error


class VideoFrameReader:
    """A `FrameReader` for a span of a video. Construction matches rows to frames without decoding any."""

    def __init__(self, span: VideoSpan, table: EpisodeTable, fps: float, backend: Backend) -> None:
        require_real_file(span.path)
        self.path = span.path
        self.episode = table.index
        self.backend = backend
        self.file_version = get_file_version(self.path)
        self.name = f"{self.path.absolute()} {self.episode}"
        with self._open() as container:
            self._read_header(container, span, fps)
            frame_times = self._get_frame_times(container, fps)
            self.frame_count = len(frame_times)
            try:
                self.frame_positions, self.mismatches = match_rows_to_frames(table.timestamps, frame_times, fps)
            except FrameMismatch as error:
                self._require_readable_end(container)
                raise UserError(
                    f"{self.path}, the video of episode {self.episode}, {error}. {RECOVERY_HINT}"
                ) from error
            self.signature = self._hash_edge_packets(container, frame_times[self.frame_positions.max()])
        self.has_image = self.frame_positions != MISSING
        matching = xxh3_64_hexdigest(self.frame_positions.tobytes())
        self.version = f"{self.file_version} {self.start} {self.end} {matching} {backend}"

    def __len__(self) -> int:
        return len(self.frame_positions)

    def decode(self, row: int, with_neighbors: bool) -> Iterator[tuple[int, RGBImage]]:
        """Neighbors are the rows that depend on the same key frame."""
        row_pts, key_frame_indices = self._index
        rows = np.array([row])
        if with_neighbors:
            rows = np.flatnonzero((key_frame_indices == key_frame_indices[row]) & self.has_image)
            rows = rows[abs(rows - row) <= MAX_NEIGHBOR_DISTANCE]
        unique_pts: list[int] = np.unique(row_pts[rows]).tolist()
        decode_frames = self._decode_with_torchcodec if self.backend == "torchcodec" else self._decode_with_pyav
        for pts, image in zip(unique_pts, decode_frames(unique_pts), strict=True):
            for matching_row in rows[row_pts[rows] == pts].tolist():
                yield matching_row, image

    def _read_header(self, container: InputContainer, span: VideoSpan, fps: float) -> None:
        stream = container.streams.video[0]
        self.shape = (stream.height, stream.width, 3)
        self.time_base = float(stream.time_base or 1)
        self.origin = (stream.start_time or 0) * self.time_base
        if stream.duration:
            self.duration = stream.duration * self.time_base
        else:
            self.duration = (container.duration or 0) / av.time_base
        self.start = self.origin + span.start
        self.end = self.origin + min(self.duration, self.duration if span.end is None else span.end)
        self.is_whole_file = span.end is None
        self.average_period = 1 / float(stream.average_rate or stream.guessed_rate or fps)
        self.margin = min(1 / fps, self.average_period) / 2  # absorbs rounding at the edges of the span

    def _get_frame_times(self, container: InputContainer, fps: float) -> NDArray[np.float64]:
        """Return the span's frame times, from its start. Packets are read only if the header shows an irregularity."""
        header_count = container.streams.video[0].frames
        if header_count and abs(header_count - self.duration * fps) < 0.5:
            first, stop = (math.ceil((time - self.origin - self.margin) * fps) for time in (self.start, self.end))
            return self.origin + np.arange(first, stop) / fps - self.start
        return self._read_packet_pts(container)[0] * self.time_base - self.start

    def _read_packet_pts(self, container: InputContainer) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the sorted presentation timestamps of the span's frames, and those of its key frames."""
        stream = container.streams.video[0]
        first_pts = (self.start - self.margin) / self.time_base
        stop_pts = math.inf if self.is_whole_file else (self.end - self.margin) / self.time_base
        frame_pts = []
        key_frame_pts = []
        container.seek(round(self.start / self.time_base), stream=stream)
        for packet in container.demux(stream):
            if packet.pts is None or (packet.dts or 0) > stop_pts:
                break
            if first_pts <= packet.pts < stop_pts:
                frame_pts.append(packet.pts)
            if packet.is_keyframe:
                key_frame_pts.append(packet.pts)
        return np.sort(np.array(frame_pts, np.int64)), np.sort(np.array(key_frame_pts, np.int64))

    def _hash_edge_packets(self, container: InputContainer, last_frame_time: float) -> str:
        """This also proves that the file is not truncated. Stored fingerprints depend on the choice of packets."""
        last_time = min(self.start + last_frame_time, self.end - self.average_period)
        return xxh3_64(self._read_packet(container, self.start) + self._read_packet(container, last_time)).hexdigest()

    def _require_readable_end(self, container: InputContainer) -> None:
        """Report a truncated file as such, not as a mismatch."""
        if self.start < self.end:
            self._read_packet(container, self.end - 2 * self.average_period)

    def _read_packet(self, container: InputContainer, time: float) -> bytes:
        stream = container.streams.video[0]
        container.seek(round(time / self.time_base), stream=stream)
        for packet in container.demux(stream):
            if packet.pts is not None and packet.pts * self.time_base > time - self.average_period / 2:
                if not packet.is_corrupt:
                    return bytes(packet)
                break
        raise self._make_error("it ends too soon")

    @cached_property
    def _index(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each row's presentation timestamp, and the index of the key frame that it depends on."""
        with self._open() as container:
            frame_pts, key_frame_pts = self._read_packet_pts(container)
        if len(frame_pts) != self.frame_count:
            raise self._make_error(f"it has {len(frame_pts)} frames where its header says {self.frame_count}")
        row_pts = frame_pts[self.frame_positions]
        return row_pts, np.searchsorted(key_frame_pts, row_pts, side="right")

    def _decode_with_pyav(self, sorted_pts: list[int]) -> Iterator[RGBImage]:
        pending_pts = deque(sorted_pts)
        with self._open() as container:
            stream = container.streams.video[0]
            # With reordered frames, a seek can land on a key frame that is shown after the requested frame.
            for lead_seconds in (0, 1):
                container.seek(pending_pts[0] - round(lead_seconds / self.time_base), stream=stream)
                for frame in container.decode(stream):
                    if frame.pts is None or frame.pts > pending_pts[0]:
                        break
                    if frame.pts == pending_pts[0]:
                        yield frame.to_ndarray(format="rgb24").astype(np.uint8, copy=False)
                        pending_pts.popleft()
                        if not pending_pts:
                            return
        raise self._make_error(f"the frame at {pending_pts[0] * self.time_base:.2f} s does not decode")

    def _decode_with_torchcodec(self, sorted_pts: list[int]) -> Iterator[RGBImage]:
        try:
            decoder = _open_torchcodec(self.path, self.file_version, os.getpid())
            for pts in sorted_pts:
                yield decoder.get_frame_played_at(pts * self.time_base + self.margin / 4).data.numpy()
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._make_error(str(error)) from error

    @contextmanager
    def _open(self) -> Iterator[InputContainer]:
        try:
            container = _open_pyav(self.path, self.file_version, (os.getpid(), threading.get_ident()))
            if not container.streams.video:
                raise self._make_error("it has no video stream")
            yield container
        except av.FFmpegError as error:
            raise self._make_error(error.strerror) from error

    def _make_error(self, reason: str | None) -> UserError:
        return UserError(
            f"{self.path}, the video of episode {self.episode}, is truncated or corrupt ({reason}). {RECOVERY_HINT}"
        )


# A forked worker or another thread must not share an open file, hence `owner` in the cache keys.
@lru_cache(maxsize=16)
def _open_pyav(path: Path, version: str, owner: tuple[int, int]) -> InputContainer:
    container = av.open(path.absolute())
    for stream in container.streams.video:
        stream.codec_context.thread_count = 1  # threads slow down short runs of frames, and do not survive a fork
    return container


@lru_cache(maxsize=8)
def _open_torchcodec(path: Path, version: str, owner: int) -> Any:
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path, dimension_order="NHWC", seek_mode="approximate")
