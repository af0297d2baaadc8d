"""Standard streams that cannot fail a run. This module does not import PyTorch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO


class _ErrorIgnoringStream:
    """Discards output once the terminal or the pipe behind `stream` has closed."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            return self.stream.write(text)
        except OSError:
            self._redirect_to_null()
            return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError:
            self._redirect_to_null()

    def _redirect_to_null(self) -> None:
        """Also covers native code, child processes and the interpreter's flush at exit."""
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), self.stream.fileno())


@contextmanager
def ignore_output_errors() -> Iterator[None]:
    """Ctrl-C also ends the `tee` behind a run, and the run must still reach its next save."""
    with redirect_stdout(_ErrorIgnoringStream(sys.stdout)), redirect_stderr(_ErrorIgnoringStream(sys.stderr)):
        yield
