"""Atomic writes, and read errors that name the file. This module does not import PyTorch."""

import fcntl
import json
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from rehearse.errors import UserError

PARTIAL_PATTERN = ".*.partial"
READ_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    EOFError,
    RecursionError,
    NotImplementedError,
    pickle.UnpicklingError,
    yaml.YAMLError,
)


def get_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, so a kill leaves the old or the new file."""
    temporary_path = get_partial_path(path)
    temporary_path.unlink(missing_ok=True)  # a leftover may be a hard link to a file that must not be truncated
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def staging_directory(directory: Path) -> Iterator[Path]:
    """Yield an unused path beside `directory`. Whatever the block leaves there is removed."""
    temporary_directory = get_partial_path(directory)
    shutil.rmtree(temporary_directory, ignore_errors=True)
    try:
        yield temporary_directory
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def write_text_atomically(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def link_or_copy(source: Path, target: Path) -> None:
    """Give `source` a second name, which takes no space where the file system has hard links."""
    with atomic_write(target) as temporary_path:
        try:
            temporary_path.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary_path)


def is_populated(directory: Path) -> bool:
    return directory.exists() and (not directory.is_dir() or any(directory.iterdir()))


def ensure_directory(directory: Path, create: Callable[[Path], None]) -> bool:
    """Unless `directory` is populated, build it atomically with `create(path)`. Return whether this call built it."""
    directory = directory.resolve()  # a rename cannot replace a symbolic link with a directory
    if is_populated(directory):
        return False
    directory.parent.mkdir(parents=True, exist_ok=True)
    lock_path = directory.with_name(f".{directory.name}.lock")
    with FileLock(lock_path):
        try:
            if is_populated(directory):  # another process built it while this one waited
                return False
            with staging_directory(directory) as temporary_directory:
                create(temporary_directory)
                temporary_directory.replace(directory)
            return True
        finally:
            lock_path.unlink(missing_ok=True)


def is_locked(path: Path) -> bool:
    """Return whether a process holds a `FileLock` on `path`, without writing to its directory."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def get_file_version(path: Path) -> str:
    """Return a string that changes with the file. The change time moves even if a copy keeps size and mtime."""
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


@contextmanager
def wrap_read_errors(path: Path | str, description: str, hint: str = "Fix it, or copy it again.") -> Iterator[None]:
    """Turn any failure to read `path` into a `UserError`. `description` says what it should be, such as "a video"."""
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. {hint}") from error
    except READ_ERRORS as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise UserError(f"{path} is not {description}, or is truncated or corrupt ({reason}). {hint}") from error


def expand_user(path: Path | str) -> Path:
    """As in a shell, an unknown `~name` stays as it is. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
