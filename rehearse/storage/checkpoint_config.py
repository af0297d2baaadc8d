"""The config inside a checkpoint. It is untrusted input, so it is validated before the parser sees it."""

import importlib
import inspect
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

import yaml
from pytorch_lightning import Trainer

from rehearse.core.config import parse_yaml
from rehearse.errors import UserError
from rehearse.storage.checkpoint_io import get_metadata, read_checkpoint

SECTIONS = {"seed_everything", "exp_name", "model", "data", "trainer"}
TRAINING_SECTIONS = {"require_rocm", "then_test", "ema_decay", "checkpoint"}
EVALUATION_TRAINER_SETTINGS = {"precision"}  # the others describe the training and its machine

ALWAYS_TRUSTED = re.compile(
    r"rehearse\.(models|datamodules|callbacks)(\.[a-z]\w*)+\.[A-Z]\w*"
    r"|torch\.nn\.[A-Z]\w*"
    r"|pytorch_lightning\.callbacks\.(EarlyStopping|LearningRateMonitor|DeviceStatsMonitor|EMAWeightAveraging)"
    r"|pytorch_lightning\.strategies\.DDPStrategy"
)
IMPORTING_KEYS = ("class_path", "env_id")
INERT_STRING = re.compile(r"[a-z0-9_-]*|[\d:,. ]+")  # words such as "ddp", numbers and durations name no module
PLAIN_TYPES = (bool, int, float, str, Path, NoneType, Ellipsis)
CONTAINER_TYPES = (Union, UnionType, list, tuple, dict)


def parse_checkpoint_config(checkpoint_path: Path) -> dict[str, Any]:
    """Return the config with its structure checked, but not its class paths."""
    source = f"The config in {checkpoint_path}"
    config = parse_yaml(get_metadata(read_checkpoint(checkpoint_path, mmap=True))["config"], source)
    if not isinstance(config, dict) or not isinstance(config.get("trainer"), dict) or not config.get("model"):
        raise UserError(f"{source} is corrupt. Give another checkpoint of the run.")
    return config


def read_checkpoint_config(checkpoint_path: Path, training: bool, trusted_paths: Collection[str]) -> dict[str, Any]:
    """Return the settings to start from. They name no class but Rehearse's own and those in `trusted_paths`."""
    sections = SECTIONS | TRAINING_SECTIONS if training else SECTIONS
    config = {key: value for key, value in parse_checkpoint_config(checkpoint_path).items() if key in sections}
    config["trainer"].pop("default_root_dir", None)
    if not training:
        trainer_settings = config["trainer"].items()
        config["trainer"] = {key: value for key, value in trainer_settings if key in EVALUATION_TRAINER_SETTINGS}

    validator = ConfigValidator(checkpoint_path, trusted_paths)
    validator.check_arguments(Trainer, config["trainer"])
    validator.check_value(config["model"])
    validator.check_value(config.get("data"))
    if not isinstance(config["model"], dict) or "class_path" not in config["model"]:
        validator.reject(config["model"])
    if not isinstance(config.get("checkpoint", {}), dict):  # the parser would read a string as a file name
        validator.reject(config["checkpoint"])
    return config


def find_class_paths(config: Any) -> list[str]:
    """Return every class path and Gymnasium environment id in a config, outermost first."""
    if isinstance(config, list):
        return [path for item in config for path in find_class_paths(item)]
    if not isinstance(config, dict):
        return []
    paths = find_class_paths(list(config.values()))
    return [config[key] for key in IMPORTING_KEYS if isinstance(config.get(key), str)] + paths


def make_trust_flags(config: str) -> list[str]:
    """Return the flags that let a checkpoint with this config import the user's own classes."""
    flags = []
    for path in dict.fromkeys(find_class_paths(yaml.safe_load(config))):
        if not ALWAYS_TRUSTED.fullmatch(path):
            flags += ["--trust", path]
    return flags


class ConfigValidator:
    """Rejects untrusted imports. Where a parameter takes a class or a function, the parser imports any string."""

    def __init__(self, checkpoint_path: Path, trusted_paths: Collection[str]) -> None:
        self.checkpoint_path = checkpoint_path
        self.trusted_paths = trusted_paths

    def check_value(self, value: Any) -> None:
        if isinstance(value, list):
            for item in value:
                self.check_value(item)
        elif isinstance(value, dict) and "class_path" in value:
            cls = self.import_trusted_class(value["class_path"])
            self.check_arguments(cls, value.get("init_args") or {})
            self.check_value(value.get("dict_kwargs"))
        elif isinstance(value, dict):
            self.check_value(list(value.values()))
        elif isinstance(value, str) and not INERT_STRING.fullmatch(value):
            self.import_trusted_class(value)

    def check_arguments(self, cls: Any, arguments: Any) -> None:
        if not isinstance(arguments, dict):
            self.reject(arguments)
        hints = _get_parameter_types(cls)
        for name, value in arguments.items():
            dataclass_type = _find_dataclass(hints.get(name))
            if dataclass_type and value is not None:
                for item in value if isinstance(value, list) else [value]:
                    self.check_arguments(dataclass_type, item)
            elif name not in hints or not _is_plain(hints[name]):
                self.check_value(value)

    def import_trusted_class(self, path: Any) -> Any:
        if not isinstance(path, str) or not (ALWAYS_TRUSTED.fullmatch(path) or path in self.trusted_paths):
            self.reject(path)
        module_name, _, name = path.rpartition(".")
        try:
            cls = getattr(importlib.import_module(module_name), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"{self.checkpoint_path} needs {path}, which cannot be imported: {error}. Install it, or run from "
                "the directory that holds it."
            ) from error
        package = path.partition(".")[0]
        is_defined_in_package = inspect.isclass(cls) and cls.__module__.startswith(f"{package}.")
        if not is_defined_in_package and path not in self.trusted_paths:
            self.reject(path)  # a name that a trusted module merely imported
        return cls

    def reject(self, value: Any) -> NoReturn:
        raise UserError(
            f"{self.checkpoint_path} names {value!r:.200}, which is not part of Rehearse, so it was not imported. If "
            "you trust it, add --config with the run's config, or --trust with that name."
        )


def _get_parameter_types(cls: Any) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for base in reversed(getattr(cls, "__mro__", ())):
        constructor = inspect.unwrap(vars(base).get("__init__", object.__init__))
        try:
            hints |= get_type_hints(constructor)
        except NameError:  # annotations that only a type checker resolves stay strings, which count as not plain
            with suppress(NameError):
                hints |= inspect.get_annotations(constructor)
    return hints


def _find_dataclass(hint: Any) -> Any:
    """Return the dataclass that a parameter takes, alone or in a list."""
    if is_dataclass(hint):
        return hint
    return next(filter(None, map(_find_dataclass, get_args(hint))), None)


def _is_plain(hint: Any) -> bool:
    if get_origin(hint) in CONTAINER_TYPES:
        return all(map(_is_plain, get_args(hint)))
    return hint in PLAIN_TYPES or get_origin(hint) is Literal
