"""Translating libraries' errors into messages that name a remedy. This module does not import PyTorch."""

import errno
import re

from rehearse.errors import UserError

LOST_PEER_PHRASES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
PATH_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG)
PARSER_NOISE = ("Errors:", "Given value", "Expected a <class 'NoneType'>", "Subtypes:", "Does not validate against")
PARSER_HINT = ". --help lists the flags, and --print_config their values."
MAX_PARSER_MESSAGE_LENGTH = 600


def to_user_error(error: BaseException) -> UserError | None:
    """Return the message for an error that the user can fix, or None for a bug, which keeps its traceback."""
    text = str(error)
    class_name = type(error).__name__  # PyTorch's and Lightning's classes are matched by name, to avoid importing them
    if isinstance(error, UserError):
        return error
    if isinstance(error.__cause__, UserError | ModuleNotFoundError):  # the parser wraps what a constructor raises
        return to_user_error(error.__cause__)
    if isinstance(error, ModuleNotFoundError):
        return UserError(f"A package that this config needs is not installed: {' '.join(text.split())}")
    if isinstance(error, ValueError) and text.startswith("Does not validate against"):  # a logger or callback
        requirement = re.search(r"Requirement '.*", text)
        return UserError(f"A package is missing. {requirement[0]}") if requirement else make_parser_error(text)
    if isinstance(error, MemoryError) or class_name == "OutOfMemoryError" or "can't allocate memory" in text:
        return UserError(
            "Out of memory. Lower --data.batch_size, and raise --trainer.accumulate_grad_batches to keep the same "
            "update; or use --trainer.precision bf16-mixed, or fewer --data.num_workers."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return UserError(f"The disk is full ({error}). The previous checkpoint is intact. Free some space and resume.")
    if isinstance(error, OSError) and error.errno in PATH_ERRNOS:
        return UserError(f"{text[:400]}. Change its permissions, or give another path.")
    if isinstance(error, RuntimeError) and any(phrase in text for phrase in LOST_PEER_PHRASES):
        return UserError("Another process of this run has died; its own message, if any, says why.")
    if class_name == "MisconfigurationException" or text.startswith("Early stopping conditioned on metric"):
        return UserError(text)
    return None


def make_parser_error(message: str) -> UserError:
    """Shorten jsonargparse's message to one line, without its usage text and its dump of the config."""
    message = re.sub(r"\{'.{200,}\}|Namespace\(.{200,}", "…", message)
    lines = [line.strip(" -") for line in message.splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith(PARSER_NOISE))
    text = re.sub(r'(?:Parser key "[\w.]+": )+', lambda keys: f"--{'.'.join(keys[0].split('"')[1::2])}: ", text)
    text = text.replace("<class 'list'>", "list in brackets, such as [0,1]").replace("a typing.Literal", "one of ")
    text = re.sub(r"a <class '(\w+)'>", r"a value of type \1", text)
    error = UserError(text.removesuffix(PARSER_HINT)[:MAX_PARSER_MESSAGE_LENGTH].rstrip(".") + PARSER_HINT)
    error.exit_code = 2
    return error
