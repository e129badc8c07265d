"""Which columns of a source hold the prompt, the answer and the reference."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from common.config.data import Layout
from common.errors import InputError
from learner.data.tables import DatasetRow
from learner.data.tables.names import ANSWER_NAMES, PROMPT_NAMES, fold

# Braces around anything but a name stay as they are, as in `\boxed{}` or `{"a": 1}`.
_PLACEHOLDER = re.compile(r"\{\{(\w[\w .-]*)\}\}|\{([^\W\d][\w .-]*)\}")
_LATEX = re.compile(r"(\\[A-Za-z]+(\{[^{}]*\})*|[_^])$")
_LISTED = 30
_MISSING = object()


class Columns(NamedTuple):
    prompt: str | None
    """None where a template makes the prompt, or an agent's rows have none."""
    placeholders: frozenset[str]
    answer: str | None
    reference: str | None


def find_key(row: DatasetRow, name: str) -> str | None:
    """The row's key for a column name, ignoring case and spacing."""
    if name in row:
        return name
    folded = fold(name)
    return next((key for key in row if fold(key) == folded), None)


def get(row: DatasetRow, name: str | None, default: Any = None) -> Any:
    """A column's value, where `a.b` may reach into a nested one."""
    if name is None:
        return default
    if (key := find_key(row, name)) is not None:
        return row[key]
    outer, dot, inner = name.partition(".")
    nested = parse_nested(get(row, outer)) if dot else None
    return get(nested, inner, default) if isinstance(nested, dict) else default


def parse_nested(value: Any) -> Any:
    """Parse a cell that holds an object, or a list of objects, as JSON text. Return others unchanged."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*)?\{", value):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def placeholders(template: str) -> list[str]:
    return [match[2] for match in _PLACEHOLDER.finditer(template) if match[2]]


def fill(template: str, names: frozenset[str], row: DatasetRow) -> str:
    """Fill a template in one pass, so that braces in a value stay text. A missing value is a `KeyError`."""

    def value(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        if match[2] not in names:
            return match[0]
        if (found := get(row, match[2])) is None:
            raise KeyError(match[2])
        return as_text(found)

    return _PLACEHOLDER.sub(value, template)


def recognise(
    layout: Layout, rows: Sequence[DatasetRow], where: str, reference: bool, for_agent: bool = False
) -> Columns:
    """Find the columns in a sample of rows. Raises `InputError` where that would be a guess."""
    finder = _Finder(rows, where)
    if layout.template:
        prompt, names = None, finder.template_columns(layout.template)
    elif for_agent:  # which writes its own prompts, so a row needs none
        usual = next(iter(finder.candidates(PROMPT_NAMES)), None)
        prompt, names = finder.named(layout, "prompt_column") or usual, frozenset()
    else:
        prompt, names = finder.named(layout, "prompt_column") or finder.prompt(), frozenset()
    answer = finder.named(layout, "answer_column") or finder.answer(prompt)
    return Columns(prompt, names, answer, finder.named(layout, "reference_column") if reference else None)


def require_column(layout: Layout, setting: str, rows: Sequence[DatasetRow], where: str) -> None:
    """Raise `InputError` if no row has the column that this setting names."""
    _Finder(rows, where).named(layout, setting)


class _Finder:
    def __init__(self, rows: Sequence[DatasetRow], where: str) -> None:
        self.rows, self.where = rows, where
        self.names = list(dict.fromkeys(key for row in rows for key in row))

    def refuse(self, problem: str, fix: str) -> InputError:
        listed = ", ".join(f"{name!r:.60}" for name in self.names[:_LISTED]) or "none"
        more = ", ..." if len(self.names) > _LISTED else ""
        return InputError(f"{self.where}: {problem}; its columns are {listed}{more}; {fix}")

    def has(self, name: str) -> bool:
        return any(get(row, name, default=_MISSING) is not _MISSING for row in self.rows)

    def named(self, layout: Layout, setting: str) -> str | None:
        """The column that this setting names, if it is set."""
        name: str | None = getattr(layout, setting)
        if name and not self.has(name):
            raise self.refuse(f"there is no column '{name}'", f"change data.{setting}")
        return name

    def template_columns(self, template: str) -> frozenset[str]:
        names = frozenset(name for name in placeholders(template) if self.has(name))
        for match in _PLACEHOLDER.finditer(template):
            if match[2] and match[2] not in names and not _LATEX.search(template, 0, match.start()):
                fix = f"change data.template, or write {{{match[0]}}} to keep the braces"
                raise self.refuse(f"there is no column for the template's {match[0]}", fix)
        if not names:
            raise self.refuse("the template names no column", "write one in braces, as in {question}")
        return names

    def candidates(self, tiers: Sequence[Sequence[str]], taken: str | None = None) -> list[str]:
        for tier in tiers:
            found = [name for usual in tier for name in self.names if fold(name) == usual and name != taken]
            found += [usual for usual in tier if "." in usual and self.has(usual)]
            found = [name for place, name in enumerate(found) if not self.respells(name, found[:place])]
            filled = [name for name in found if any(get(row, name) not in (None, "") for row in self.rows)]
            if filled:
                return filled
            if found and tiers is PROMPT_NAMES:
                return found[:1]
        return []

    def respells(self, name: str, others: list[str]) -> bool:
        """Rows may spell one column in two ways; two spellings in one row are two columns."""
        alike = [other for other in others if fold(other) == fold(name)]
        return any(not any(name in row and other in row for row in self.rows) for other in alike)

    def prompt(self) -> str:
        fix = "set data.prompt_column, or data.template to combine several"
        found = self.candidates(PROMPT_NAMES)
        if not found:
            raise self.refuse("no column has a usual name for a prompt", fix)
        first, others = found[0], found[1:]
        # TRL and verl read `prompt`, which is commonly made from a column that stays beside it.
        is_chat = fold(first) == "prompt" and isinstance(get(self.rows[0], first), list)
        if is_chat or all(self.contains(first, other) for other in others):
            return first
        raise self.refuse(f"the prompt could be {' or '.join(map(repr, found))}", fix)

    def contains(self, outer: str, inner: str) -> bool:
        def words(value: Any) -> str:
            if isinstance(value, list):
                return " ".join(as_text(turn.get("content")) for turn in value if isinstance(turn, dict))
            return as_text(value).strip()

        return all(words(get(row, inner)) in words(get(row, outer)) for row in self.rows)

    def answer(self, prompt: str | None) -> str | None:
        found = self.candidates(ANSWER_NAMES, prompt)
        if any(get(row, other) != get(row, found[0]) for other in found[1:] for row in self.rows):
            raise self.refuse(
                f"the answer could be {' or '.join(map(repr, found))}", "set data.answer_column"
            )
        return found[0] if found else None
