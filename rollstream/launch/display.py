"""What `rollstream run` shows: the roles' logs, and on a terminal a progress bar for most step lines."""

import contextlib
import json
import sys
from datetime import datetime
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from common.logs import configure_logs, render_for_people, write_line

_FIGURES = ("reward", "bound", "loss", "kl", "staleness")
_STEP_LINES = 20
_STEPS_WITHOUT_END = 1000
_IGNORE_CLOSED_TERMINAL = contextlib.suppress(OSError)


class Display:
    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._progress = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=Console(stderr=True),
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not self._terminal,
        )
        self._bar = self._progress.add_task("", total=None, visible=False)

    def __enter__(self) -> Self:
        self._progress.start()
        configure_logs("run", self._print if self._terminal else write_line)
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal:
            with _IGNORE_CLOSED_TERMINAL:
                self._progress.stop()

    def show(self, event: dict[str, Any]) -> None:
        now = datetime.now().astimezone().isoformat()
        if not self._terminal:
            write_line(json.dumps({"level": "info", "timestamp": now, **event}))
        elif event["event"] == "step" and event["role"] == "learner":
            with _IGNORE_CLOSED_TERMINAL:
                self._advance(event)
            if event["step"] % max(1, (event["steps"] or _STEPS_WITHOUT_END) // _STEP_LINES) == 0:
                self._print(render_for_people(None, "", event | {"timestamp": now}))
        else:
            self._print(render_for_people(None, "", {"level": "info", **event, "timestamp": now}))

    def _advance(self, event: dict[str, Any]) -> None:
        if not self._progress.tasks[0].visible:  # steps before a resume say nothing about speed
            self._progress.reset(self._bar, completed=event["step"], total=event["steps"], visible=True)
        figures = [f"{name} {event[name]:.3g}" for name in _FIGURES if name in event]
        self._progress.update(self._bar, completed=event["step"], description="  ".join(figures))

    def _print(self, line: str) -> None:
        with _IGNORE_CLOSED_TERMINAL:
            self._progress.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
