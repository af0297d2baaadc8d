"""The simulators are optional extras. This module names the command that installs one."""

import importlib.util
import json
import shlex
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution

from rehearse.errors import UserError

# Requirements of a simulator that have no build for Python 3.14, or that clash with another package.
EXCLUDED_REQUIREMENTS = {"aloha": "labmaze", "pusht": "pygame opencv-python"}


def is_extra_installed(extra: str) -> bool:
    return importlib.util.find_spec(f"gym_{extra}") is not None


def require_extra(extra: str) -> None:
    if not is_extra_installed(extra):
        raise UserError(f"The {extra} simulator is not installed. Install it with `{get_extra_command(extra)}`.")


def get_extra_command(extra: str) -> str:
    """Return a command for this installation: a checkout, or a package installed from a path or a URL."""
    source = "path/to/checkout"
    with suppress(PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(distribution("rehearse-lightning").read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            return f"uv sync --extra {extra}"
        source = f"git+{origin['url']}" if "vcs_info" in origin else origin["url"]
    requirement = shlex.quote(f"rehearse-lightning[{extra}] @ {source}")
    excludes = f"--excludes <(printf '%s\\n' {EXCLUDED_REQUIREMENTS[extra]})"
    return f"uv pip install --python {shlex.quote(sys.executable)} {excludes} {requirement}"
