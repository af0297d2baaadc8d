"""The entry point. It runs a command, and turns a failure that the user can fix into one message."""

import argparse
import gc
import importlib
import signal
import sys
from pathlib import Path

from rehearse.cli.commands import COMMANDS, STANDALONE_COMMANDS
from rehearse.cli.error_messages import to_user_error
from rehearse.core.config import get_launcher_rank
from rehearse.core.streams import ignore_output_errors
from rehearse.errors import Interrupted, UserError


def main(argv: list[str] | None = None) -> None:
    """Run the command in `argv`, by default the process's arguments."""
    with ignore_output_errors():
        try:
            _run_command(sys.argv[1:] if argv is None else argv)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except Exception as error:
            user_error = to_user_error(error)
            if user_error is None:
                raise
            notes = getattr(error, "__notes__", ())
            print(f"{_get_prefix(user_error)}{user_error}", *notes, sep="\n", file=sys.stderr, flush=True)
            sys.exit(user_error.exit_code)


def _get_prefix(error: UserError) -> str:
    if isinstance(error, Interrupted):
        return ""
    rank = get_launcher_rank()
    return f"Error in process {rank}: " if rank else "Error: "


def _run_command(argv: list[str]) -> None:
    sys.path.append(str(Path.cwd()))  # for users' own workloads; last, so that a stray file cannot shadow a library
    if not argv or argv[0] in ("-h", "--help"):
        _print_usage()
    elif argv[0] not in COMMANDS:
        raise UserError(f"There is no command {argv[0]}. Start with one of {', '.join(COMMANDS)}.")
    elif argv[0] in STANDALONE_COMMANDS:
        try:
            importlib.import_module(f"rehearse.cli.commands.{argv[0]}").main(argv[1:])
        except argparse.ArgumentError as error:
            raise UserError(f"{error}. --help lists the flags.") from error
    else:
        _run_trainer(argv)


def _print_usage() -> None:
    print("usage: rehearse COMMAND [FLAGS]\n")
    for name, description in COMMANDS.items():
        print(f"  {name:10}{description}")
    print("\n`rehearse COMMAND --help` lists its flags. Start with `rehearse fit --config configs/act_demo.yaml`.")


def _run_trainer(argv: list[str]) -> None:
    gc.disable()  # importing torch creates a million objects that are never freed
    try:
        from pytorch_lightning.utilities.exceptions import SIGTERMException

        from rehearse.cli.arguments import resolve_arguments
        from rehearse.cli.lightning_cli import RehearseCLI
    finally:
        gc.freeze()
        gc.enable()
    try:
        RehearseCLI(resolve_arguments(argv))
    except SIGTERMException:  # it has no exit code, which would read as success
        sys.exit(128 + signal.SIGTERM)
    except SystemExit as exit_request:
        if isinstance(exit_request.__context__, KeyboardInterrupt):
            raise exit_request.__context__ from None
        raise
    finally:
        gc.unfreeze()  # otherwise extension modules report the frozen objects as leaks at exit
