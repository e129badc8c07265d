"""Errors that end a command with one message and no traceback."""

import shlex
import sys


class RunError(Exception):
    """The run cannot go on, and the message says why."""

    exit_status = 1
    accepted = 0
    """After a failed submission: the leading prompts that were accepted all the same."""


class InputError(RunError):
    """The user's settings, files or code are wrong, and the message says which."""

    exit_status = 2


class Signalled(RunError):
    """The user has stopped the command, which is no fault."""


RUN_STOPPED = "Stopped by a signal. The same command resumes the run."


class QueueFull(RunError):
    """The learner has as many submitted prompts waiting as `data.max_submitted` allows."""


def needs_extra(extra: str) -> str:
    """The end of a message about a missing package. Rollstream is on no index, so its name will not do."""
    command = f"{shlex.quote(sys.executable)} -m pip install -e '.[{extra}]'"
    return f"needs the `{extra}` extra; in Rollstream's checkout, run: {command}"


def describe(error: BaseException) -> str:
    """Our own errors are sentences. Of any other, the type is half of the message."""
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"


def first_line(error: Exception) -> str:
    """Of a library's error, whose later lines are advice for its own users."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
