"""Draws prompts from the data for the dispatcher.

It lets go of the learner's lock where that is slow: to read images, or for a curriculum to pass over rows.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from common.connection import Closed
from common.messages import Prompt
from learner.curriculum.chooser import Chooser
from learner.data.training import TrainingData
from learner.flow.state import State

_WITH_IMAGES = 4
"""Rows with images that are read at a time, so that generators begin before a whole batch is decoded."""


class Supply:
    """Only the dispatcher's thread calls it, and holds the lock once."""

    def __init__(self, state: State, data: TrainingData) -> None:
        self._state, self._data = state, data
        self._chooser = Chooser(state.ledger.config, data)
        self._drawn: list[tuple[Prompt, dict[str, Any]]] = []
        """Prompts that have yet to be issued, each with the data's position before it."""
        self._exhausted = False
        data.before_row = self._leave_if_closing

    @property
    def ended(self) -> bool:
        return self._exhausted and not self._drawn

    @property
    def position(self) -> dict[str, Any]:
        """Where a resume must go on, so that it draws again what has not been taken."""
        return self._drawn[0][1] if self._drawn else self._data.position

    def draw(self, count: int) -> None:
        """Have up to `count` prompts ready to take. The ledger may change meanwhile."""
        if count < 1 or self._drawn or self._exhausted:
            return
        lock, ledger = self._state.changed, self._state.ledger
        if not (ledger.config.images.wanted or ledger.config.data.curriculum):
            self._read(self._chooser.prompts(ledger.pools, ledger.version), count)
            return
        queues = {part: dict(queue) for part, queue in ledger.pools.queues.items()}  # a step changes them
        prompts = self._chooser.prompts(ledger.pools.model_copy(update={"queues": queues}), ledger.version)
        lock.release()
        try:
            self._read(prompts, min(count, _WITH_IMAGES) if ledger.config.images.wanted else count)
        finally:
            lock.acquire()

    def take(self, count: int) -> list[Prompt]:
        taken, self._drawn = self._drawn[:count], self._drawn[count:]
        return [prompt for prompt, _ in taken]

    def _read(self, prompts: Iterator[Prompt], count: int) -> None:
        position = self._data.position
        for prompt in islice(prompts, count):
            self._drawn.append((prompt, position))
            position = self._data.position
        self._exhausted = len(self._drawn) < count

    def _leave_if_closing(self) -> None:
        """Or a stop would wait while row after row is skipped, each for an address that does not answer."""
        if self._state.closing.is_set():
            raise Closed
