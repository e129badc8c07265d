"""What an agent may give as its reward. The episode's process and the server both check it here."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

Reward = tuple[float, dict[str, float]]
"""The total, and its named parts."""


def reward_of(value: Any) -> Reward:
    """Parts add up to the total, unless one is called `score`. Raises `ValueError`."""
    if not isinstance(value, Mapping):
        return _number(value), {}
    if not value:
        raise ValueError("an empty dict names no reward")
    parts = {str(name): _number(part) for name, part in value.items()}
    total = parts.pop("score", None)
    return _number(sum(parts.values())) if total is None else total, parts


def _number(value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{reprlib.repr(value)} is not a finite number")
