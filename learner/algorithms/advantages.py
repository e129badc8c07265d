"""Advantage estimators. Each takes a batch's rewards, one float64 tensor per group.

A value that is not finite is unscored: it stays out of every statistic and gets advantage 0.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

EPSILON = 1e-4
EQUAL = 1e-8


def varies(values: Tensor) -> bool:
    scored = values[values.isfinite()]
    return len(scored) > 1 and bool(scored.max() - scored.min() > EQUAL)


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


def _over_batch(function: Callable[[Tensor], Tensor], parts: Sequence[Tensor]) -> list[Tensor]:
    return list(function(torch.cat(list(parts))).split([len(part) for part in parts]))


def grpo(groups: Sequence[Tensor]) -> list[Tensor]:
    return [standardised(group) for group in groups]


def dr_grpo(groups: Sequence[Tensor]) -> list[Tensor]:
    return [centred(group) for group in groups]


def rloo(groups: Sequence[Tensor]) -> list[Tensor]:
    counts = [int(group.isfinite().sum()) for group in groups]
    return [centred(group) * n / max(n - 1, 1) for group, n in zip(groups, counts, strict=True)]


def reinforce(groups: Sequence[Tensor]) -> list[Tensor]:
    return _over_batch(centred, groups)


def batch_scaled(groups: Sequence[Tensor]) -> list[Tensor]:
    scale = deviation(torch.cat(list(groups))) + EPSILON
    return [centred(group) / scale for group in groups]


ESTIMATORS: dict[str, Callable[[Sequence[Tensor]], list[Tensor]]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce": reinforce,
    "batch_scaled": batch_scaled,
}


def decoupled_sum(rewards: Tensor, weights: Tensor, epsilon: float = EPSILON) -> Tensor:
    """GDPO within one group, whose `rewards` have a row per reward. NaN where none was scored."""
    total = weights @ torch.stack([standardised(reward, epsilon) for reward in rewards])
    return total.masked_fill(~rewards.isfinite().any(0), torch.nan)


def gdpo(groups: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    return _over_batch(standardised, [decoupled_sum(rewards, weights) for rewards in groups])


def remaining_share(length: int) -> Tensor:
    """(T − t) / T for each token t of a completion of T tokens."""
    return torch.arange(length, 0, -1, dtype=torch.float64) / max(length, 1)


def reward_to_go(rewards: Tensor, lengths: Sequence[int], *, spread: bool) -> list[Tensor]:
    """One advantage per token, for all completions of a batch. `spread` gives each token R / T."""
    shares = [remaining_share(n) if spread else torch.ones(n, dtype=torch.float64) for n in lengths]
    return _over_batch(standardised, [reward * share for reward, share in zip(rewards, shares, strict=True)])
