"""Finding the one answer that a text gives, and reading plain numbers exactly.

This runs in the worker, so each pattern is bounded, or takes linear time on any text.
"""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from .base import last_block

_LONGEST_NUMBER = 10_000
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++)?"
_FRACTION = r"\\[dt]?frac ?(?:\{-?\d++\}|\d) ?(?:\{\d++\}|\d)"
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = "|".join(_SCALES)
_NUMBER = (
    rf"(?:-(?:\\?[$€£])?)?(?:(?:\d++ ?)?{_FRACTION}|(?:\d++ (?=\d++/\d))?{_DECIMAL}(?:/{_DECIMAL})?)"
    rf"(?:\^\{{?-?\d++\}}?)*+(?::\d\d\b)?+(?: ?\\?%| (?:{_SCALE})\b| ?[ap]m\b)?+"
)
# Not an exponent or part of a name; and the dash in "7-5" is no sign.
_IN_PROSE = re.compile(rf"(?<![\da-zA-Z^_])(?<!\^\{{)(?<![)}}](?=-))(?<!\.(?=\.)){_NUMBER}")
_LEADING = re.compile(
    rf"[\s*:]{{0,9}}(?:[a-z] ?= ?)?(?:[-+*/×÷()$\d., ]{{1,80}}= ?){{0,9}}(?:\\?[$€£])?({_NUMBER})"
    rf"(,? or \$?{_NUMBER}|,? \$?{_NUMBER}(?= ?(?:[.,\n\d]|or|$)))?+(?![\w\\^]| ?[-+*×÷] ?\$?\d)"
)
_LATEX = re.compile(
    r"\$\$([^$]{1,500}+)\$\$|(?<!\\)\$((?:\\\$|[^$\n]){1,500}+)\$(?!\d)"
    r"|\\\(((?:(?!\\[()]).){1,500}+)\\\)|\\\[((?:(?!\\[\[\]]).){1,500}+)\\\]",
    re.S,
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?\{| ([^\s$]++))")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|and|or|\\[()]){1,12}")
_STATED = re.compile(r"\banswer(?: is\b|\*{0,2}:)", re.I)
_WORD = re.compile(r"(?<![\\a-zA-Z{])(?!sqrt|pi\b|sin|cos|tan|log|ln\b)[a-zA-Z]{2,}+(?![({])")
_STYLE = re.compile(r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm)|mbox)\{([^{}]*+)\}")
_DECORATION = re.compile(r"\\?[$€£]|\^ ?\{?\\circ\}?|°|\\[!,;()\[\]]|^\*\*|\*\*$")
_UNIT = r"(?: (?!(?:pi|or)\b)[a-zA-Z]{2,}+(?:/[a-z]++)?(?:\^\{?[23]\}?)?){0,3}"
_PLAIN = re.compile(
    rf"([-+]?) ?(?:(\d++) ?(?=\\|\d++/))?(?:\\[dt]?frac ?(\{{-?\d++\}}|\d) ?(\{{\d++\}}|\d)"
    rf"|({_DECIMAL})(?: ?/ ?({_DECIMAL}))?)( ?\\?%)?(?: ({_SCALE})\b)?(?: ?([ap]m)\b)?{_UNIT}"
)


class Number(NamedTuple):
    value: Fraction
    percent: bool
    rounded: bool
    """It has six decimals or more, so it may stand for a number that no decimal spells."""
    half_of_day: str | None


def plain_number(text: str) -> Number | None:
    """A whole number, decimal or fraction, with any currency, unit or styling. Else None."""
    if len(text) > _LONGEST_NUMBER:
        return None
    text = _DECORATION.sub("", _STYLE.sub(r" \1", _tidy(text)).strip().rstrip("."))
    match = _PLAIN.fullmatch(" ".join(text.replace("\\ ", " ").split()))
    if not match or re.search(r"\d[eE][-+]?\d{4}", text):
        return None
    sign, whole, top, bottom, decimal, divisor, percent, scale, half_of_day = match.groups()
    if whole and not (top or divisor):
        return None
    numerator, denominator, integer = (
        Fraction(Decimal(part.strip("{}").replace(",", "")))
        for part in (top or decimal, bottom or divisor or "1", whole or "0")
    )
    if not denominator:
        return None
    value = (integer + numerator / denominator) * (-1 if sign == "-" else 1) * _SCALES.get(scale, 1)
    return Number(value, bool(percent), bool(re.search(r"\.\d{6}", text)), half_of_day)


def same_number(a: Number, b: Number) -> bool:
    """50% matches both 50 and 0.5, since references leave the sign out in both ways."""
    if {a.half_of_day, b.half_of_day} == {"am", "pm"}:
        return False
    pairs = [(a.value, b.value)]
    if a.percent != b.percent:
        pairs.append((a.value / 100, b.value) if a.percent else (a.value, b.value / 100))
    slack = Fraction(int(a.rounded or b.rounded), 10**6)
    return any(abs(x - y) <= slack * min(Fraction(1), 10 * abs(x)) for x, y in pairs)


def squeeze(text: str) -> str:
    """For comparing as text: without styling, or spaces other than those between digits."""
    text = " ".join(_STYLE.sub(r"\1", text).split())
    text = re.sub(r"(?<!\d) | (?!\d)|\\left|\\right|\$", "", text).replace("dfrac", "frac").rstrip(".")
    return text.lower() if text.isalpha() and len(text) > 2 else text


def reference_answer(text: str) -> str:
    """The answer in a reference, which may be a whole worked solution."""
    text = _tidy(text).strip()
    _, hashes, last = text.rpartition("####")
    if hashes and "\n" not in last.strip():
        return last.strip()
    if (marked := marked_answer(text, numeric=False)) is not None:
        return marked
    is_prose = not plain_number(text) and len(_WORD.findall(_STYLE.sub("", text))) >= 3
    return (find_answer(text, numeric=True) if is_prose else None) or _bare(text)


def marked_answer(text: str, numeric: bool) -> str | None:
    """What the last answer block, else the last box, else the last `####` holds."""
    text = _tidy(text)
    if (block := last_block(text, "answer")) is not None:
        if (boxed := _last_box(block)) is not None:
            return boxed
        if numeric and _WORD.search(block) and not plain_number(block):
            if _STATED.search(block) or len(set(_IN_PROSE.findall(block))) == 1:
                return _unmarked(block, numeric)
            return ""  # a sentence with no number, or with several to choose from
        return _bare(block)
    if (boxed := _last_box(text)) is not None:
        return boxed
    _, hashes, rest = text.rpartition("####")
    line = rest.strip().partition("\n")[0]
    if not hashes or re.match(r"\**\d++[.)] \**[a-zA-Z]", line):  # a Markdown heading
        return None
    return _leading(line, numeric)


def find_answer(text: str, numeric: bool) -> str | None:
    """The marked answer, else the one after "the answer is", else the last number or formula."""
    marked = marked_answer(text, numeric)
    return _unmarked(_tidy(text), numeric) if marked is None else marked


def _unmarked(text: str, numeric: bool) -> str | None:
    if stated := _last(_STATED, text):
        line = text[stated.end() :].lstrip(" *:\n").partition("\n")[0]
        if answer := _leading(line, numeric):
            return answer
        if not numeric:
            return _bare(line.partition(". ")[0])
    if not _WORD.search(_STYLE.sub("", text)) and (not numeric or re.search(r"[\\√π]|sqrt", text)):
        return _bare(text.rpartition("=")[2] if numeric else text)
    number, formula = _last(_IN_PROSE, text), _last(_LATEX, text)
    if formula and (not numeric or not number or formula.end() > number.start()):
        inside = formula[formula.lastindex or 0]
        if not numeric or re.search(r"[\\^]", inside):
            return inside.rpartition("=")[2] if numeric else inside
    if number and (numeric or _WORD.search(text)):
        word = text[: number.start() + 1].split()[-1] + text[number.start() :].split()[0][1:]
        is_formula = re.search(r"sqrt|\\pi|[√π]", word)  # the 3 of 2\sqrt{3} is no answer
        return _bare(word.rpartition("=")[2]) if is_formula else number[0]
    return None if numeric else _bare(text)


def _leading(line: str, numeric: bool) -> str | None:
    """The answer with which a line starts. Alternatives ("12 or 13") stay in, and so match nothing."""
    if formula := _LATEX.match(line):
        return formula[formula.lastindex or 0]
    sentence = line.partition(". ")[0]
    if not _WORD.search(_STYLE.sub("", sentence)) and (not numeric or re.search(r"[\\√π]|sqrt", sentence)):
        return _bare(sentence) or None
    match = _LEADING.match(line)
    return match[1] + re.sub(r"^ (?!or)", ", ", match[2] or "") if match else None


def _last_box(text: str) -> str | None:
    """Boxes side by side are one answer with several members. A box left open holds nothing."""
    members: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            members = []
        if box[1]:
            members.append(box[1])
            end = box.end()
            continue
        depth = 1
        for brace in re.compile(r"\\.|[{}]").finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                members.append(text[box.end() : brace.start()])
                end = brace.end()
                break
        else:
            return ""
    return ", ".join(dict.fromkeys(members)) if members else None


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return max(pattern.finditer(text), key=re.Match.start, default=None)


def _bare(text: str) -> str:
    text = text.strip().rstrip(".").strip("* ")
    formula = _LATEX.fullmatch(text)
    return formula[formula.lastindex or 0] if formula else text


def _tidy(text: str) -> str:
    return text.replace("\u2212", "-").replace("{,}", ",").replace(",\\!", ",")
