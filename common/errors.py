"""Errors that end a command with one message and no traceback."""


class RunError(Exception):
    """The run cannot go on, and the message says why."""

    exit_status = 1
    accepted = 0
    """After a failed submission: the leading prompts that were accepted all the same."""


class InputError(RunError):
    """The user's settings, files or code are wrong, and the message says which."""

    exit_status = 2


class QueueFull(RunError):
    """The learner has as many submitted prompts waiting as `data.max_submitted` allows."""
