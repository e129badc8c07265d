"""A run in a notebook's cell: a progress bar, the reward curve, warnings and the log.

It is plain HTML, replaced in place, so it needs no widgets and stays in a saved notebook.
"""

import math
import re
import sys
import threading
from collections import deque
from html import escape
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rollstream.own_common import import_common

from .curve import Point, curve
from .result import read_steps

if TYPE_CHECKING:
    from common import logs
else:
    logs = import_common("logs")

_HELD_OUT = re.compile(r"eval/([^/]+)/reward")
_LINE_CHARACTERS = 4000


def in_notebook() -> bool:
    """Imports nothing: in a kernel, IPython is loaded. Its shell for terminals has no kernel."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Cell:
    """The thread that reads the log calls `take`. Another draws, so that drawing never holds up the log."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._lock, self._is_stale = run_dir, threading.Lock(), False
        self._phase, self._step, self._steps, self._metric = "starting", 0, None, "reward"
        self._training: list[Point] = []
        self._held_out: dict[str, dict[float, float]] = {}
        self._seconds: deque[float] = deque(maxlen=20)
        self._warnings: deque[str] = deque(maxlen=5)
        self._log: deque[str] = deque(maxlen=50)
        self._results: deque[str] = deque(maxlen=200)
        self._dashboard = ""
        self._display = sys.modules["IPython.display"].display(self._bundle(), raw=True, display_id=True)

    def take(self, line: dict[str, Any]) -> None:
        with self._lock:
            self._is_stale, said = True, (line["role"], line["event"])
            if said == ("learner", "ready"):  # after a resume or a rewind, the folder has the curve so far
                self._phase, self._step, self._training, self._held_out = "running", line["step"], [], {}
                for metrics in read_steps(self._run_dir):
                    if metrics["step"] <= self._step:
                        self._add_step(metrics)
            elif said == ("learner", "step"):
                self._step, self._steps = line["step"], line["steps"]
                self._add_step(line["metrics"])
                return
            elif said == ("learner", "evaluated"):
                self._add_evaluation(line["metrics"])
            elif said == ("run", "dashboard"):
                self._dashboard = line["url"]
            if "timestamp" not in line:
                self._results.append(logs.printable(line["event"])[:_LINE_CHARACTERS])
                return
            text = logs.render_for_people(None, "", {k: v for k, v in line.items() if k != "metrics"})
            (self._warnings if line["level"] in ("warning", "error") else self._log).append(
                text[:_LINE_CHARACTERS]
            )

    def _add_step(self, metrics: dict[str, float]) -> None:
        # An algorithm without rewards reports the bound that it raises, or the loss or KL that it lowers.
        own = (name for name in metrics if re.fullmatch(r"\w+/(bound|loss|kl)", name))
        key = "reward" if "reward" in metrics else next(own, "")
        if key and math.isfinite(metrics[key]):
            self._metric = key
            self._training.append((metrics["step"], metrics[key]))
        self._seconds.append(metrics.get("step_time", 0))
        self._add_evaluation(metrics)

    def _add_evaluation(self, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            found = _HELD_OUT.fullmatch(key)
            if found and math.isfinite(value) and (step := metrics.get(f"eval/{found[1]}/step")) is not None:
                self._held_out.setdefault(found[1], {})[step] = value

    def end(self, phase: str) -> None:
        with self._lock:
            self._phase, self._dashboard, self._is_stale = phase, "", True
        self.redraw()

    def redraw(self) -> None:
        with self._lock:
            bundle, self._is_stale = self._is_stale and self._bundle(), False
        if bundle:
            self._display.update(bundle, raw=True)

    def _bundle(self) -> dict[str, str]:
        words = [self._phase, f"step {self._step}" + (f"/{self._steps}" if self._steps else "")]
        words += [f"{self._metric} {value:.3g}" for _, value in self._training[-1:]]
        if self._phase == "running" and self._steps and self._seconds:
            minutes = math.ceil((self._steps - self._step) * fmean(self._seconds) / 60)
            words.append(f"{minutes // 60} h {minutes % 60} min left".removeprefix("0 h "))
        status, results = " · ".join(words), "\n".join(self._results)
        done = f' value="{self._step}" max="{self._steps}"' if self._steps else ""
        held_out = {name: sorted(scores.items()) for name, scores in self._held_out.items()}
        html = [
            f"<progress{done}></progress> " if done or self._phase in ("starting", "running") else "",
            escape(status),
            f' · <a href="{escape(self._dashboard)}" target="_blank">dashboard</a>'
            if self._dashboard
            else "",
            curve(self._metric, self._training, held_out),
            _block("\n".join(self._warnings)),
            _block(results),
            "<details><summary>Log</summary>{}</details>".format(_block("\n".join(self._log))),
        ]
        return {"text/html": f"<div>{''.join(html)}</div>", "text/plain": f"{status}\n{results}".strip()}


def _block(text: str) -> str:
    return f'<pre style="white-space: pre-wrap">{escape(text)}</pre>' if text else ""
