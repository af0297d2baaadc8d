"""Choosing episodes by index, and frames by motion."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rehearse.core.formatting import format_ranges, format_truncated_list
from rehearse.errors import UserError

type EpisodeList = list[int | str] | int | str  # such as [0, 1], 7 or "0-3,7"

MAX_EPISODE_COUNT = 10_000_000
IDLE_RANGE_FRACTION = 0.01  # of a joint's range over the dataset
IDLE_NOISE_MULTIPLE = 4.0  # of a joint's median second difference


def parse_episode_list(value: EpisodeList | None, flag: str) -> set[int] | None:
    """Return the indices in a list of numbers and inclusive ranges, or None for None."""
    if value is None:
        return None
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    indices: set[int] = set()
    for item in re.sub(r"\s*[-–]\s*", "-", text).strip("[] ").replace(",", " ").split():  # noqa: RUF001
        match = re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", item)
        if not match:
            raise UserError(f"--data.{flag} must be 0 or more, as numbers or ranges such as 0-3,7, but has {item:.50}.")
        first = int(match[1])
        last = int(match[2] or first)
        if not 0 <= last - first < MAX_EPISODE_COUNT - len(indices):
            raise UserError(f"--data.{flag} has {item}. Give rising ranges of under {MAX_EPISODE_COUNT:,} episodes.")
        indices.update(range(first, last + 1))
    return indices


def format_episode_list(indices: Collection[int]) -> str:
    """Return a flag value that `parse_episode_list` reads back. It has no brackets, which a shell would expand."""
    return format_ranges(sorted(indices), ",")


def require_episodes(requested: Collection[int], existing: Collection[int], flag: str) -> None:
    if missing := sorted(set(requested) - set(existing)):
        raise UserError(
            f"Episode {format_truncated_list(missing)} does not exist. Give {flag} some of the {len(existing)} "
            f"episodes, {min(existing, default=0)} to {max(existing, default=0)}."
        )


class EpisodeSelection(NamedTuple):
    """The episodes to read from one dataset, in its own numbering.

    Attributes:
        included: Those that the user asked for. None means every listed episode.
        excluded: Those to leave out.
        unlisted: Those to read although the episode list lacks them, because a checkpoint was trained on them.
    """

    included: set[int] | None = None
    excluded: Collection[int] = ()
    unlisted: Collection[int] = ()

    def accepts(self, index: int) -> bool:
        return index not in self.excluded and (self.included is None or index in self.included)


def estimate_motion_threshold(trajectories: Sequence[NDArray[np.float32]]) -> NDArray[np.float64]:
    """Return, for each joint of some (frames, joints) trajectories, the displacement that counts as motion."""
    low, high = np.percentile(np.concatenate(trajectories), [1, 99], axis=0)
    second_differences = np.concatenate([np.abs(np.diff(values, 2, axis=0)) for values in trajectories])
    noise = np.median(second_differences, axis=0) if len(second_differences) else 0
    return np.maximum(IDLE_RANGE_FRACTION * (high - low), IDLE_NOISE_MULTIPLE * noise)


def find_active_frames(actions: NDArray[np.float32], threshold: NDArray[np.float64]) -> range:
    """Return the frames from the last one at the starting pose to the first one at the final pose.

    An episode that never moves is returned whole.
    """
    away_from_start = np.flatnonzero((np.abs(actions - actions[0]) > threshold).any(1))
    away_from_end = np.flatnonzero((np.abs(actions - actions[-1]) > threshold).any(1))
    if not len(away_from_start) or not len(away_from_end) or away_from_start[0] > away_from_end[-1] + 1:
        return range(len(actions))
    return range(away_from_start[0] - 1, away_from_end[-1] + 2)
