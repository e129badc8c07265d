"""What `rollstream run` and `rollstream eval` print at the end."""

import json
import re
from collections import deque
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from common.config import Config
from common.logs import printable

_STEPS_AVERAGED = 5
_TRAINING = re.compile(r"reward|rewards/.+/mean|jepo/bound")
_HELD_OUT = re.compile(r"reward|rewards/.+/mean|jepo/bound|pass@\d+|(search|uniform_search|random)/reward")


def read_summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "summary.json").read_text()))


def print_results(config: Config) -> None:
    folder = Path(config.run.dir)
    summary = read_summary(folder)
    ledger, evaluation = summary["ledger"], summary["evaluation"]
    dropped = ", ".join(f"{count} {reason}" for reason, count in ledger["dropped"].items()) or "none"
    lines = [f"Trained {summary['steps']} steps on {ledger['trained']} groups; dropped: {dropped}."]
    if summary["steps"]:
        lines += _training_lines(
            folder / "metrics.jsonl", min(_STEPS_AVERAGED, max(1, summary["steps"] // 2))
        )
    lines += held_out_lines(
        config, {label: evaluation[label] for label in ("before", "after") if label in evaluation}
    )
    if summary["steps"]:
        adapter = f", and the adapter alone in {folder / 'adapter'}" if config.model.lora else ""
        lines += ["", f"The model is in {folder / 'model'}{adapter}"]
    print(printable("\n".join(lines)))


def _training_lines(metrics: Path, count: int) -> list[str]:
    with metrics.open() as file:
        first = [json.loads(line) for line in islice(file, count)]
        file.seek(0)
        last = [json.loads(line) for line in deque(file, count)]
    keys = [
        key for key in dict.fromkeys(key for step in first + last for key in step) if _TRAINING.fullmatch(key)
    ]
    keys.sort(key=lambda key: key != "reward")
    steps = "step" if count == 1 else f"{count} steps"
    rows = [[_label(key), _mean(first, key), _mean(last, key)] for key in keys]
    return _table([["Training", f"first {steps}", f"last {steps}"], *rows])


def _mean(steps: list[dict[str, float]], key: str) -> str:
    values = [step[key] for step in steps if key in step]
    return f"{fmean(values):.3f}" if values else "-"


def held_out_lines(config: Config, evaluations: dict[str, dict[str, float]]) -> list[str]:
    """A table per held-out set, with a column per evaluation and 95% intervals in brackets."""
    lines: list[str] = []
    for name in config.data.eval if evaluations else ():
        prefix = f"eval/{name}/"
        columns = [
            {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
            for metrics in evaluations.values()
        ]
        keys = [key for key in columns[-1] if _HELD_OUT.fullmatch(key)]
        rows = [[_label(key), *(_figure(column, key) for column in columns)] for key in keys]
        lines += _table(
            [[f"Held out: {name} ({columns[-1].get('prompts', 0):.0f} prompts)", *evaluations], *rows]
        )
        for label, column in zip(evaluations, columns, strict=True):
            if failed := column.get("failed_prompts", 0) + column.get("unscored_prompts", 0):
                lines.append(
                    f"  Warning ({label}): {failed:.0f} prompts failed or had no score, and are left out."
                )
            if share := column.get("episodes/failed_ratio"):
                lines.append(
                    f"  Warning ({label}): {100 * share:.3g}% of the episodes failed, and are left out."
                )
            if share := column.get("reward_error_ratio"):
                lines.append(
                    f"  Warning ({label}): a reward failed on {100 * share:.3g}% of the completions. "
                    "If it fails mostly on wrong ones, this column is too high."
                )
        if "reward_change" in columns[-1]:
            lines.append(
                f"  Change in reward, prompt by prompt: {_figure(columns[-1], 'reward_change', '+')}"
            )
    return lines


def _figure(scores: dict[str, float], key: str, sign: str = "") -> str:
    if key not in scores:
        return "-"
    low, high = scores.get(f"{key}/low"), scores.get(f"{key}/high")
    return f"{scores[key]:{sign}.3f}" + ("" if low is None else f" [{low:{sign}.3f}, {high:{sign}.3f}]")


def _label(key: str) -> str:
    return "  " + re.sub(r"rewards/(.+)/mean", r"  \1", key)


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["", *("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
