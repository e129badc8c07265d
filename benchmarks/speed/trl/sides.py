"""Running one side once, and what is read from its run folder."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from common.config import dump_config
from rollstream import Config, load_config
from rollstream.children import ROLLSTREAM

from .workloads import read_rows


@dataclass(frozen=True)
class Run:
    folder: Path
    start_up_s: float
    """From the command until sampling can begin."""
    seconds: dict[int, float]
    """From then until the end of each step."""
    tokens: float
    """Completion tokens trained on."""

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / max(self.seconds.values())


def run_ours(config: Config, folder: Path) -> Run:
    return _run(config, folder, [*ROLLSTREAM, "run"], [])


def run_trl(config: Config, folder: Path, kind: str, options: dict[str, Any]) -> Run:
    return _run(config, folder, [sys.executable, "-m", f"{__package__}.peer"], [kind, json.dumps(options)])


def _run(config: Config, folder: Path, program: list[str], arguments: list[str]) -> Run:
    folder.mkdir()
    file, log = folder / "config.yaml", folder / "log.txt"
    file.write_text(dump_config(load_config(config, f"run.dir={folder / 'run'}")))
    started = time.time()
    with log.open("w") as output:
        status = subprocess.run([*program, file, *arguments], stdout=output, stderr=output).returncode
    if status:
        raise RuntimeError(f"{folder.name} failed:\n{log.read_text()[-3000:]}")
    events = [json.loads(line) for line in log.read_text().splitlines() if line.startswith('{"')]
    ready = next(e for e in events if (e.get("role"), e.get("event")) == ("generator", "ready"))
    began = datetime.fromisoformat(ready["timestamp"]).timestamp()
    metrics = read_rows(folder / "run" / "metrics.jsonl")
    seconds = {line["step"]: line["time"] - began for line in metrics}
    return Run(folder / "run", began - started, seconds, metrics[-1]["num_tokens"])
