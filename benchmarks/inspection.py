"""The share of planted faults that `inspect` finds in real recordings, and of untouched episodes that it excludes.

Each trial plants one fault, of a random size, into one episode in memory, and runs the checks on the whole dataset.
Camera faults are applied to the decoded frames, so they carry no compression noise of their own.

    python benchmarks/inspection.py --root DATASET [--episodes 0-102 --trials 20]
"""

import argparse
import copy
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np

from rehearse.datamodules.lerobot.features import ACTION, STATE
from rehearse.datamodules.lerobot.inspection.camera_checks import check_cameras
from rehearse.datamodules.lerobot.inspection.findings import find_faulty_episodes
from rehearse.datamodules.lerobot.inspection.vector_checks import check_vectors
from rehearse.datamodules.lerobot.module import LeRobotData
from rehearse.datamodules.lerobot.sources import open_recordings

VECTOR_FAULTS = ("spike", "jump", "idle", "stuck", "gap", "short", "duplicate", "offset", "lag")
CAMERA_FAULTS = ("black", "frozen", "blurred")
MAX_CAMERA_EPISODES = 12


def plant_vector_fault(fault, episode, other_episode, fps, rng):
    """Sizes are relative to the range of a joint from the more mobile half."""
    actions = episode.arrays[ACTION].copy()
    states = episode.arrays[STATE].copy()
    timestamps = episode.table.timestamps.copy()
    ranges = np.ptp(actions, axis=0)
    joint = rng.choice(np.argsort(ranges)[len(ranges) // 2 :])
    frame = rng.integers(len(actions) // 10, len(actions) // 2)
    amount = rng.choice([-1, 1]) * ranges[joint]
    rows = np.arange(len(actions))
    if fault == "spike":
        actions[frame, joint] += amount * np.exp(rng.uniform(np.log(0.5), np.log(100)))
    elif fault == "jump":
        actions[frame:, joint] += amount * rng.uniform(0.5, 2)
        states[frame + 1 :, joint] += actions[-1, joint] - episode.arrays[ACTION][-1, joint]
    elif fault == "idle":
        rows = np.insert(rows, frame, np.full(round(rng.uniform(3, 10) * fps), frame))
        timestamps = np.arange(len(rows)) / fps
    elif fault == "stuck":
        states[frame : frame + round(rng.uniform(0.4, 1) * len(rows)), joint] = states[frame, joint]
    elif fault == "gap":
        timestamps[frame:] += rng.uniform(0.2, 3)
    elif fault == "short":
        rows = rows[: max(2, round(rng.uniform(0.02, 0.2) * len(rows)))]
    elif fault == "duplicate":
        return replace(other_episode, index=episode.index)
    elif fault == "offset":
        states[:, joint] += amount * rng.uniform(0.1, 0.5)
    elif fault == "lag":
        states = states[(rows - round(rng.uniform(0.2, 1) * fps)).clip(min=0)]
    table = replace(episode.table, timestamps=timestamps[: len(rows)], rows=rows)
    return replace(episode, table=table, arrays={ACTION: actions[rows], STATE: states[rows]})


def plant_camera_fault(fault, episode, rng):
    """The fault lasts for the last 35% to 100% of the episode."""
    reader = episode.cameras[0].source
    start = round(rng.uniform(0, 0.65) * len(episode))
    gain = rng.uniform(0, 0.1)
    sigma = max(1, reader.shape[0] / 240) * rng.uniform(1, 4)

    def decode(row, with_neighbors):
        ((_, image),) = reader.decode(min(row, start) if fault == "frozen" else row, with_neighbors)
        if row >= start and fault == "black":
            image = (image * gain).astype(np.uint8)
        elif row >= start and fault == "blurred":
            image = cv2.GaussianBlur(image, (0, 0), sigma)
        return [(row, image)]

    faulty_reader = copy.copy(reader)
    faulty_reader.decode = decode
    return replace(episode, cameras=[SimpleNamespace(source=faulty_reader), *episode.cameras[1:]])


def run_trial(fault, recordings, rng):
    """Return whether the changed episode gets a finding that it did not have. A copy may be reported on either side."""
    is_camera_fault = fault in CAMERA_FAULTS
    trial = copy.copy(recordings)
    trial.episodes = recordings.episodes.copy()
    if is_camera_fault:
        trial.episodes = [trial.episodes[i] for i in rng.permutation(len(trial.episodes))[:MAX_CAMERA_EPISODES]]
    index, other_index = rng.choice(len(trial.episodes), 2, replace=False)
    episode, other_episode = trial.episodes[index], trial.episodes[other_index]

    def list_findings():
        with redirect_stdout(StringIO()):
            findings = check_cameras(trial)[0] if is_camera_fault else check_vectors(trial)
        indices = [episode.index, other_episode.index] if fault == "duplicate" else [episode.index]
        return {(i, finding.check) for i in indices for finding in findings[i]}

    before = list_findings()
    if is_camera_fault:
        trial.episodes[index] = plant_camera_fault(fault, episode, rng)
    else:
        trial.episodes[index] = plant_vector_fault(fault, episode, other_episode, recordings.fps, rng)
    return bool(list_findings() - before)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--episodes")
    parser.add_argument("--trials", type=int, default=20, help="for each kind of fault")
    options = parser.parse_args()
    data = LeRobotData(root=options.root, episodes=options.episodes)
    recordings = open_recordings(data.sources, data.selection, {}, data.read_options)

    vector_findings = check_vectors(recordings)
    camera_findings, _ = check_cameras(recordings)
    excluded = {*find_faulty_episodes(vector_findings), *find_faulty_episodes(camera_findings)}
    checks = Counter(f.check for findings in (vector_findings, camera_findings) for fs in findings.values() for f in fs)
    print(f"Untouched: {len(excluded)} of {len(recordings.episodes)} excluded; findings: {dict(checks)}")

    rng = np.random.default_rng(0)
    faults = VECTOR_FAULTS + CAMERA_FAULTS if recordings.episodes[0].cameras else VECTOR_FAULTS
    counts = {fault: sum(run_trial(fault, recordings, rng) for _ in range(options.trials)) for fault in faults}
    print(f"Found, of {options.trials} each: {counts}")
    print(f"In all: {sum(counts.values()) / (len(faults) * options.trials):.1%}")


if __name__ == "__main__":
    main()
