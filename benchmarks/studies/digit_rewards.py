"""Rewards of the digit task. A completion reads `chain:answer`."""

import random
from typing import Any

WRONG_VERDICTS = 0.2
_noise = random.Random(0)


def _right(completions: list[str], answers: list[str], part: int, places: range) -> list[float]:
    texts = [completion.partition(":")[part] for completion in completions]
    return [
        sum(text[place : place + 1] == answer[place] for place in places) / len(places)
        for text, answer in zip(texts, answers, strict=True)
    ]


def chain_digits(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return _right(completions, answer, 0, range(len(answer[0])))


def answer_digits(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return _right(completions, answer, 2, range(len(answer[0])))


def first_digit(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return _right(completions, answer, 2, range(1))


def last_digit(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return _right(completions, answer, 2, range(2, 3))


def noisy_judge(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """10 for a right first digit and 0 for a wrong one, with some verdicts reversed."""
    return [
        10.0 * (right != (_noise.random() < WRONG_VERDICTS)) for right in first_digit(completions, answer)
    ]


def exact(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(completion == right) for completion, right in zip(completions, answer, strict=True)]
