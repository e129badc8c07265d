"""Warnings about suspicious rows, such as a spreadsheet's row of totals or a twice-templated prompt.

The rows are still used, since each could be intended. `check` and the learner print the warnings.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import structlog

from common.config import Config
from common.decimal_comma import may_have_decimal_comma, must_have_decimal_comma, with_decimal_point
from learner.data.tables import BrokenRow

from .columns import as_text, get
from .prompts import Unusable
from .source import DataSource

log = structlog.get_logger()

_EDGE_ROWS, _SAMPLE_ROWS = 3, 1000
_SUMMARY = re.compile(
    r"((grand|sub)[ -]?)?totals?( [^\W\d]+)?|sum|summe|gesamt(summe)?|somme|suma|totale|totaal"
    r"|average|mean|итого|всего|合计|总计|合計|합계",
    re.IGNORECASE,
)
_UNIT = re.compile(
    r"[(\[].*[)\]]|[-–—:=]+|[%€$£]|text|str(ing)?|int(eger)?|float|numeric|number|units?|none|n/a",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+−]?[$€£]? ?\d[\d.,\s]*%?")
_WITH_POINT = re.compile(r"-?\d+\.(\d\d?|\d{4,})")
_EITHER_WAY = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_NOT_THE_NUMBER = {
    "a negative number as accountants write it": r"\([$€£]?\d[\d.]*\)|\d[\d.,]*-",
    "a number that a spreadsheet has kept as text": r'="-?\d[\d.]*"|\'-?\d[\d.]*',
    "a spreadsheet's error or a missing value": r"#[A-Z/0]+[!?]?|[Nn]/[Aa]|NA|[Nn]a[Nn]|null|NULL",
    "a fraction that a spreadsheet took for a date": r"\d\d?[-. ]+[A-Z][a-z]{2}|[A-Z][a-z]{2}-\d\d",
}


class _ExaminedRow(NamedTuple):
    place: int
    origin: str
    cells: dict[str, str]
    """The first characters of each cell that is not empty."""
    answer: str
    final_turn: str
    templated_twice: bool


def log_doubt(doubt: str) -> None:
    log.warning("doubtful data", detail=doubt)


def doubts_about(source: DataSource, config: Config) -> list[str]:
    """Examine both ends of a source, where spreadsheets have their extra rows, and a sample between."""
    if source.table.size is None:
        return []  # generated rows, such as reasoning-gym's
    ends = [*range(len(source))[:_EDGE_ROWS], *range(len(source))[-_EDGE_ROWS:]]
    rows = [row for index in sorted({*ends, *source.spread(_SAMPLE_ROWS)}) if (row := _read(source, index))]
    return [
        *_about_images(source, config),
        *_about_templates(rows),
        *_about_answers(rows),
        *_about_decimal_commas(rows, config),
        *_about_numbers(rows),
        *_about_extra_rows(rows, source.columns.prompt),
    ]


def _read(source: DataSource, index: int) -> _ExaminedRow | None:
    try:
        origin, row = source.table[index]
        content, final_turn = source.maker.content(row, source.columns)
    except (Unusable, BrokenRow):
        return None  # these are counted when they are skipped
    cells = {name: text for name, value in row.items() if (text := _start(value))}
    answer = as_text(get(row, source.columns.answer))[:1000]
    twice = source.maker.templates_twice(content)
    return _ExaminedRow(index, origin, cells, answer, as_text(final_turn)[:1000], twice)


def _start(value: Any) -> str:
    return "…" if isinstance(value, list | dict) else as_text(value)[:100].strip()


def _some(found: list[_ExaminedRow], rows: list[_ExaminedRow]) -> str:
    return f"{len(found):,} of {len(rows):,} rows examined, such as {found[0].origin},"


def _about_images(source: DataSource, config: Config) -> Iterator[str]:
    if source.has_images and not source.shows_images and config.images.enabled:
        yield (
            f"{source.table.name} has images, but the model does not see them: it takes none, or the run "
            "began without them. If that is intended, set images.enabled=false."
        )


def _about_templates(rows: list[_ExaminedRow]) -> Iterator[str]:
    if found := [row for row in rows if row.templated_twice]:
        yield (
            f"In {_some(found, rows)} the text seems to be in a chat template already, so the model sees two "
            "templates. Give plain messages, or set data.chat=false to send the text as it is."
        )


def _about_answers(rows: list[_ExaminedRow]) -> Iterator[str]:
    turns, answers = [row.final_turn for row in rows if row.final_turn], {row.answer for row in rows}
    if len(turns) > 1 and len(set(turns)) == 1:
        fate = "is taken for the answer" if answers == {""} else "is left out"
        yield (
            f"Every final assistant turn examined is the same, {turns[0]!r:.60}, and {fate}. If the reply "
            "should continue it, set data.continue_final_message=true."
        )
    elif len(rows) >= 10 and len(answers) == 1 and rows[0].answer:
        yield (
            f"Every row examined, from {rows[0].origin} on, has the same answer, {rows[0].answer!r:.60}. "
            "Is data.answer_column right?"
        )


def _about_decimal_commas(rows: list[_ExaminedRow], config: Config) -> Iterator[str]:
    if any(reward.args.get("decimal_comma") for reward in config.rewards):
        return
    found = [row for row in rows if may_have_decimal_comma(row.answer)]
    if 4 * len(found) <= sum(bool(_WITH_POINT.fullmatch(row.answer)) for row in rows):
        return  # among many decimal points, a comma makes a list
    if any(reward.use == "math" for reward in config.rewards):  # it reads those that can be nothing else
        found = [row for row in found if not must_have_decimal_comma(row.answer)]
        found += [row for row in rows if _EITHER_WAY.fullmatch(row.answer)]
    if found:
        answer = found[0].answer
        yield (
            f"In {_some(found, rows)} the answer may be written with a decimal comma: a reply of "
            f"{with_decimal_point(answer)!r:.40} may be marked wrong for {answer!r:.40}. If so, save the "
            "answers with decimal points, or use the math reward with args: {decimal_comma: true}."
        )


def _about_numbers(rows: list[_ExaminedRow]) -> Iterator[str]:
    """Where most answers are numbers, warn of those that a spreadsheet has mangled."""
    numbers = sum(bool(_NUMBER.fullmatch(row.answer)) for row in rows)
    for what, pattern in _NOT_THE_NUMBER.items():
        found = [row for row in rows if re.fullmatch(pattern, row.answer)]
        if found and (numbers or what.endswith("as text")) and 2 * (numbers + len(found)) > len(rows):
            yield (
                f"In {_some(found, rows)} the answer looks like {what}, {found[0].answer!r:.40}, so a right "
                "reply would be marked wrong. If so, write it as a plain number."
            )


def _about_extra_rows(rows: list[_ExaminedRow], prompt_column: str | None) -> Iterator[str]:
    totals = [row for row in rows if _is_summary(row, prompt_column)]
    if totals and len(totals) <= max(2, len(rows) // 4) and len(totals) < len(rows):  # more are a category
        yield _extra(totals[-1], "a row of totals")
    elif len(rows) > 2 and not rows[-1].answer and all(row.answer for row in rows[:-1]):
        yield _extra(rows[-1], "a footnote, since it alone has no answer")
    if len(rows) > 1 and rows[0].place == 0 and _is_units(rows[0], rows[1:], prompt_column):
        yield _extra(rows[0], "a row of units or a second header")


def _extra(row: _ExaminedRow, kind: str) -> str:
    cells = " | ".join(row.cells.values())
    return f"{row.origin} looks like {kind} ({cells!r:.80}), but is used as a prompt. If so, delete it."


def _is_summary(row: _ExaminedRow, prompt_column: str | None) -> bool:
    """Whether the first cell, or the prompt, is a label such as `Total` or `Total (40 rows):`."""
    labels = [*list(row.cells.values())[:1], row.cells.get(prompt_column or "", "")]
    return any(_SUMMARY.fullmatch(re.sub(r"\(.*\)|[:*]", "", label).strip()) for label in labels)


def _is_units(row: _ExaminedRow, others: list[_ExaminedRow], prompt_column: str | None) -> bool:
    """Whether a row alone consists of units and types, or has a label above a column of numbers."""

    def only_units(each: _ExaminedRow) -> bool:
        return all(_UNIT.fullmatch(cell) for cell in each.cells.values())

    def words(each: _ExaminedRow) -> int:
        return len(each.cells.get(prompt_column or "", "").split())

    above_numbers = any(
        not re.search(r"\d", cell) and all(_NUMBER.fullmatch(other.cells.get(name, "")) for other in others)
        for name, cell in row.cells.items()
    )
    return (only_units(row) and not any(map(only_units, others))) or (above_numbers and words(row) <= 3)
