"""Means and deviations of rewards, in float64, from which the algorithms make their advantages.

A value that is not finite is unscored: it stays out of every statistic, and its result is 0.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

EPSILON = 1e-4
EQUAL = 1e-8


def varies(values: Tensor, by: float = 0) -> bool:
    scored = values[values.isfinite()]
    return len(scored) > 1 and bool(scored.max() - scored.min() > by + EQUAL)


def centred(values: Tensor) -> Tensor:
    if not varies(values):  # exact zeros: rounding divided by a tiny deviation would look like signal
        return torch.zeros_like(values)
    scored = values.isfinite()
    return torch.where(scored, values - values[scored].mean(), 0)


def deviation(values: Tensor) -> float:
    """The sample standard deviation of the scored values, or 0 if there are fewer than two."""
    scored = values[values.isfinite()]
    if len(scored) < 2:
        return 0.0
    size = scored.abs().max().clamp(min=1)  # so that no square overflows
    return float((scored / size).std() * size)


def standardised(values: Tensor, epsilon: float = EPSILON) -> Tensor:
    return centred(values) / (deviation(values) + epsilon) if varies(values) else torch.zeros_like(values)


def over_batch(function: Callable[[Tensor], Tensor], parts: Sequence[Tensor]) -> list[Tensor]:
    """Apply a function to all parts as one tensor, and split the result again."""
    return list(function(torch.cat(list(parts))).split([len(part) for part in parts]))
