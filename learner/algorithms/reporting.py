"""What an algorithm adds to the dashboard, the results, the alerts and `rollstream check`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from common.config import Config
from common.messages import Prompt


class Chart(NamedTuple):
    section: str
    title: str
    help: str
    series: dict[str, str]
    """From a pattern of metric names to a label, which may refer to the pattern's groups."""


class ShareAlert(NamedTuple):
    """An alert for a metric between 0 and 1 that stays high."""

    metric: str
    name: str
    text: str
    advice: str


class CheckSection(NamedTuple):
    title: str
    lines: list[str]
    facts: dict[str, Any]
    """For `--json`."""
    warnings: list[str]


class Reporting(NamedTuple):
    objective: str = ""
    """The metric that the algorithm optimises, if that is not the reward."""
    objective_title: str = ""
    minimises: bool = False
    held_out: Sequence[str] = ()
    """More evaluation metrics for the table of results."""
    charts: Sequence[Chart] = ()
    """Each is new in the section Learning, or adds its series to the standard chart of that title."""
    alerts: Callable[[Config], list[ShareAlert]] = lambda _: []
    check: Callable[[Config, Any, list[Prompt]], CheckSection] | None = None
    """Called with the settings, the tokenizer and a few prompts."""
