"""An episode's return, so that it is weighed, gated and reported as any other reward is."""

from collections import defaultdict

from ..scoring.sample import Sample
from .base import BuiltIn


class Return(BuiltIn):
    def score(self, sample: Sample) -> dict[str, float] | None:
        if sample.turns is None:
            return None
        parts: dict[str, float] = defaultdict(float)
        for turn in sample.turns:
            for name, value in turn["parts"].items():
                parts[name] += value
        return {**parts, "score": sum(turn["reward"] for turn in sample.turns)}
