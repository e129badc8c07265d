"""Error messages, of limited length, for failures in a user's code."""

import signal
import traceback
from pathlib import Path

from common import user_code
from common.errors import InputError
from common.excerpt import excerpt

MAX_ERROR_CHARACTERS = 4000

_ACTORS = Path(__file__).parents[1]
_CALLERS = ("scoring", "user_code", "gateway", "environments/child.py", "environments/wrappers.py")
_OUR_FRAMES = (*(str(_ACTORS / caller) for caller in _CALLERS), user_code.__file__, "<frozen importlib")
_WITHOUT_VERL = (
    "verl needs an older transformers, so it cannot be installed beside Rollstream. Copy the scorer's file, "
    "such as verl/utils/reward_score/gsm8k.py, into your project, and name it as gsm8k.py:compute_score"
)


class BadCall(Exception):
    """A call went wrong in a way that the message explains without a traceback."""


def shorten(text: str, limit: int = MAX_ERROR_CHARACTERS) -> str:
    return excerpt(text.encode(errors="backslashreplace").decode(), limit)


def describe(error: BaseException) -> str:
    """The traceback, from the first frame that is not ours."""
    if isinstance(error, BadCall):
        return shorten(str(error))
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_FRAMES):
        frames = frames.tb_next
    return shorten("".join(traceback.format_exception(type(error), error, frames)).rstrip())


def failed_load(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    lacks_verl = isinstance(error, ModuleNotFoundError) and error.name == "verl"
    return f"loading it failed:\n{describe(error)}" + f"\n{_WITHOUT_VERL}" * lacks_verl


def too_slow(seconds: float) -> str:
    return f"it ran past its time limit of {seconds:g} s (the reward's `timeout_s`)"


def cause_of_death(status: int) -> str:
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
