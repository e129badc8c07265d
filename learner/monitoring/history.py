"""The run's first and latest steps: all that the warnings, the status and the results need of its metrics."""

import re
from collections import deque
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from learner.algorithms import OBJECTIVES
from learner.storage.jsonl import lines_backwards, records

Line = dict[str, float]

KEPT = 20
_AVERAGED = 10
_TRAINING = re.compile("|".join(["reward", "curriculum/reward", "rewards/.+/mean", "tools/.+", *OBJECTIVES]))
HELD_OUT = re.compile(f"(eval/.+)/({'|'.join(['reward', 'pass@1', *OBJECTIVES])})")
"""The headline metrics of an evaluation. The first group is the held-out set's prefix."""


def column(lines: Iterable[Line], key: str) -> list[float]:
    return [line[key] for line in lines if key in line]


def learning_keys(lines: Iterable[Line]) -> list[str]:
    """The metrics of these lines that show whether training works, the total reward first."""
    keys = dict.fromkeys(key for line in lines for key in line if _TRAINING.fullmatch(key))
    return sorted(keys, key=lambda key: key != "reward")


def evaluated_step(line: Line) -> float | None:
    """The version that the line's evaluation scored, which is the same for all held-out sets."""
    return next((value for key, value in line.items() if re.fullmatch("eval/.+/step", key)), None)


class History:
    def __init__(self) -> None:
        self.first: list[Line] = []
        self.recent: deque[Line] = deque(maxlen=KEPT)
        self.evaluated: Line = {}
        """The latest evaluation."""
        self.extremes: dict[str, tuple[float, float]] = {}
        """By reward, its lowest and highest value."""

    @classmethod
    def read(cls, path: Path) -> Self:
        history = cls()
        if path.exists():
            with path.open("rb") as file:
                first = list(islice(records(file), KEPT))
            last = list(islice(records(line for _, line in lines_backwards(path)), KEPT))
            evaluated = islice(records(line for _, line in lines_backwards(path) if b'"eval/' in line), 1)
            lines = {line["step"]: line for line in [*first, *evaluated, *last]}
            for step in sorted(lines):
                history.add(lines[step])
        return history

    def add(self, line: Line) -> None:
        if evaluated_step(line) is not None:
            self.evaluated = {key: value for key, value in line.items() if key.startswith("eval/")}
        if self.recent and self.recent[-1]["step"] == line["step"]:
            return
        self.recent.append(line)
        if len(self.first) < KEPT:
            self.first.append(line)
        for key, low in line.items():
            if found := re.fullmatch(r"rewards/(.+)/min", key):
                seen = [low, line.get(f"rewards/{found[1]}/max", low), *self.extremes.get(found[1], ())]
                self.extremes[found[1]] = min(seen), max(seen)

    def last(self, count: int) -> list[Line]:
        """The last `count` steps, or nothing if there are fewer."""
        return list(self.recent)[-count:] if len(self.recent) >= count else []

    def latest(self) -> Line:
        return (self.recent[-1] if self.recent else {}) | self.evaluated

    def mean(self, key: str) -> float | None:
        values = column(self.recent, key)[-_AVERAGED:]
        return fmean(values) if values else None

    def step_seconds(self, waited_s: float) -> float | None:
        """The mean time of a step. The current step counts too, once it has taken longer than the mean."""
        times = column(self.recent, "step_time")[-_AVERAGED:]
        return max(fmean(times), fmean([*times, waited_s])) if times else None

    def trends(self) -> list[dict[str, Any]]:
        """The first and latest values of the headline metrics. `steps` is how many each figure averages."""
        count, trends = max(1, min(_AVERAGED, len(self.recent) // 4)), []
        for key in learning_keys([self.latest()]):
            first, last = column(self.first, key)[:count], column(self.recent, key)[-count:]
            start = fmean(first) if first and len(self.recent) > 1 else None
            trends.append({"metric": key, "first": start, "last": fmean(last), "steps": len(last)})
        at = evaluated_step(self.evaluated)
        before = self.first[0] if at and evaluated_step(self.first[0]) == 0 else {}
        for key in filter(HELD_OUT.fullmatch, self.evaluated):
            start = before.get(key)
            trends.append({"metric": key, "first": start, "last": self.evaluated[key], "at_step": at})
        return trends
