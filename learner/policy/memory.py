"""Running out of memory, and not paying twice for it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from common.errors import RunError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc keep freed blocks for the next step, as the allocator of a GPU does.

    Otherwise every step's activations and gradients go back to the system and return page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Setting either stops glibc from adapting the other, so it is both or neither.
        if mallopt(_M_MMAP_THRESHOLD, 2**27):
            mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only CUDA has an error class for this.
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        raise RunError(f"the learner ran out of memory: {advice}") from None
