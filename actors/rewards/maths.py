"""Is the final answer mathematically equal to the reference?"""

import logging
from typing import Any, ClassVar, Literal

from ..scoring.sample import Sample
from .base import BuiltIn, after_thinking, references
from .maths_text import find_answer, marked_answer, plain_number, reference_answer, same_number, squeeze


class Math(BuiltIn):
    runs_in: ClassVar = "child if needed"
    default_timeout: ClassVar = 10.0
    # Wrong, not unscored: or a policy could dodge a low reward by answering with a tower of exponents.
    unchecked: ClassVar = 0.0

    extract: Literal["any", "marked"] = "any"
    """`marked` accepts only an answer in `<answer>` tags, in `\\boxed{}` or after `####`."""

    def load(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timer is off
        _equivalent(r"\frac{x}{2} + \sqrt{2}", r"\sqrt{2} + 0.5x")  # the first parse is slow

    def shortcut(self, sample: Sample) -> float | None:
        verdicts = [_obvious(reference, answer) for reference, answer in self._pairs(sample)]
        if any(verdicts):
            return 1.0
        return 0.0 if verdicts and None not in verdicts else None

    def score(self, sample: Sample) -> bool | None:
        verdicts = [
            _equivalent(*pair) if (verdict := _obvious(*pair)) is None else verdict
            for pair in self._pairs(sample)
        ]
        return any(verdicts) if verdicts else None

    def _pairs(self, sample: Sample) -> list[tuple[str, str]]:
        reply, pairs = after_thinking(sample), []
        for reference in map(reference_answer, references(sample)):
            numeric = plain_number(reference) is not None
            answer = (
                marked_answer(reply, numeric) if self.extract == "marked" else find_answer(reply, numeric)
            )
            pairs.append((reference, answer or ""))
        return pairs


def _obvious(reference: str, answer: str) -> bool | None:
    if not answer.strip():
        return False
    expected, given = plain_number(reference), plain_number(answer)
    if expected and given:
        return same_number(expected, given)
    return True if squeeze(reference) == squeeze(answer) else None


def _equivalent(reference: str, answer: str) -> bool:
    import math_verify

    def parse(text: str) -> Any:
        latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
        boxed = "\\boxed{" + " ".join(text.split()) + "}"
        return math_verify.parse(boxed, latex, extraction_mode="first_match", parsing_timeout=None)

    # Its own timer cannot stop arithmetic in C, and turns a time-out into a silent 0. The worker's can.
    return bool(math_verify.verify(parse(reference), parse(answer), timeout_seconds=None))
