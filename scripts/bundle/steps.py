"""Running the bundle's steps against one deadline, and reporting each."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

_GRACE_S = 5
"""For a step that is interrupted to say how far it came."""
_SHOWN_LINES = 30


@dataclass(frozen=True)
class Step:
    name: str
    arguments: list[str]
    """Of Python."""
    weight: float = 1
    """Its share of the time. What a step does not use goes to the later ones."""


@dataclass(frozen=True)
class Outcome:
    result: str
    seconds: float
    output: str

    @property
    def passed(self) -> bool:
        return self.result == "passed"


@dataclass
class Report:
    """report.md and steps.log, written again after each step so that a check that is killed leaves them."""

    folder: Path
    facts: dict[str, str] = field(default_factory=dict)
    outcomes: dict[str, Outcome | None] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return all(outcome and outcome.passed for outcome in self.outcomes.values())

    def write(self) -> None:
        ended = {name: outcome for name, outcome in self.outcomes.items() if outcome}
        verdict = "unfinished" if len(ended) < len(self.outcomes) else "passed" if self.passed else "FAILED"
        lines = [f"# Rollstream's check: {verdict}", ""]
        lines += [f"- {name}: {value}" for name, value in self.facts.items()]
        lines += ["", "| Step | Result | Seconds |", "|---|---|---|"]
        for name, each in self.outcomes.items():
            lines.append(
                f"| {name} | {each.result} | {each.seconds:.0f} |" if each else f"| {name} | not run | |"
            )
        for name, outcome in ended.items():
            lines += ["", f"## {name}", ""]
            lines += [f"    {line}" for line in outcome.output.splitlines()[-_SHOWN_LINES:]]
        whole = "".join(f"==> {name}\n{outcome.output}\n" for name, outcome in ended.items())
        (self.folder / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (self.folder / "steps.log").write_text(whole, encoding="utf-8")


@dataclass(frozen=True)
class Runner:
    folder: Path
    """The steps' working folder."""
    scratch: Path
    env: dict[str, str]

    def run_all(self, steps: list[Step], deadline: float, report: Report) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        report.outcomes.update(dict.fromkeys(step.name for step in steps))
        report.write()
        for place, step in enumerate(steps):
            share = step.weight / sum(later.weight for later in steps[place:])
            outcome = self.run(step.arguments, max(0, share * (deadline - time.monotonic()) - _GRACE_S))
            print(f"{step.name}: {outcome.result}, {outcome.seconds:.0f} s", flush=True)
            report.outcomes[step.name] = outcome
            report.write()

    def run(self, arguments: list[str], limit_s: float) -> Outcome:
        start, log = time.monotonic(), self.scratch / "output"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = process.wait(limit_s)
            result = "passed" if status == 0 else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            result = "FAILED: out of time"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return Outcome(result, time.monotonic() - start, log.read_text(encoding="utf-8", errors="replace"))
