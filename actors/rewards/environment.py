"""An episode's return (the sum of its turns' rewards) as a reward, to be weighted like any other."""

from collections import defaultdict
from typing import Self

from common.config import Config

from ..scoring.sample import Sample
from .base import BuiltIn


class Return(BuiltIn):
    _expected: tuple[str, ...] = ()
    _of_agent = _is_alone = False

    def in_run(self, config: Config, label: str) -> Self:
        # An episode of tool calls alone never reaches `step`, and so earns 0 of each of these.
        self._expected = tuple(config.parts_in_use(label))
        self._of_agent = bool(config.environment and config.environment.agent_name)
        self._is_alone = len(config.rewards) == 1
        return self

    def score(self, sample: Sample) -> dict[str, float] | None:
        if sample.turns is None:
            return None
        if any(turn["reward"] is None for turn in sample.turns):
            if self._is_alone:
                raise ValueError(
                    "the agent gave no reward, and the run has no other: have it return a number, or list "
                    "`rewards` that score its final reply"
                )
            return None
        # So does an agent that a limit has stopped.
        stepped = sample.finished if self._of_agent else not all(turn["tool_calls"] for turn in sample.turns)
        parts = defaultdict(float, dict.fromkeys(() if stepped else self._expected, 0.0))
        for turn in sample.turns:
            for name, value in turn["parts"].items():
                parts[name] += value
        return {**parts, "score": sum(turn["reward"] for turn in sample.turns)}
