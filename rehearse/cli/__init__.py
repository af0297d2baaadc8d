"""The command line."""

from rehearse.cli.main import main

__all__ = ["main"]
