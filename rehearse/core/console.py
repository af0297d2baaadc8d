"""Messages and progress for the user, printed on rank 0 only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from pytorch_lightning.utilities import rank_zero_only
from rich import get_console
from rich.progress import MofNCompleteColumn, Progress

LOG_INTERVAL_SECONDS = 15


@rank_zero_only
def print_info(text: str) -> None:
    print(text, flush=True)


@rank_zero_only
def print_warning(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr, flush=True)


@contextmanager
def track_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`, which updates a bar on a terminal and prints an occasional line in a log."""
    is_interactive = get_console().is_interactive and getattr(rank_zero_only, "rank", 0) == 0
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True)
    task = bar.add_task(title, total=total)
    last_print_time = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_print_time
        bar.advance(task, count)
        if not is_interactive and time.monotonic() - last_print_time > LOG_INTERVAL_SECONDS:
            print_info(f"{title}: {bar.tasks[0].completed:.0f}/{total}")
            last_print_time = time.monotonic()

    with bar if is_interactive else nullcontext():
        yield advance
