"""Ordering the command line by precedence: the checkpoint's config, the user's configs, then flags."""

import argparse
import json
import re
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

from rehearse.callbacks.checkpoint_validation import get_architecture_names
from rehearse.core.config import MAX_CONFIG_BYTES, ConfigSyntaxError, flatten_config, parse_yaml
from rehearse.core.files import expand_user
from rehearse.errors import UserError
from rehearse.inference import find_checkpoint
from rehearse.storage.checkpoint_config import (
    ConfigValidator,
    find_class_paths,
    make_trust_flags,
    parse_checkpoint_config,
    read_checkpoint_config,
)

CLASS_PATH = re.compile(r"(\w+\.)*[A-Z]\w*")
FLAGS_WITHOUT_CONFIG = ("-h", "--help", "--print_config", "--model")


@dataclass
class ResolvedArguments:
    """A command line that is ready for the parser.

    Attributes:
        argv: The arguments, with each config's contents in place of its name.
        user_config: What the user's configs and flags set, by flag name.
        trusted_paths: The classes and environments that the user named.
        checkpoint: The file that `--ckpt_path` stands for.
        checkpoint_config: The settings that came from it.
        init_from: The checkpoint that `--init_from` stands for, or a directory in the model's own format.
    """

    argv: list[str]
    user_config: dict[str, Any]
    trusted_paths: set[str]
    checkpoint: Path | None = None
    checkpoint_config: dict[str, Any] = field(default_factory=dict)
    init_from: Path | None = None


def resolve_arguments(argv: list[str]) -> ResolvedArguments:
    command = argv[0]
    options, flags = _split_options(argv[1:])
    config_paths = [_find_config(name) for name in options.config]
    configs = [_read_config(path) for path in config_paths]
    flag_values = _parse_flags(flags)

    user_config: dict[str, Any] = {}
    for config in configs:
        user_config |= flatten_config(config)
    user_config |= dict(flag_values)
    named_values = [item for config in configs for item in flatten_config(config).items()] + flag_values
    arguments = ResolvedArguments([], user_config, _find_trusted_paths(named_values))

    if options.ckpt_path not in (None, "null"):
        arguments.checkpoint = find_checkpoint(options.ckpt_path, resume=command == "fit")
        arguments.checkpoint_config = read_checkpoint_config(
            arguments.checkpoint, command == "fit", arguments.trusted_paths
        )
        configs.insert(0, arguments.checkpoint_config)
    elif not configs and not any(flag.startswith(FLAGS_WITHOUT_CONFIG) for flag in flags):
        needed = "--config, such as configs/act.yaml, or --ckpt_path" if command == "fit" else "--ckpt_path"
        raise UserError(f"`{command}` needs {needed}.")
    elif command == "fit" and user_config.get("init_from") not in (None, "null"):
        arguments.init_from = _find_parent(str(user_config["init_from"]))
        # Shipped configs spell out default sizes, which must not mask the parent's. The user's own files are choices.
        explicit_names = {name for name, _ in flag_values}
        for path, config in zip(config_paths, configs, strict=True):
            if path.resolve().parent != _get_shipped_directory():
                explicit_names |= flatten_config(config).keys()
        configs.append(_inherit_settings(arguments, explicit_names))

    config_flags = [f"--config={json.dumps(config, ensure_ascii=False, default=str)}" for config in configs if config]
    arguments.argv = [command, *config_flags, *flags]
    return arguments


def make_resume_command(config: str, checkpoint: Path) -> str:
    script = Path(sys.argv[0])
    if script.name == "__main__.py":
        program = ["python", "-m", "rehearse"]
    elif script.suffix == ".py":
        program = ["python", sys.argv[0]]
    else:
        program = ["rehearse"]
    return shlex.join([*program, "fit", "--ckpt_path", str(checkpoint), *make_trust_flags(config)])


def _split_options(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--ckpt_path")
    try:
        return parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}.") from error


def _parse_flags(flags: list[str]) -> list[tuple[str, Any]]:
    """Return each flag's name and value. Values in brackets or braces are parsed, within the limits on configs."""
    pairs: list[tuple[str, Any]] = []
    for flag, next_argument in pairwise([*flags, ""]):
        if not flag.startswith("--"):
            continue
        name, separator, text = flag.removeprefix("--").partition("=")
        name = name.removesuffix("+").replace(".init_args", "").removesuffix(".class_path")
        value: Any = text if separator else next_argument
        if name != "exp_name" and value.lstrip().startswith(("[", "{")):
            with suppress(ConfigSyntaxError):  # it may be plain text, and otherwise the parser reports it
                value = parse_yaml(value, f"--{name}")
        pairs += flatten_config({name: value}).items()
    return pairs


def _find_trusted_paths(named_values: list[tuple[str, Any]]) -> set[str]:
    """Return the values of `--trust`, and the classes and environments that the user gave as values."""
    paths = set()
    for name, value in named_values:
        items = value if isinstance(value, list) else [value]
        paths.update(find_class_paths(items))
        for text in (item for item in items if isinstance(item, str)):
            is_class = name.startswith(("model", "data", "trainer")) and CLASS_PATH.fullmatch(text)
            if is_class or name in ("trust", "model", "data") or name.endswith(".env_id"):
                paths.add(text)
    # Lightning's classes may be given by a short or a long name, and the saved config has their public one.
    for path in list(paths):
        if "." not in path or path.startswith("pytorch_lightning."):
            class_name = path.rpartition(".")[2]
            paths.update(
                f"pytorch_lightning.{package}.{class_name}" for package in ("callbacks", "loggers", "profilers")
            )
    return paths


def _find_parent(name: str) -> Path:
    try:
        return find_checkpoint(name, resume=False)
    except UserError:
        directory = expand_user(name)
        if directory.is_dir():  # the model's `weights_in_folder` may know its format
            return directory.absolute()
        raise


def _inherit_settings(arguments: ResolvedArguments, explicit_names: set[str]) -> dict[str, Any]:
    """Return a config with the parent's architecture and image settings, except those in `explicit_names`."""
    if arguments.init_from is None or arguments.init_from.is_dir():
        return {}
    parent_config = parse_checkpoint_config(arguments.init_from)
    validator = ConfigValidator(arguments.init_from, arguments.trusted_paths)
    inherited_config = {}
    for section in ("model", "data"):
        parent = parent_config.get(section)
        if not isinstance(parent, dict) or parent.get("class_path") != arguments.user_config.get(section):
            continue
        cls = validator.import_trusted_class(parent.get("class_path"))
        names = [name for name in get_architecture_names(cls) if not _is_explicit(f"{section}.{name}", explicit_names)]
        parent_arguments = parent.get("init_args")
        if not isinstance(parent_arguments, dict):
            continue
        inherited = {name: parent_arguments[name] for name in names if parent_arguments.get(name) is not None}
        validator.check_arguments(cls, inherited)
        if inherited:
            inherited_config[section] = {"init_args": inherited}
    return inherited_config


def _is_explicit(name: str, explicit_names: set[str]) -> bool:
    return any(explicit == name or explicit.startswith(f"{name}.") for explicit in explicit_names)


def _get_shipped_directory() -> Path:
    return Path(str(files("rehearse.configs"))).resolve()


def _find_config(name: str) -> Path:
    path = expand_user(name)
    if not path.exists() and path.parent in (Path(), Path("configs")):
        path = _get_shipped_directory() / path.name
    if not path.is_file():
        names = ", ".join(sorted(config.name for config in _get_shipped_directory().glob("*.yaml")))
        raise UserError(f"There is no config at {name}. Give a YAML file, such as configs/act.yaml. Shipped: {names}.")
    return path


def _read_config(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        config = parse_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path))
    if not isinstance(config, dict):
        raise UserError(f"{path} holds no settings. Write them as `key: value` lines, as in configs/boring.yaml.")
    return config
