"""What `rollstream run` and `rollstream eval` print at the end."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from common.config import Config
from common.logs import printable
from learner.algorithms import OBJECTIVES, REPORTING
from learner.monitoring.history import History, Line, column, learning_keys
from learner.rewind.record import read_rewinds
from rollstream.run_status import read_folder

_STEPS_AVERAGED = 5
_HELD_OUT = re.compile(r"reward|rewards/.+/mean|pass@\d+")


def read_summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "summary.json").read_text()))


def print_results(config: Config) -> None:
    folder = Path(config.run.dir)
    summary = read_summary(folder)
    ledger, evaluation = summary["ledger"], summary["evaluation"]
    dropped = ", ".join(f"{count} {reason}" for reason, count in ledger["dropped"].items()) or "none"
    lines = [f"Trained {summary['steps']} steps on {ledger['trained']} groups; dropped: {dropped}."]
    if pools := summary.get("pools"):
        lines.append(f"The curriculum's rows: {', '.join(f'{n:,} {pool}' for pool, n in pools.items())}.")
    if why := summary.get("stopped_early"):
        lines.append(f"It stopped early, as {why}.")
    for rewind in read_rewinds(folder):
        who, why = ("The guard rewound it", f": {rewind.collapse}") if rewind.collapse else ("Rewound", "")
        lines.append(f"{who} {rewind.describe()}{why}.")
    if summary["steps"]:
        averaged = min(_STEPS_AVERAGED, max(1, summary["steps"] // 2))
        lines += _training_lines(History.read(folder / "metrics.jsonl"), averaged)
    lines += held_out_lines(
        config, {label: evaluation[label] for label in ("before", "after") if label in evaluation}
    )
    for warning in (read_folder(folder) or {}).get("warnings", []):
        lines += ["", f"Warning: {warning['text']}. {warning['advice']}"]
    if summary["steps"]:
        adapter = f", and the adapter alone in {folder / 'adapter'}" if config.model.lora else ""
        lines += ["", f"The model is in {folder / 'model'}{adapter}"]
    print(printable("\n".join(lines)))


def _training_lines(history: History, count: int) -> list[str]:
    first, last = history.first[:count], history.last(count)
    steps = "step" if count == 1 else f"{count} steps"
    rows = [[_label(key), _mean(first, key), _mean(last, key)] for key in learning_keys(first + last)]
    return _table([["Training", f"first {steps}", f"last {steps}"], *rows])


def _mean(lines: list[Line], key: str) -> str:
    return f"{fmean(values):.3f}" if (values := column(lines, key)) else "-"


def scores_of(name: str, metrics: Line) -> Line:
    """One held-out set's share of an evaluation's metrics, without the prefix."""
    prefix = f"eval/{name}/"
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def held_out_lines(config: Config, evaluations: dict[str, Line]) -> list[str]:
    """A table per held-out set, with a column per evaluation and 95% intervals in brackets."""
    lines: list[str] = []
    own = REPORTING[config.algorithm.name]
    better = "lower" if own.minimises else "higher"
    changes = {"reward": "reward", own.objective: f"{own.objective.rpartition('/')[2]} ({better} is better)"}
    for name in config.data.eval if evaluations else ():
        columns = [scores_of(name, metrics) for metrics in evaluations.values()]
        latest = columns[-1]
        rows = [
            [_label(key), *(_figure(scores, key) for scores in columns)]
            for key in latest
            if _HELD_OUT.fullmatch(key) or key in own.held_out or key in OBJECTIVES
        ]
        lines += _table([[f"Held out: {name} ({latest.get('prompts', 0):.0f} prompts)", *evaluations], *rows])
        for label, scores in zip(evaluations, columns, strict=True):
            lines += [f"  Warning ({label}): {warning}" for warning in _warnings(scores)]
        for metric, what in changes.items():
            if (key := f"{metric}_change") in latest:
                lines.append(f"  Change in {what}, prompt by prompt: {_figure(latest, key, '+')}")
    return lines


def _warnings(scores: Line) -> Iterator[str]:
    if failed := scores.get("failed_prompts", 0) + scores.get("unscored_prompts", 0):
        yield f"{failed:.0f} prompts failed or had no score, and are left out."
    if share := scores.get("episodes/failed_ratio"):
        yield f"{100 * share:.3g}% of the episodes failed, and are left out."
    if share := scores.get("reward_error_ratio"):
        yield (
            f"a reward failed on {100 * share:.3g}% of the completions. "
            "If it fails mostly on wrong ones, this column is too high."
        )


def _figure(scores: Line, key: str, sign: str = "") -> str:
    if key not in scores:
        return "-"
    low, high = scores.get(f"{key}/low"), scores.get(f"{key}/high")
    return f"{scores[key]:{sign}.3f}" + ("" if low is None else f" [{low:{sign}.3f}, {high:{sign}.3f}]")


def _label(key: str) -> str:
    return "  " + re.sub(r"rewards/(.+)/mean", r"  \1", key)


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["", *("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
