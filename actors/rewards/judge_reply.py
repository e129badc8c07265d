"""Reading a judge's mark from its reply."""

import json
import re
from typing import Any

from .base import parse_json

RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "mark",
        "strict": True,
        "schema": {
            "type": "object",
            # In this order, so that the judge reasons before it decides.
            "properties": {"reasoning": {"type": "string"}, "score": {"type": "number"}},
            "required": ["reasoning", "score"],
            "additionalProperties": False,
        },
    },
}

_FINISHED = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence")
_NUMBER = r"-?\d{1,9}+(?:[.,]\d{1,9}+)?+"
_VALUE = rf"(?P<mark>{_NUMBER})(?:[\]*]{{0,4}} ?(?:/|out of) ?(?P<top>{_NUMBER}))?+"
# Not a range, as in "7-8", nor a mark that is only spoken of, as in "Score: 10 would need a proof".
_GIVEN = r"(?!\w|%| ?[-–] ?\d| (?:to|or) \d|[\]*\"']{0,4} (?:would|could|needs|requires|means|is|if)\b)"
_LABELLED = rf"(?:score|rating)[ *\"']{{0,4}}[:=>][\s*\"'\[]{{0,9}}{_VALUE}{_GIVEN}"
_FORMS = [
    re.compile(rf"(?:^[ *#<]{{0,9}}|\b(?:final|overall|total|rather)[ *]{{1,4}}){_LABELLED}", re.I | re.M),
    re.compile(rf"\b{_LABELLED}", re.I),
    re.compile(
        rf"(?:^|\b(?:the|my|its|final) )(?:score|rating)(?: is)?[ *\[]{{1,9}}{_VALUE}{_GIVEN}", re.I | re.M
    ),
    re.compile(rf"\A{_VALUE}\.?\Z"),
]
"""From the surest to the least sure."""


class NoMark(Exception):
    """Why a reply holds no mark, and the part of the reply that shows it."""


def read_mark(body: str, lowest: float, highest: float) -> float:
    """The mark in the body of a chat completion. Raises `NoMark`."""
    text = _finished_text(body)
    mark = _in_json(text)
    if mark is None:
        text = text.rpartition("</think>")[2].strip()
        if "<think>" in text:
            raise NoMark("the reply ended inside <think>", text)
        mark = _in_json(text)
    if mark is None:
        mark = _in_prose(text, highest)
    if mark is None or not lowest <= mark <= highest:
        raise NoMark(f"the reply had no 'Score: N' with one N from {lowest:g} to {highest:g}", text)
    return mark


def _finished_text(body: str) -> str:
    try:
        choice = json.loads(body)["choices"][0]
        content, reason = choice["message"]["content"], choice.get("finish_reason")
        if isinstance(content, list):  # parts of other types hold the judge's thinking
            content = "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise NoMark("the reply was not a chat completion", body) from None
    text = "" if content is None else str(content)
    if reason not in _FINISHED:
        hint = "; allow more tokens in args.body" if reason == "length" else ""
        raise NoMark(f"the reply was cut off (finish_reason {reason!r:.40}{hint})", text)
    return text.strip()


def _in_json(text: str) -> float | None:
    """Only the key counts, since the reasoning beside it may quote a mark that the policy wrote."""
    text = text.removeprefix("```json").strip("`").strip()
    try:
        found: Any = parse_json(text)
    except ValueError:
        if text.startswith('{"') and "}" not in text:
            raise NoMark("the reply ended inside its JSON", text) from None
        return None
    if not isinstance(found, dict):
        return None
    mark = next((value for key, value in found.items() if key.lower() in ("score", "rating")), None)
    if type(mark) is float or re.fullmatch(r"-?\d{1,9}(\.\d+)?", str(mark)):
        return float(str(mark))
    if mark is not None or "reasoning" in found:
        raise NoMark("the reply's JSON had no number as its 'score'", text)
    return None


def _in_prose(text: str, highest: float) -> float | None:
    """Marks that disagree are no mark, unless the judge ends on one of them in the form asked for."""
    for form in _FORMS:
        if found := list(form.finditer(text)):
            last = found[-1]
            closing = form is _FORMS[0] and not re.search(r"\w", text[last.end() :].partition("</")[0])
            if last["top"] and _number(last["top"]) != highest:
                return None
            agreed = len({_number(each["mark"]) for each in found}) == 1
            return _number(last["mark"]) if agreed or closing else None
    return None


def _number(text: str) -> float:
    return float(text.replace(",", "."))
