"""Tells a collapse of the training reward from noise, and knows the last weights that were healthy."""

import math
from collections import deque
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from learner.algorithms import MINIMISED
from learner.monitoring.history import Line

_FAR = 0.5
"""A collapse loses this share of the way from the best level down to a step's worst score."""
_STANDARD_ERRORS = 5
_HEALTHY = 0.25
"""A window is healthy if it has fallen by at most this share of what makes a collapse."""
_LONGEST_LEVEL = 10
"""In windows. The best of many short means would be mostly luck, so the level's mean grows with the run."""


class _Point(NamedTuple):
    value: float
    lowest: float | None
    """The step's worst score, if the metric has one."""
    sampled_by: int
    """The oldest version behind the step's samples."""


class _Level(NamedTuple):
    mean: float
    variance: float
    steps: int


class Trend:
    """Follows one metric, step by step. It compares the latest window with the best level before it."""

    def __init__(self, metric: str, window: int, start: int = 0) -> None:
        self.healthy_step = start
        """The oldest version that sampled the latest healthy window."""
        self.collapse = ""
        """A description, while the latest window is a collapse."""
        self._metric, self._window = metric, window
        self._sign = -1 if metric in MINIMISED else 1
        self._points: deque[_Point] = deque(maxlen=(2 * _LONGEST_LEVEL + 1) * window)
        self._first: list[_Point] = []
        self._best = _Level(-math.inf, 0, 0)

    def add(self, line: Line) -> None:
        if not isinstance(value := line.get(self._metric), int | float):
            return
        sampled_by = int(line["step"] - 1 - line.get("sample/staleness_max", 0))
        lowest = line.get("reward_min") if self._metric.endswith("reward") else None
        self._points.append(_Point(self._sign * value, lowest, sampled_by))
        points, window = list(self._points), self._window
        if len(points) < 2 * window:
            return
        self._first, recent = self._first or points[:window], points[-window:]
        steps = max(window, (len(points) - window) // 2)
        values = [point.value for point in points[-window - steps :]]
        if (level := fmean(values[:steps])) > self._best.mean:
            self._best = _Level(level, _variance(values[:steps]), steps)

        best, now = self._best, fmean(values[steps:])
        noise = math.sqrt(max(best.variance, _variance(values)))
        spread = noise * math.sqrt(line.get("batch/groups", 1))
        floor = min(_worst_score(self._first, spread), _worst_score(recent, spread))
        error = noise * math.sqrt(1 / best.steps + 1 / window)
        limit = max(_FAR * (best.mean - floor), _STANDARD_ERRORS * error, 1e-9 * abs(best.mean))
        if best.mean - now <= _HEALTHY * limit:
            self.healthy_step = max(self.healthy_step, recent[0].sampled_by)
        moved, sign = "fell" if self._sign > 0 else "rose", self._sign
        fell = f"{self._metric} {moved} from {sign * best.mean:.3g} to {sign * now:.3g}"
        fell += f" (the mean of {window} steps)"
        self.collapse = fell if best.mean - now > limit else ""


def _variance(values: list[float]) -> float:
    """Of one step's noise. It is taken from neighbouring steps, so that a trend adds little to it."""
    return fmean([(a - b) ** 2 for a, b in pairwise(values)]) / 2


def _worst_score(points: list[_Point], spread: float) -> float:
    """The mean of the steps' worst scores. A step that records none has its mean less the prompts' spread."""
    return fmean([point.value - spread if point.lowest is None else point.lowest for point in points])
