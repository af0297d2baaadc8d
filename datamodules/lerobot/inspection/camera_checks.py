"""Checks for black, frozen and blurred cameras, on a few evenly spaced frames of each episode."""

import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rehearse.core.console import track_progress
from rehearse.datamodules.lerobot.features import ACTION, get_camera_names
from rehearse.datamodules.lerobot.frame_reader import FrameReader
from rehearse.datamodules.lerobot.inspection.findings import EpisodeFindings, Finding
from rehearse.datamodules.lerobot.recordings import Episode, Recordings
from rehearse.errors import UserError

SAMPLE_COUNT = 8
ANALYSIS_HEIGHT = 240
THUMBNAIL_HEIGHT = 64
MAX_THREAD_COUNT = 8
BLACK_LEVEL = 12  # of 255
COMPRESSION_NOISE_LEVEL = 3


class CameraSample(NamedTuple):
    """Statistics of N frames of one camera in one episode.

    Attributes:
        frames: (N,) their indices.
        brightness: (N,) the 90th percentile of the gray level.
        sharpness: (N,) the Laplacian's standard deviation over the image's own.
        changes: (N - 1,) the largest change of a thumbnail's gray level between consecutive samples.
        strip: The thumbnails side by side, as a JPEG.
    """

    frames: NDArray[np.int64]
    brightness: NDArray[np.float64]
    sharpness: NDArray[np.float64]
    changes: NDArray[np.float64]
    strip: bytes


type CameraSamples = dict[str, dict[int, CameraSample]]  # by camera name and episode index


def check_cameras(recordings: Recordings) -> tuple[EpisodeFindings, CameraSamples]:
    findings: EpisodeFindings = defaultdict(list)
    samples: CameraSamples = defaultdict(dict)
    names = get_camera_names(recordings.features)
    jobs = [
        (name, episode, episode.cameras[i].source) for i, name in enumerate(names) for episode in recordings.episodes
    ]
    cv2.setNumThreads(0)
    thread_count = min(MAX_THREAD_COUNT, os.cpu_count() or 1)
    with ThreadPoolExecutor(thread_count) as pool, track_progress("Checking cameras", len(jobs)) as advance:
        results = pool.map(_sample_camera, [reader for _, _, reader in jobs])
        for (name, episode, reader), result in zip(jobs, results, strict=True):
            if isinstance(result, UserError):
                findings[episode.index].append(Finding("unreadable", "error", str(result)))
            else:
                samples[name][episode.index] = result
            for description, count in reader.mismatches.items():
                findings[episode.index].append(Finding("frame_mismatch", "warning", f"{name}: {count} {description}."))
            advance(1)

    for name, camera_samples in samples.items():
        episodes = [episode for episode in recordings.episodes if episode.index in camera_samples]
        for index, finding in _compare_samples(name, episodes, camera_samples):
            findings[index].append(finding)
    return findings, samples


def _sample_camera(reader: FrameReader) -> CameraSample | UserError:
    usable_frames = np.flatnonzero(reader.has_image)
    frames = usable_frames[np.unique(np.linspace(0, len(usable_frames) - 1, SAMPLE_COUNT).astype(int))]
    height, width = reader.shape[:2]
    thumbnail_size = (max(1, THUMBNAIL_HEIGHT * width // height), THUMBNAIL_HEIGHT)
    reduction = max(1, height // ANALYSIS_HEIGHT)
    thumbnails = []
    sharpness = []
    for frame in frames.tolist():
        try:
            ((_, image),) = reader.decode(frame, with_neighbors=False)
        except UserError as error:
            return error
        reduced = cv2.resize(image, None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA)
        gray = cv2.cvtColor(reduced, cv2.COLOR_RGB2GRAY)
        edge_strength = cv2.meanStdDev(cv2.Laplacian(gray, cv2.CV_16S))[1].item()
        sharpness.append(edge_strength / (cv2.meanStdDev(gray)[1].item() + 1))
        thumbnails.append(cv2.resize(reduced, thumbnail_size, interpolation=cv2.INTER_AREA))
    levels = np.stack([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in thumbnails]).astype(np.int16)
    _, strip = cv2.imencode(".jpg", np.hstack(thumbnails)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 70])
    changes = np.abs(np.diff(levels, axis=0)).max((1, 2)).astype(float)
    return CameraSample(frames, np.percentile(levels, 90, axis=(1, 2)), np.array(sharpness), changes, strip.tobytes())


def _compare_samples(
    name: str, episodes: list[Episode], samples: dict[int, CameraSample]
) -> Iterator[tuple[int, Finding]]:
    """A frame counts as frozen only if the robot moved meanwhile."""
    usual_brightness = np.median(np.concatenate([sample.brightness for sample in samples.values()]))
    usual_sharpness = np.median(np.concatenate([sample.sharpness for sample in samples.values()]))
    all_changes = np.concatenate([sample.changes for sample in samples.values()])
    usual_change = np.median(all_changes) if len(all_changes) else 0
    actions = np.nan_to_num(np.concatenate([episode.arrays[ACTION] for episode in episodes]))
    action_ranges = np.ptp(np.percentile(actions, [1, 99], axis=0), axis=0) + 1e-12
    motions = {
        e.index: np.abs(np.diff(e.arrays[ACTION][samples[e.index].frames] / action_ranges, axis=0)).mean(1)
        for e in episodes
    }
    all_motions = np.nan_to_num(np.concatenate(list(motions.values())))
    usual_motion = np.median(all_motions) if len(all_motions) else 0

    for index, sample in samples.items():
        is_black = sample.brightness < max(BLACK_LEVEL, 0.2 * usual_brightness)
        is_frozen = sample.changes <= max(COMPRESSION_NOISE_LEVEL, 0.15 * usual_change)
        is_blurred = sample.sharpness < 0.6 * usual_sharpness
        if is_black.any():
            yield index, _make_finding("black", name, sample.frames[is_black], len(sample.frames))
        elif motions[index][is_frozen].sum() > usual_motion > 0:
            is_repeated = np.r_[is_frozen, False] | np.r_[False, is_frozen]
            yield index, _make_finding("frozen", name, sample.frames[is_repeated], len(sample.frames))
        elif is_blurred.sum() >= 2:
            yield index, _make_finding("blurred", name, sample.frames[is_blurred], len(sample.frames))


def _make_finding(fault: str, camera: str, frames: NDArray[np.int64], sample_count: int) -> Finding:
    message = f"{camera} is {fault} in {len(frames)} of {sample_count} sampled frames, from frame {frames[0]}."
    severity: Literal["error", "warning"] = "error" if len(frames) > 1 else "warning"
    return Finding(f"{fault}_camera", severity, message, range(frames[0], frames[-1] + 1))
