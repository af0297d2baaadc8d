"""Checks of actions, states and timestamps, which need no decoding.

Each compares an episode with the median episode or with the joints' ranges, so none has a limit in fixed units.
Shapes: E episodes, J joints.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rehearse.core.console import print_warning
from rehearse.datamodules.lerobot.features import ACTION, STATE
from rehearse.datamodules.lerobot.inspection.findings import EpisodeFindings, Finding, find_faulty_episodes
from rehearse.datamodules.lerobot.recordings import Episode, Recordings
from rehearse.datamodules.lerobot.selection import estimate_motion_threshold, format_episode_list

type Values = NDArray[np.floating]
type IndexedFindings = Iterator[tuple[Episode, Finding]]

MIN_FRAME_COUNT = 20
MIN_EPISODE_COUNT = 3  # fewer have no majority to compare with
MIN_EPISODE_COUNT_FOR_SPREAD = 8
MAX_REFERENCE_EPISODES = 128  # enough to estimate ranges and noise
MAD_TO_STD = 1.4826
MAX_LENGTH_RATIO = 3


def check_vectors(recordings: Recordings) -> EpisodeFindings:
    findings: EpisodeFindings = defaultdict(list)
    usable = []
    for episode in recordings.episodes:
        bad_rows = np.flatnonzero(~np.isfinite(np.hstack(list(episode.arrays.values()))).all(1))
        if len(bad_rows):
            message = f"{len(bad_rows)} frames have NaN or infinite values, from frame {bad_rows[0]}."
            findings[episode.index].append(
                Finding("non_finite", "error", message, range(bad_rows[0], bad_rows[-1] + 1))
            )
        elif len(episode) >= MIN_FRAME_COUNT:
            usable.append(episode)

    checks = [_find_time_gaps(recordings), _find_odd_lengths(recordings), _find_duplicates(recordings)]
    if len(usable) >= MIN_EPISODE_COUNT:
        checks.append(MotionChecker(usable, recordings).run_checks())
    for check in checks:
        for episode, finding in check:
            findings[episode.index].append(finding)
    return findings


def warn_about_episodes(recordings: Recordings) -> set[int]:
    """Print one warning about the episodes with errors, and return their indices. Copies are handled by the split."""
    findings = {
        index: [entry for entry in entries if entry.check != "duplicate"]
        for index, entries in check_vectors(recordings).items()
    }
    if indices := find_faulty_episodes(findings):
        checks = sorted({entry.check for index in indices for entry in findings[index] if entry.severity == "error"})
        print_warning(
            f"Some episodes look faulty ({', '.join(checks)}), and stay in training. `rehearse inspect` shows why, and "
            f"--data.exclude_episodes {format_episode_list(indices)} leaves them out."
        )
    return set(indices)


def _find_time_gaps(recordings: Recordings) -> IndexedFindings:
    for episode in recordings.episodes:
        intervals = np.diff(episode.table.timestamps)
        errors = np.nan_to_num(np.abs(intervals * recordings.fps - 1))  # in frames
        if len(errors) and errors.max() > 0.75:
            frame = int(errors.argmax())
            message = f"{intervals[frame]:.3g} s pass after frame {frame}, instead of {1 / recordings.fps:.3g} s."
            is_long = errors[frame] > max(2.5, 0.25 * recordings.fps)
            yield episode, Finding("time_gap", "error" if is_long else "warning", message, range(frame, frame + 2))


def _find_odd_lengths(recordings: Recordings) -> IndexedFindings:
    if len(recordings.episodes) < MIN_EPISODE_COUNT:
        return
    median_length = np.median([len(episode) for episode in recordings.episodes])
    for episode in recordings.episodes:
        ratio = len(episode) / median_length
        if not 1 / MAX_LENGTH_RATIO <= ratio <= MAX_LENGTH_RATIO:
            message = f"It has {len(episode)} frames, and the median episode has {median_length:.0f}."
            yield episode, Finding("odd_length", "error" if ratio < 1 else "warning", message)


def _find_duplicates(recordings: Recordings) -> IndexedFindings:
    first_indices: dict[int, int] = {}
    for episode in recordings.episodes:
        first_index = first_indices.setdefault(episode.digest, episode.index)
        if first_index != episode.index:
            yield episode, Finding("duplicate", "error", f"It has the same actions as episode {first_index}.")


class MotionChecker:
    """The checks that compare an episode's motion with the other episodes'.

    Attributes:
        ranges: For each feature, the (J,) spread of the values, from the 1st to the 99th percentile.
        tracking_joints: The columns in which the state follows the action.
    """

    def __init__(self, episodes: list[Episode], recordings: Recordings) -> None:
        self.episodes = episodes
        self.fps = recordings.fps
        self.features = recordings.features
        self.reference_episodes = episodes[:: math.ceil(len(episodes) / MAX_REFERENCE_EPISODES)]
        values = {
            name: np.concatenate([episode.arrays[name] for episode in self.reference_episodes])
            for name in (ACTION, STATE)
            if name in self.features
        }
        self.ranges = {name: np.ptp(np.percentile(x, [1, 99], axis=0), axis=0) for name, x in values.items()}
        self.tracking_joints = np.array([], int)
        if STATE in values and values[STATE].shape == values[ACTION].shape:
            errors = np.median(np.abs(values[ACTION] - values[STATE]), axis=0)
            self.tracking_joints = np.flatnonzero(errors < 0.2 * self.ranges[ACTION])

    def run_checks(self) -> IndexedFindings:
        yield from self._find_discontinuities()
        yield from self._find_idle_stretches()
        for name in self.ranges:
            yield from self._find_stuck_joints(name)
        if len(self.tracking_joints):
            yield from self._find_offsets()
            yield from self._find_lags()

    def _find_discontinuities(self) -> IndexedFindings:
        """A spike leaves the path for one frame. A jump is one step that is far larger than both of its neighbors."""
        scores = [_score_discontinuities(episode.arrays[ACTION]) for episode in self.episodes]
        peaks = np.stack([score.max(1) for score in scores])  # (E, 2, J)
        limits = np.maximum(4 * np.median(peaks, 0), 0.22 * self.ranges[ACTION])
        # A joint that switches between two values, such as a gripper, may do so in only a few episodes.
        actions = np.concatenate([episode.arrays[ACTION] for episode in self.episodes])
        is_binary = ((actions == actions.min(0)) | (actions == actions.max(0))).all(0)
        limits[1, is_binary] = np.inf
        ratios = peaks / np.maximum(limits, 1e-30)
        for episode, score, ratio in zip(self.episodes, scores, ratios, strict=True):
            if ratio.max() > 1:
                kind = 0 if ratio[0].max() > 1 else 1
                joint = int(ratio[kind].argmax())
                frame = int(score[kind, :, joint].argmax())
                noun = ("spike", "jump")[kind]
                message = (
                    f"{self._get_name(ACTION, joint)} has a {noun} of {score[kind, frame, joint]:.3g} at frame {frame}."
                )
                yield episode, Finding(f"action_{noun}", "error", message, range(frame, frame + 1), (ACTION, joint))

    def _find_idle_stretches(self) -> IndexedFindings:
        threshold = estimate_motion_threshold([episode.arrays[ACTION] for episode in self.reference_episodes])
        runs = []
        for episode in self.episodes:
            steps = np.abs(np.diff(episode.arrays[ACTION], axis=0))
            is_idle = (steps <= 0.1 * threshold).all(1, keepdims=True)
            runs.append(_find_longest_runs(is_idle)[0])
        limit = max(2 * self.fps, 3 * float(np.median([len(run) for run in runs])))
        for episode, run in zip(self.episodes, runs, strict=True):
            if len(run) > limit:
                message = f"Nothing moves for {len(run) / self.fps:.1f} s from frame {run.start}."
                if run.start == 0 or run.stop >= len(episode) - 1:
                    message += " --data.trim_idle true drops that."
                yield episode, Finding("idle", "warning", message, run)

    def _find_stuck_joints(self, name: str) -> IndexedFindings:
        """A value is stuck if it repeats exactly, for unusually long, while it should be moving."""
        runs = [_find_longest_runs(np.diff(episode.arrays[name], axis=0) == 0) for episode in self.episodes]
        lengths = np.array([[len(run) for run in episode_runs] for episode_runs in runs])
        limits = np.maximum(self.fps, 3 * np.median(lengths, 0))
        other_name = STATE if name == ACTION else ACTION
        for episode, episode_runs, episode_lengths in zip(self.episodes, runs, lengths, strict=True):
            for joint in np.flatnonzero(episode_lengths > limits).tolist():
                run = episode_runs[joint]
                is_certain = False
                if joint in self.tracking_joints:
                    # The second half, since the state still settles after the action has stopped.
                    other_values = episode.arrays[other_name][run.start + len(run) // 2 : run.stop, joint]
                    error = np.abs(other_values - episode.arrays[name][run.start, joint]).max()
                    is_certain = min(error, 2 * np.ptp(other_values)) > 0.1 * self.ranges[other_name][joint]
                if is_certain or (name == STATE and len(run) > 0.3 * len(episode)):
                    message = (
                        f"{self._get_name(name, joint)} keeps exactly one value for {len(run) / self.fps:.1f} s from "
                        f"frame {run.start}."
                    )
                    yield episode, Finding("stuck", "error" if is_certain else "warning", message, run, (name, joint))

    def _find_offsets(self) -> IndexedFindings:
        joints = self.tracking_joints
        offsets = np.stack([np.median(e.arrays[ACTION] - e.arrays[STATE], 0)[joints] for e in self.episodes])
        deviations = offsets - np.median(offsets, 0)
        # Static friction leaves a resting joint with an offset as large as its own range, so the floor is the range of
        # the more mobile joints.
        ranges = np.median([np.ptp(episode.arrays[ACTION][:, joints], axis=0) for episode in self.episodes], 0)
        limits = 0.08 * np.maximum(ranges, np.percentile(ranges, 75))
        if len(self.episodes) >= MIN_EPISODE_COUNT_FOR_SPREAD:
            limits = np.maximum(limits, 6 * MAD_TO_STD * np.median(np.abs(deviations), 0))
        for episode, deviation in zip(self.episodes, deviations, strict=True):
            column = int((np.abs(deviation) / limits).argmax())
            if abs(deviation[column]) > limits[column]:
                joint = int(joints[column])
                message = (
                    f"{self._get_name(ACTION, joint)} is offset from the state by {deviation[column]:.3g} more than in "
                    "other episodes. Was the arm recalibrated?"
                )
                yield episode, Finding("offset", "error", message, joint=(ACTION, joint))

    def _find_lags(self) -> IndexedFindings:
        lags = np.array([self._estimate_lag(episode) for episode in self.episodes])
        usual_lag = np.median(lags)
        limit = max(1.5, 0.08 * self.fps, 5 * MAD_TO_STD * float(np.median(np.abs(lags - usual_lag))))
        for episode, lag in zip(self.episodes, lags, strict=True):
            if abs(lag - usual_lag) > limit:
                message = f"The state follows the action by {lag} frames, and by {usual_lag:g} in other episodes."
                yield episode, Finding("lag", "error", message)

    def _estimate_lag(self, episode: Episode) -> int:
        """Return the delay in frames that maximizes the cross-correlation of the action's and the state's velocity."""
        size = 2 * len(episode)
        spectra = []
        for name in (STATE, ACTION):
            velocities = np.diff(episode.arrays[name][:, self.tracking_joints], axis=0)
            spectra.append(np.fft.rfft(velocities / self.ranges[ACTION][self.tracking_joints], size, axis=0))
        correlation = np.fft.irfft((spectra[0] * spectra[1].conj()).sum(1), size)
        max_lag = min(round(2 * self.fps), len(episode) // 2)
        lags = np.arange(-max_lag, max_lag + 1)
        return int(lags[correlation[lags].argmax()])

    def _get_name(self, feature: str, joint: int) -> str:
        return f"The {'action' if feature == ACTION else 'state'} of {self.features[feature]['names'][joint]}"


def _score_discontinuities(values: Values) -> Values:
    """Map (frames, J) values to the (2, frames, J) sizes of spikes and of jumps."""
    steps = np.pad(np.diff(values, axis=0), ((2, 1), (0, 0)), "edge")
    previous, incoming, outgoing = steps[:-2], steps[1:-1], steps[2:]
    spikes = np.minimum(np.abs(incoming), np.abs(outgoing)) * (np.sign(incoming) != np.sign(outgoing))
    jumps = np.abs(incoming) - np.maximum(np.abs(previous), np.abs(outgoing))
    # The first and the last step have only one neighbor.
    jumps[1] = np.abs(incoming[1]) - np.abs(outgoing[1])
    jumps[-1] = np.abs(incoming[-1]) - np.abs(previous[-1])
    return np.stack([spikes, jumps.clip(min=0)])


def _find_longest_runs(mask: NDArray[np.bool_]) -> list[range]:
    """Return the longest run of true rows in each column."""
    counts = mask.cumsum(0)
    run_lengths = counts - np.maximum.accumulate(np.where(mask, 0, counts), axis=0)
    stops = run_lengths.argmax(0) + 1
    return [
        range(stop - length, stop) for stop, length in zip(stops.tolist(), run_lengths.max(0).tolist(), strict=True)
    ]
