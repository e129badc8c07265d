"""Rewards that compare text."""

import re
import unicodedata
from typing import ClassVar, Self

from pydantic import Field, model_validator

from ..scoring.sample import Sample
from .base import BuiltIn, after_thinking, final_answer, references


class ExactMatch(BuiltIn):
    ignore_case: bool = False
    """Compare without regard to letter case."""
    ignore_punctuation: bool = False
    """Leave punctuation out on both sides, and with it minus signs and decimal points."""

    def score(self, sample: Sample) -> bool | None:
        expected = [self._normal(reference) for reference in references(sample)]
        answer = self._normal(final_answer(sample))
        return bool(answer) and answer in expected if expected else None

    def _normal(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text.casefold() if self.ignore_case else text)
        if self.ignore_punctuation:
            text = "".join(c for c in text if not unicodedata.category(c).startswith("P"))
        return " ".join(text.split())


class Regex(BuiltIn):
    runs_in: ClassVar = "child"  # a pattern can backtrack for ever

    pattern: str = Field(min_length=1)
    """In Python's syntax; `.` matches a line break too."""
    full: bool = False
    """It must match the whole text, apart from space at the ends."""
    ignore_case: bool = False
    """Match, and compare, without regard to letter case."""
    skip_thinking: bool | None = None
    """Look only after the think block. Default: when comparing."""
    compare: bool = False
    """The last match's first group (or all of it, with no group) must also equal the row's answer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None
        return self

    def score(self, sample: Sample) -> bool | None:
        pattern = re.compile(self.pattern, re.S | (re.I if self.ignore_case else 0))
        skip = self.compare if self.skip_thinking is None else self.skip_thinking
        text = after_thinking(sample) if skip else sample.text
        match = pattern.fullmatch(text.strip()) if self.full else pattern.search(text)
        if not self.compare:
            return bool(match)
        if not (expected := references(sample)):
            return None
        if not match:
            return False
        last = match if self.full else list(pattern.finditer(text))[-1]
        fold = str.casefold if self.ignore_case else str
        return fold((last[min(1, pattern.groups)] or "").strip()) in [fold(e.strip()) for e in expected]
