"""The time that overlapping calls take together. The sum of their own times would count queueing too."""

import contextlib
import time
from collections.abc import Iterator


class BusyClock:
    def __init__(self) -> None:
        self._calls, self._since, self._seconds = 0, 0.0, 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)

    def take(self) -> float:
        """The seconds in which any call ran, from the last `take` to the last start or end of a call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _count(self, change: int) -> None:
        now = time.perf_counter()
        self._seconds += now - self._since if self._calls else 0
        self._calls, self._since = self._calls + change, now
