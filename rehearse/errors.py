"""Errors that the user can fix. The command line prints them as one message, with no traceback."""


class UserError(Exception):
    """An error whose message names the cause and the remedy."""

    exit_code = 1


class DataChangedError(UserError):
    """The data differs from the data that a checkpoint was trained on."""

    def __init__(self, details: str) -> None:
        super().__init__(
            f"The data has changed since the checkpoint: {details}. Use the checkpoint's data, or start a new run "
            "from its weights with --init_from instead of --ckpt_path."
        )


class Interrupted(UserError):
    """A signal stopped the run between two steps."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number
