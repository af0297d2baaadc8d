"""The best checkpoints of a run. The ranking is read from file names, so it survives a move of the directory."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from rehearse.core.files import link_or_copy
from rehearse.storage.run_directory import BEST_CHECKPOINT


class RankedCheckpoint(NamedTuple):
    value: float
    step: int
    path: Path


class CheckpointRanking:
    """Keeps best.ckpt and the `max_count` checkpoints with the best value of `metric_name` in `directory`."""

    def __init__(self, directory: Path, metric_name: str, mode: Literal["min", "max"], max_count: int) -> None:
        self.directory = directory
        self.label = re.sub(r"\W", "_", metric_name)
        self.sign = 1 if mode == "min" else -1
        self.max_count = max_count

    def read(self) -> list[RankedCheckpoint]:
        """Return the ranked files, best first. Among equal values, the later step wins."""
        pattern = re.compile(rf"epoch=\d+-step=(\d+)-{self.label}=(-?[\d.]+(?:e[+-]\d+)?)\.ckpt")
        ranking = []
        for path in self.directory.glob("epoch=*.ckpt"):
            if match := pattern.fullmatch(path.name):
                ranking.append(RankedCheckpoint(float(match[2]), int(match[1]), path))
        return sorted(ranking, key=lambda entry: (self.sign * entry.value, -entry.step))

    def add(self, source: Path, epoch: int, step: int, value: float) -> None:
        path = self.directory / f"epoch={epoch}-step={step}-{self.label}={value:.6g}.ckpt"
        link_or_copy(source, path)
        ranking = self.read()
        if ranking[0].path == path:
            link_or_copy(path, self.directory / BEST_CHECKPOINT)
        for entry in ranking[self.max_count :]:
            entry.path.unlink()
