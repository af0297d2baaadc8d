"""The settings of one command, which its callbacks share."""

from dataclasses import dataclass
from pathlib import Path

from rehearse.storage.run_directory import LAST_CHECKPOINT, find_run_directory


@dataclass(frozen=True)
class RunContext:
    """What the command line decided, before anything is written.

    Attributes:
        config: Every setting of the command, as YAML.
        name: The experiment's name.
        root: The parent of new run directories.
        checkpoint: The file that `--ckpt_path` resolved to.
        init_from: The file that `--init_from` resolved to, or a directory in the model's own format.
    """

    config: str
    name: str
    root: Path
    checkpoint: Path | None = None
    init_from: Path | None = None

    @property
    def resumed_directory(self) -> Path | None:
        """The run directory that training continues in. Only a run's last.ckpt resumes in place."""
        if self.checkpoint and self.checkpoint.name == LAST_CHECKPOINT:
            return find_run_directory(self.checkpoint)
        return None

    @property
    def resumes_in_place(self) -> bool:
        return self.resumed_directory is not None
