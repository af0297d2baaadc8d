"""Parsing and flattening configs. This module does not import PyTorch."""

import math
import os
from pathlib import Path
from typing import Any

import yaml

from rehearse.errors import UserError

MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 100_000  # counted after aliases are expanded

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class ConfigSyntaxError(UserError):
    """The text is not YAML, as opposed to YAML that exceeds a limit."""


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML within the limits above. `source` names the text in error messages."""
    if len(text) > MAX_CONFIG_BYTES:
        raise UserError(f"{source} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes. Give a config file.")
    try:
        _check_complexity(text, source)
        return _join_surrogates(yaml.safe_load(text))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise ConfigSyntaxError(f"{source} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error


def _check_complexity(text: str | bytes, source: str) -> None:
    """Measure depth and expanded size on the event stream, which does not recurse or expand aliases."""
    anchor_sizes: dict[str | None, float] = {}
    open_collections: list[tuple[str | None, float]] = []  # anchor, and value_count at the collection's start
    value_count = 0.0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchor_sizes[event.anchor] = math.inf  # an alias to an open collection is a cycle
            open_collections.append((event.anchor, value_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        value_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_CONFIG_DEPTH or value_count > MAX_CONFIG_VALUES:
            raise UserError(
                f"{source} exceeds the limits of {MAX_CONFIG_DEPTH} nesting levels and {MAX_CONFIG_VALUES:,} values, "
                "or refers to itself. Remove its nested lists or YAML aliases."
            )


def _join_surrogates(value: Any, depth: int = 0) -> Any:
    """JSON escapes an emoji as a surrogate pair, which YAML reads as two invalid characters."""
    if depth > MAX_CONFIG_DEPTH:  # aliases can nest deeper than the text does
        raise ValueError(f"its aliases nest more than {MAX_CONFIG_DEPTH} levels")
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    if isinstance(value, dict):
        return {str(key): _join_surrogates(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_join_surrogates(item, depth + 1) for item in value]
    return value


def read_run_config(path: Path) -> dict[str, Any]:
    """Read a config that a run wrote, with libyaml where it is available: `runs` reads hundreds."""
    return flatten_config(yaml.load(path.read_bytes(), _Loader))


def flatten_config(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Key each value by its flag's name, such as model.lr."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = prefix.rstrip(".") if key in ("init_args", "class_path") else prefix + key
        if isinstance(value, dict):
            flat |= flatten_config(value, f"{name}.")
        else:
            flat[name] = value
    return flat


def get_launcher_rank(local: bool = False) -> int | None:
    """Return the global or local rank that torchrun, SLURM or Lightning assigned, or None without a launcher."""
    names = ("LOCAL_RANK", "SLURM_LOCALID") if local else ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)
