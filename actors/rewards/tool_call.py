"""Tool calls against a reference reply, after ToolRL (arXiv:2504.13958)."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from ..scoring.sample import Sample
from ..user_code.faults import BadCall
from .base import BuiltIn, after_thinking, blocks, parse_json, with_opening


class Call(NamedTuple):
    name: str
    parameters: dict[str, Any]


class ToolCall(BuiltIn):
    worst: float = -3.0
    """The correctness of calls that share nothing with the reference's."""
    best: float = 3.0
    """The correctness of exactly the reference's calls."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.worst >= self.best:
            raise ValueError("worst must be below best")
        return self

    def score(self, sample: Sample) -> dict[str, float] | None:
        if sample.answer is None:
            return None
        reference = str(sample.answer).rpartition("</think>")[2]
        tags = [tag for tag in ("tool_call", "response") if f"<{tag}>" in reference]
        expected = _calls(reference)
        if expected is None or not tags:
            raise BadCall("the row's answer has no <response> block, or <tool_call> block of JSON lines")
        form = float(blocks(with_opening(sample, "think"), ["think", *tags]) is not None)
        reply = after_thinking(sample)
        given = _calls(reply)
        share = 0.0 if given is None or not reply.strip() else _agreement(expected, given)
        correctness = self.worst + share * (self.best - self.worst)
        return {"score": form + correctness, "format": form, "correctness": correctness}


def _calls(text: str) -> list[Call] | None:
    """The calls in all blocks, or None if any is malformed."""
    calls = []
    for block in text.split("<tool_call>")[1:]:
        inside, closed, _ = block.partition("</tool_call>")
        try:
            try:
                objects = [parse_json(inside)]
            except ValueError:
                objects = [parse_json(line) for line in inside.split("\n") if line.strip()]
        except ValueError:
            return None
        if not (closed and objects and all(isinstance(call, dict) for call in objects)):
            return None
        for call in objects:
            name, parameters = call.get("name"), call.get("parameters", call.get("arguments", {}))
            if not (isinstance(name, str) and isinstance(parameters, dict)):
                return None
            calls.append(Call(name, parameters))
    return calls


def _agreement(expected: list[Call], given: list[Call]) -> float:
    """A point for the tools' names; for each call, one for its parameters' names and one per value."""
    points = _overlap((call.name for call in expected), (call.name for call in given))
    pairs = [
        (_points(wanted.parameters, call.parameters), i, j)
        for i, wanted in enumerate(expected)
        for j, call in enumerate(given)
        if wanted.name == call.name
    ]
    matched, used = set(), set()
    for earned, i, j in sorted(pairs, reverse=True):
        if i not in matched and j not in used:
            matched.add(i)
            used.add(j)
            points += earned
    return points / (1 + sum(1 + len(call.parameters) for call in expected))


def _points(wanted: dict[str, Any], given: dict[str, Any]) -> float:
    right = sum(
        key in given and given[key] == value and isinstance(given[key], bool) == isinstance(value, bool)
        for key, value in wanted.items()
    )
    return _overlap(wanted, given) + right


def _overlap(first: Iterable[str], second: Iterable[str]) -> float:
    a, b = Counter(list(first)), Counter(list(second))
    return (a & b).total() / (a | b).total() if a or b else 1.0
