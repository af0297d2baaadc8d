"""Choosing the episodes to hold out."""

import math
from collections import defaultdict
from collections.abc import Collection
from fractions import Fraction

from rehearse.core.formatting import format_truncated_list
from rehearse.datamodules.lerobot.recordings import Episode
from rehearse.datamodules.lerobot.selection import require_episodes
from rehearse.errors import UserError
from rehearse.storage.lineage import Lineage


def is_trained(episode: Episode, lineage: Lineage) -> bool:
    return bool(lineage.is_trained(episode.lineage_digests).any())


def is_scheduled(index: int, fraction: float) -> bool:
    """Return whether an episode index is held out: 1, 11, 21 and so on for a fraction of 0.1.

    The answer depends on the index alone, so appending or excluding episodes moves no other across the split.
    """
    exact_fraction = Fraction(str(fraction))
    return index > 0 and math.ceil(index * exact_fraction) > math.ceil((index - 1) * exact_fraction)


def select_held_out(episodes: list[Episode], lineage: Lineage, fraction: float, flagged: Collection[int]) -> set[int]:
    """Return the indices to hold out. Copies of a recording stay together, and at least one recording is trained on.

    Args:
        episodes: In index order.
        lineage: That of the parent. What it trained on is never held out, and what it held out stays held out.
        fraction: The fraction of the other episodes to hold out.
        flagged: Episodes with faults, which would distort the validation.
    """
    groups: dict[int, list[Episode]] = defaultdict(list)
    for episode in episodes:
        groups[episode.digest].append(episode)
    unseen_groups = [group for group in groups.values() if not any(is_trained(episode, lineage) for episode in group)]
    if not fraction or len(groups) < 2:
        return set()

    selected = []
    clean_groups = []
    owed_count = 0  # scheduled groups that were flagged; the next clean groups replace them
    for group in unseen_groups:
        first = group[0]
        if lineage.is_held_out(first.lineage_digests).any():
            selected.append(group)
            continue
        owed_count += is_scheduled(first.table.index, fraction)
        if not any(episode.index in flagged for episode in group):
            clean_groups.append(group)
            if owed_count:
                selected.append(group)
                owed_count -= 1
    selected = (selected or clean_groups[-1:])[: len(groups) - 1]
    return {episode.index for group in selected for episode in group}


def expand_requested(episodes: list[Episode], lineage: Lineage, requested: set[int]) -> set[int]:
    """Return `--data.val_episodes` with their copies."""
    require_episodes(requested, [episode.index for episode in episodes], "--data.val_episodes")
    if trained := [e.index for e in episodes if e.index in requested and is_trained(e, lineage)]:
        raise UserError(
            f"--data.val_episodes has {format_truncated_list(trained)}, which the checkpoint was trained on. Choose "
            "other episodes, or leave the flag out."
        )
    digests = {episode.digest for episode in episodes if episode.index in requested}
    indices = {episode.index for episode in episodes if episode.digest in digests}
    if len(indices) == len(episodes):
        raise UserError("--data.val_episodes holds out every episode or a copy of it. Leave some to train on.")
    return indices
