"""A run's directory: its file names, its creation and its lock. This module does not import PyTorch."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rehearse.errors import UserError

CHECKPOINT_DIRECTORY = "checkpoints"
LAST_CHECKPOINT = "last.ckpt"
BEST_CHECKPOINT = "best.ckpt"
RECORD_FILENAME = "run.json"
CONFIG_FILENAME = "config.yaml"
RESULTS_FILENAME = "results.json"
LOCK_FILENAME = ".lock"
LOCK_TIMEOUT_SECONDS = 1  # a process that was just killed takes a moment to release the lock


def is_run_directory(directory: Path) -> bool:
    return (directory / RECORD_FILENAME).is_file() and (directory / CONFIG_FILENAME).is_file()


def normalize_checkpoint_path(path: Path) -> Path:
    """Resolve `path`, except for a run's `checkpoints` directory, which may be a symbolic link to another disk."""
    path = path.absolute()
    if path.is_symlink():
        return path.resolve()
    if run_directory := find_run_directory(path):
        return run_directory.resolve() / CHECKPOINT_DIRECTORY / path.name
    return path.resolve()


def find_run_directory(checkpoint_path: Path | None) -> Path | None:
    """Return the run directory that holds a checkpoint, if there is one."""
    if checkpoint_path is None or checkpoint_path.parent.name != CHECKPOINT_DIRECTORY:
        return None
    directory = checkpoint_path.parents[1]
    return directory if (directory / RECORD_FILENAME).is_file() else None


def create_version_directory(parent: Path) -> Path:
    """Create the next `version_N` in `parent`. Of several commands that try the same N, only one succeeds."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        suffixes = [directory.name.removeprefix("version_") for directory in parent.glob("version_*")]
        version = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=-1)
        while True:
            version += 1
            directory = parent / f"version_{version}"
            with suppress(FileExistsError):
                directory.mkdir()
                return directory
    except OSError as error:
        raise UserError(
            f"Cannot create a directory in {parent}: {error.strerror}. Choose another with --trainer.default_root_dir."
        ) from error


class RunDirectory:
    """The path and the lock of the run that this command trains. Every writer holds the same instance."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._lock: FileLock | None = None

    @property
    def is_open(self) -> bool:
        return self._path is not None

    @property
    def path(self) -> Path:
        if self._path is None:
            raise RuntimeError("The run directory is used before RunDirectorySetup has opened it.")
        return self._path

    @property
    def last_checkpoint(self) -> Path:
        return self.path / CHECKPOINT_DIRECTORY / LAST_CHECKPOINT

    def open(self, path: Path) -> None:
        self._path = path

    def acquire_lock(self, path: Path) -> None:
        if not os.access(path, os.W_OK):
            raise UserError(f"{path} is read-only. Copy it to a writable location, and resume from the copy.")
        self._lock = FileLock(path / LOCK_FILENAME)
        try:
            self._lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
        except Timeout as error:
            raise UserError(f"The run in {path} is still running. Stop it before you resume it.") from error

    def release_lock(self) -> None:
        if self._lock:
            self._lock.release()
