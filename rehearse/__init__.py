"""Rehearse: one LightningCLI application that trains, resumes, tests and inspects its workloads."""

from pathlib import Path
from typing import Any

# An unpacked sdist, or a checkout without symlinks, has the four source directories only beside this one.
if not (Path(__file__).parent / "models").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """`rehearse.load`, imported on first use so that the command line starts without PyTorch."""
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rehearse.inference import load

    return load
