"""Choosing the scenes to hold out, where a dataset has no validation split of its own."""

from collections import defaultdict

import numpy as np

from rehearse.datamodules.lanes.digests import compute_frame_digests
from rehearse.datamodules.lanes.layouts import Video
from rehearse.storage.lineage import Digests, Lineage

DIGEST_RANGE = 2**63


def select_held_out_scenes(videos: list[Video], lineage: Lineage, fraction: float) -> set[str]:
    """A scene's side depends on its first frame's digest alone, so added data moves no other scene.

    What `lineage` was trained on is never held out, and what it held out stays held out. Copies stay together.
    """
    parts: dict[str, list[Digests]] = defaultdict(list)
    for video, digests in zip(videos, compute_frame_digests(videos), strict=True):
        parts[video.scene].append(digests)
    scenes = {scene: np.concatenate(digests) for scene, digests in parts.items()}
    keys = {scene: int(digests[0]) for scene, digests in scenes.items() if not lineage.is_trained(digests).any()}

    held_out = {scene for scene in keys if lineage.is_held_out(scenes[scene]).any()}
    held_out |= {scene for scene, key in keys.items() if key < fraction * DIGEST_RANGE}
    if not held_out and keys and round(len(scenes) * fraction):
        held_out = {scene for scene, key in keys.items() if key == min(keys.values())}
    if len(held_out) == len(scenes):
        held_out = {scene for scene, key in keys.items() if key < max(keys.values())}
    return held_out


def select_format_1_scenes(videos: list[Video], fraction: float) -> set[str]:
    """Return the scenes that a run of checkpoint format 1 held out."""
    scenes = sorted({video.scene for video in videos})
    count = min(len(scenes) - 1, round(len(scenes) * fraction))
    return {scenes[index] for index in np.random.default_rng(0).permutation(len(scenes))[:count]}
