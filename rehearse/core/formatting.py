"""Lists and differences as text for messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def describe_differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return one phrase for each key whose value differs."""
    return [
        f"{key} was {before.get(key, 'absent')} and is now {after.get(key, 'absent')}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ]


def format_truncated_list(items: Sequence[Any], max_count: int = 6, separator: str = ", ") -> str:
    """Join the first `max_count` items, and count the rest."""
    text = separator.join(map(str, items[:max_count]))
    if len(items) > max_count:
        text += f" and {len(items) - max_count} more"
    return text


def format_ranges(indices: Iterable[int], separator: str = ", ") -> str:
    """Format [0, 1, 2, 5] as "0-2, 5"."""
    ranges: list[list[int]] = []
    for index in indices:
        if ranges and index == ranges[-1][1] + 1:
            ranges[-1][1] = index
        else:
            ranges.append([index, index])
    return separator.join(str(first) if first == last else f"{first}-{last}" for first, last in ranges) or "empty"
