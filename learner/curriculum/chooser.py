"""Draws training prompts by the pools.

Passes go over the data in the usual order, and leave out most retired rows. That saves nothing in the first
pass, which on a large set is the whole run. So while few groups have signal, those that had are repeated.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from hashlib import blake2b

from common.config import Config
from common.draw import Draw
from common.messages import Prompt
from learner.curriculum.pools import Mark, Pools, Tally
from learner.data.training import TrainingData

REST_STEPS = 2
"""Between a row's step and its repeat, so that a few rows do not fill step after step."""

_GOLDEN = (math.sqrt(5) - 1) / 2
"""The fractions of its multiples spread evenly from 0 to 1, so each batch gets its share of repeats."""


class Chooser:
    """It has no state of its own, and changes none in the ledger."""

    def __init__(self, config: Config, data: TrainingData) -> None:
        self._settings, self._seed, self._data = config.data.curriculum, config.run.seed, data

    def prompts(self, pools: Pools, version: int) -> Iterator[Prompt]:
        """Until the data ends. The ledger must not change between two of them."""
        data = self._data
        if self._settings is None:
            yield from iter(data.next, None)
            return
        due = {part: self._due(pools, part, version) for part in pools.queues}
        while not data.ended:
            part = data.part_of(data.turn())
            wanted = data.given * _GOLDEN % 1 < self._share_of_repeats(pools.tallies.get(part, Tally()))
            repeat = next(due[part], None) if wanted and part in due else None
            if prompt := data.again(repeat) if repeat else data.next(partial(self._draw, pools, Counter())):
                yield prompt

    def _share_of_repeats(self, tally: Tally) -> float:
        """The share of all draws that would reach the target, if every repeat had signal."""
        assert self._settings
        signal, target = tally.signal.value, self._settings.signal_target
        return 0 if signal is None or signal >= target else (target - signal) / (1 - signal)

    def _due(self, pools: Pools, part: int, version: int) -> Iterator[Draw]:
        for row, (repeat, step) in pools.queues[part].items():
            if step + REST_STEPS > version:
                return
            yield Draw(row=row, part=part, repeat=repeat)

    def _draw(self, pools: Pools, passed_over: Counter[str], row: int, part: int, number: int) -> Draw | None:
        """None if the pass with this number leaves the row out. A retired row is tried at even intervals."""
        assert self._settings
        retries = {Mark.EASY: self._settings.retry_easy, Mark.HARD: self._settings.retry_hard}
        chance = retries.get(mark := pools.mark(row), 1.0)
        phase = int.from_bytes(blake2b(f"{self._seed} {row}".encode(), digest_size=4).digest()) / 2**32
        if (phase + number * chance) % 1 < chance:
            return Draw(row=row, part=part, chance=chance, passed_over=dict(passed_over))
        passed_over[mark.pool] += 1
        return None
