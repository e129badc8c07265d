"""What to tell the user when the learner runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from common.errors import RunError


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only CUDA has an error class for this.
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        raise RunError(f"the learner ran out of memory: {advice}") from None
