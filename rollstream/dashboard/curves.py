"""The charts: which metrics each shows, thinned so that a long run keeps its spikes."""

import re
import threading
from pathlib import Path
from typing import Any

import numpy as np

from learner.algorithms import REPORTING
from learner.algorithms.reporting import Chart
from rollstream.dashboard.columns import Column, Columns

POINTS = 400
_MOST_ADDED = 64

_HELD_OUT_HELP = "95% intervals; bars span the sampling versions."
_OF_ALGORITHMS = [chart for reporting in REPORTING.values() for chart in reporting.charts]
_CHARTS = [
    Chart("Learning", "Reward", "The weighted sum, over each step's completions.", {"reward": "reward"}),
    Chart("Learning", "Each reward", "Means, before weights.", {"rewards/(.+)/mean": r"\1"}),
    Chart("Learning", "Held-out reward", _HELD_OUT_HELP, {"eval/(.+)/reward": r"\1"}),
    Chart("Learning", "Held-out pass@1", _HELD_OUT_HELP, {"eval/(.+)/pass@1": r"\1"}),
    *(chart for chart in _OF_ALGORITHMS if chart.section == "Learning"),
    Chart("Learning", "Turns", "Replies per episode.", {"episodes/mean_turns": "turns"}),
    Chart("Learning", "Length", "Tokens per completion.", {"completions/(mean|max)_length": r"\1"}),
    Chart(
        "Learning",
        "Truncation and signal",
        "Completions cut off; groups with equal rewards.",
        {"completions/clipped_ratio": "truncated", "frac_reward_zero_std": "no signal"},
    ),
    Chart("Learning", "Entropy", "Nats per token. Near 0, exploration has ended.", {"entropy": "entropy"}),
    Chart("Curriculum", "Pools", "Rows of the training data.", {"curriculum/(new|active|easy|hard)": r"\1"}),
    Chart(
        "Curriculum",
        "Where the sampling goes",
        "Shares of each step's groups.",
        {"curriculum/(signal|repeat|retry)_ratio": r"\1"},
    ),
    Chart(
        "Curriculum",
        "Reward of all rows",
        "An estimate that counts the retired rows too.",
        {"curriculum/reward": "all rows"},
    ),
    Chart(
        "Stability",
        "KL",
        "Per token, from the reference and the sampler.",
        {"kl": "reference", "correction/mismatch_kl": "sampler"},
    ),
    Chart(
        "Stability",
        "Sampler–learner gap",
        "Mean absolute difference of log-probs.",
        {"sampling/sampling_logp_difference/mean": "gap"},
    ),
    Chart(
        "Stability",
        "Effective sample size",
        "Of the importance weights: 1 is on-policy.",
        {"correction/ess": "tokens"},
    ),
    Chart(
        "Stability",
        "Staleness",
        "Versions between sampling and training.",
        {"sample/staleness_(mean|max)": r"\1"},
    ),
    Chart("Stability", "Gradient norm", "Before clipping.", {"grad_norm": "norm"}),
    Chart(
        "Stability",
        "Clipping",
        "Shares of tokens.",
        {
            "clip_ratio/region_mean|cispo_clip_ratio": "by the loss",
            "correction/(truncated|masked)_ratio": r"\1",
        },
    ),
    Chart(
        "Speed",
        "Throughput",
        "Completion tokens trained per second.",
        {"perf/trained_tokens_per_s": "tokens/s"},
    ),
    Chart(
        "Speed",
        "Step time",
        "Seconds, and the part spent waiting for a batch.",
        {"step_time": "step", "perf/rollout_wait_s": "waiting"},
    ),
]
for _own in _OF_ALGORITHMS:
    next(chart for chart in _CHARTS if chart.title == _own.title).series.update(_own.series)
_CHARTED = re.compile(
    "|".join(pattern for chart in _CHARTS for pattern in chart.series)
    + "|eval/.+/(step|version_min|version_max|low|high)"
)


class Curves:
    def __init__(self, folder: Path) -> None:
        self._added: set[str] = set()
        self._columns = Columns(folder / "metrics.jsonl", self._wanted)
        self._lock = threading.Lock()

    def _wanted(self, name: str) -> bool:
        return name in self._added or bool(_CHARTED.fullmatch(name))

    def charts(self, first: float, last: float, added: list[str]) -> dict[str, Any]:
        """`added` names metrics to show beside the usual ones."""
        with self._lock:
            if not self._added.issuperset(added):
                self._added = set(added) | (self._added if len(self._added) < _MOST_ADDED else set())
                self._columns.forget()
            columns = self._columns.read()
            names, damaged = sorted(self._columns.names - {"step", "time"}), self._columns.damaged
        charts = []
        for chart in [*_CHARTS, *(Chart("More", name, "", {re.escape(name): "value"}) for name in added)]:
            series = [
                {"label": found.expand(label), "metric": name, **_series(columns, name, first, last)}
                for pattern, label in chart.series.items()
                for name in sorted(columns, key=lambda name: (name.endswith(("max", "max_length")), name))
                if (found := re.fullmatch(pattern, name))
            ]
            if series:
                charts.append({**chart._asdict(), "series": series})
        steps = columns["step"]
        return {"charts": charts, "names": names, "damaged": damaged, "step": steps[-1] if len(steps) else 0}


def _series(columns: dict[str, Column], name: str, first: float, last: float) -> dict[str, Any]:
    values = low = high = columns[name]
    if f"{name}/low" in columns and f"{name}/high" in columns:
        low, high = np.fmin(low, columns[f"{name}/low"]), np.fmax(high, columns[f"{name}/high"])
    versions = _evaluated_versions(columns, name)
    since, until = versions or (columns["step"], columns["step"])
    shown = np.isfinite(values) & (until >= first) & (since <= last)
    return _thinned(*(each[shown] for each in (since, until, values, low, high))) | {"dots": bool(versions)}


def _evaluated_versions(columns: dict[str, Column], name: str) -> tuple[Column, Column] | None:
    """The oldest and newest version behind a held-out metric, which is on the line of a later step."""
    sets = [key.removesuffix("step") for key in columns if re.fullmatch("eval/.+/step", key)]
    if not (own := max(filter(name.startswith, sets), key=len, default=None)):
        return None
    began = columns[f"{own}step"]
    oldest, newest = (columns.get(f"{own}version_{end}", began) for end in ("min", "max"))
    return np.where(np.isnan(oldest), began, oldest), np.where(np.isnan(newest), began, newest)


def _thinned(since: Column, until: Column, values: Column, low: Column, high: Column) -> dict[str, Any]:
    """At most `POINTS` means of neighbouring steps, each with the lowest and highest value among them.

    A point that stands for several steps is drawn at their middle, and `spans` has the first and the last.
    """
    if len(since) > POINTS:
        edges = np.arange(since[0], since[-1] + 1, np.ceil((np.ptp(since) + 1) / POINTS))
        starts = np.unique(np.searchsorted(since, edges).clip(max=len(since) - 1))
        values = np.add.reduceat(values, starts) / np.diff(starts, append=len(since))
        low, high = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
        since, until = np.minimum.reduceat(since, starts), np.maximum.reduceat(until, starts)
    band = {"low": low.tolist(), "high": high.tolist()} if (low < high).any() else {}
    spans = {"spans": np.column_stack([since, until]).tolist()} if (since < until).any() else {}
    return {"steps": ((since + until) / 2).tolist(), "values": values.tolist(), **band, **spans}
