"""Pairing an episode's rows with the frames of its video, from the counts and the timestamps of both."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

MISSING = -1
MAX_MISSING_FRACTION = 0.5
# A video that just ends early may have lost its frames anywhere, which would shift the later ones by this many rows.
MAX_MISSING_TRAILING_ROWS = 3
SLOW_VIDEO_RATIO = 1.25


class FrameMismatch(Exception):
    """The counts and timestamps do not determine a pairing."""


def match_rows_to_frames(
    timestamps: NDArray[np.float64], frame_times: NDArray[np.float64], fps: float
) -> tuple[NDArray[np.int64], Counter[str]]:
    """Return each row's position in `frame_times`, or `MISSING`, and counts of the irregularities.

    Args:
        timestamps: The rows' timestamps, in seconds.
        frame_times: The sorted presentation times of the episode's frames, in seconds from the start of its span.
        fps: The dataset's rate.
    """
    row_count = len(timestamps)
    frame_count = len(frame_times)
    if frame_count == row_count:
        return np.arange(row_count), Counter()

    frame_period = float(np.median(np.diff(frame_times))) if frame_count > 1 else 1 / fps
    video_seconds = frame_times[-1] + frame_period if frame_count else 0.0
    row_times = _get_row_times(timestamps, fps, video_seconds)
    row_seconds = row_times[-1] + 1 / fps
    comparison = f"{frame_count} frames in {video_seconds:.2f} s, for {row_count} rows in {row_seconds:.2f} s"
    if not frame_count:
        raise FrameMismatch(f"is too short: it has {comparison}")

    # A camera may run slower than the dataset, but then both must cover the same time.
    is_slow_video = frame_period > SLOW_VIDEO_RATIO / fps and frame_count < row_count
    if is_slow_video and abs(video_seconds - row_seconds) > frame_period + 0.5 / fps:
        raise FrameMismatch(f"does not match its rows: it has {comparison}")

    positions = np.searchsorted((frame_times[:-1] + frame_times[1:]) / 2, row_times)
    tolerance = frame_period if is_slow_video else 0.55 * max(frame_period, 1 / fps)
    is_missing = np.abs(frame_times[positions] - row_times) > tolerance
    trailing_count = int(np.sum(is_missing & (row_times > frame_times[-1])))
    if trailing_count > min(MAX_MISSING_TRAILING_ROWS, max(1, row_count // 100)):
        raise FrameMismatch(f"is too short: it has {comparison}")
    if is_missing.mean() > MAX_MISSING_FRACTION:
        raise FrameMismatch(f"does not match its rows: it has {comparison}")

    used_count = len(np.unique(positions[~is_missing]))
    mismatches = Counter(
        {
            "rows have no frame in the video, so no sample starts there": int(is_missing.sum()),
            "rows share a frame with a neighbor": int((~is_missing).sum()) - used_count,
            "video frames match no row's timestamp and are unused": frame_count - used_count,
        }
    )
    return np.where(is_missing, MISSING, positions), +mismatches


def _get_row_times(timestamps: NDArray[np.float64], fps: float, video_seconds: float) -> NDArray[np.float64]:
    """Return the rows' times in the video. Timestamps may be absent, unordered, or from a wall clock."""
    nominal_times = np.arange(len(timestamps)) / fps
    if not (np.isfinite(timestamps).all() and np.all(np.diff(timestamps) > 0)):
        return nominal_times
    times = timestamps if 0 <= timestamps[0] < video_seconds else timestamps - timestamps[0]
    is_other_unit = times[-1] > 100 * (nominal_times[-1] + video_seconds)  # milliseconds or nanoseconds
    return nominal_times if is_other_unit else times
