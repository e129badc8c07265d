"""Alerts: warnings drawn from the metrics. docs/monitoring.md gives each rule."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median

from common.config import Config
from learner.algorithms import REPORTING
from learner.monitoring.history import KEPT, History, Line, column

_FEW_STEPS, _SOME_STEPS = 5, 10
_MOST = {KEPT: 0.5, _FEW_STEPS: 0.95}
"""What counts as "most", by the number of steps. Over few it is nearly all, as young runs start high."""
_GAP = "sampling/sampling_logp_difference/mean"
_LATE = ("ledger/dropped/timeout", "ledger/dropped/settings_changed")


@dataclass(frozen=True)
class Alert:
    name: str
    text: str
    advice: str
    lasting: bool = True
    """Whether it still holds once the learner has gone."""


Findings = Iterator[tuple[str, str]]
"""What a rule yields when it applies: the alert's text and advice. The rule's name is the alert's."""


def training_alerts(history: History, config: Config) -> list[Alert]:
    rules = [_constant_reward, _failing_reward, _skipped_updates, _no_signal, _truncated]
    rules += [_unused_tools, _entropy_collapse, _gap_growing, _too_stale]
    alerts = [Alert(rule.__name__[1:], *found) for rule in rules for found in rule(history, config)]
    for metric, name, text, advice in REPORTING[config.algorithm.name].alerts(config):
        if share := _mostly(history, metric, _MOST):
            alerts.append(Alert(name, f"{text} ({share})", advice))
    return alerts


def _rise(lines: list[Line], *counters: str) -> float:
    """By how much these counts over the whole run have grown, together."""
    return sum(lines[-1].get(key, 0) - lines[0].get(key, 0) for key in counters)


def _constant_reward(history: History, config: Config) -> Findings:
    """A reward that has been constant since the start. One that became constant may just be mastered."""
    found = []
    for name, weight in config.reward_weights.items():
        if weight and len(column(history.recent, f"rewards/{name}/missing_ratio")) >= _FEW_STEPS:
            if name not in history.extremes:
                found.append(f"the reward '{name}' has not given a single score")
            elif (low := history.extremes[name][0]) == history.extremes[name][1]:
                found.append(f"the reward '{name}' never varies: it has been {low:g} for every completion")
    if found:
        yield (
            "; ".join(found),
            "Read some samples, and try the reward with `rollstream score`. If it works, the task is too "
            "hard or too easy for this model.",
        )


def _failing_reward(history: History, config: Config) -> Findings:
    if not (lines := history.last(_SOME_STEPS)):
        return
    groups = _rise(lines, "ledger/trained")
    errors = {reward.label: _rise(lines, f"reward_errors/{reward.label}") for reward in config.rewards}
    if failing := [f"'{name}' in {count:.0f}" for name, count in errors.items() if count > 0.1 * groups]:
        yield (
            f"a reward often fails, which leaves completions unscored: {', '.join(failing)} of the last "
            f"{groups:.0f} groups",
            "Read its traceback in the log or on the dashboard, and make it return a number for such text.",
        )


def _skipped_updates(history: History, config: Config) -> Findings:
    if (lines := history.last(_SOME_STEPS + 1)) and (skipped := _rise(lines, "skipped_updates")) >= 3:
        yield (
            f"{skipped:.0f} updates of the last {_SOME_STEPS} steps were skipped for a non-finite gradient",
            "Lower learner.learning_rate, look for huge rewards, or try model.dtype=float32.",
        )


def _mastered(history: History) -> bool:
    """Whether the reward has come over half of the way from its start to the best that was seen.

    Such a model is rightly sure of its answers, so low entropy and equal rewards are expected.
    """
    first, now = column(history.first[:_FEW_STEPS], "reward"), history.mean("reward")
    best = max(column([*history.first, *history.recent], "reward_max"), default=None)
    return bool(first) and now is not None and best is not None and now > (fmean(first) + best) / 2


def _mostly(history: History, key: str, limits: dict[int, float]) -> str | None:
    """`limits` has the highest mean share that is normal, by the number of steps."""
    for steps, limit in limits.items():
        if (shares := column(history.last(steps), key)) and fmean(shares) > limit:
            return f"{fmean(shares):.0%} in the last {steps} steps"
    return None


def _truncated(history: History, config: Config) -> Findings:
    # A game that is lost at its turn limit is normal.
    key = "episodes/token_limit_ratio" if config.environment else "completions/clipped_ratio"
    if share := _mostly(history, key, _MOST | {_SOME_STEPS: 0.85}):
        paid = any(reward.use == "finished" for reward in config.rewards)
        by_reward = "wait for the `finished` reward to teach it" if paid else "add the `finished` reward"
        brevity = (
            f"ask for brevity, or {by_reward}" if config.algorithm.needs.rewards else "or ask for brevity"
        )
        by_turn = config.environment and config.environment.max_turn_tokens
        limits = "sampling.max_new_tokens" + (" or environment.max_turn_tokens" if by_turn else "")
        yield (
            f"most completions are truncated by {limits} ({share})",
            f"Raise {limits}, {brevity}. If no completion ever ends, check the chat template with "
            "`rollstream check`.",
        )


def _unused_tools(history: History, config: Config) -> Findings:
    if column(history.last(_FEW_STEPS), "tools/call_frequency") == [0] * _FEW_STEPS:
        yield (
            f"the model has called no tool in the last {_FEW_STEPS} steps",
            "Show a worked call in the prompts, or take a model that was trained on tools.",
        )


def _no_signal(history: History, config: Config) -> Findings:
    limits = {KEPT: 0.9} if _mastered(history) else _MOST
    if config.algorithm.needs.differing_rewards and (
        share := _mostly(history, "frac_reward_zero_std", limits)
    ):
        remedies = {
            "data.curriculum": config.data.curriculum or not config.data.train,
            "algorithm.dynamic_sampling": config.algorithm.dynamic_sampling,
        }
        unused = " or ".join(key for key, is_set in remedies.items() if not is_set)
        more = f", or set {unused}" if unused else ""
        yield (
            f"most groups have no signal: all their completions get the same reward ({share})",
            f"Use prompts that the model solves only sometimes, or raise sampling.group_size{more}.",
        )


def _entropy_collapse(history: History, config: Config) -> Findings:
    if config.algorithm.needs.teacher:  # the student should become as sure as its teacher is
        return
    first = column(history.first[:_FEW_STEPS], "entropy")
    steps, floor = (KEPT, 0.01) if _mastered(history) else (_SOME_STEPS, 0.1)
    last = column(history.last(steps), "entropy")
    if first and last and median(last) < min(floor, median(first) / 5):
        yield (
            f"entropy is collapsing, from {median(first):.2g} at the start to {median(last):.2g}",
            "Unless the task is solved, lower learner.learning_rate, or set "
            "algorithm.entropy_weight or algorithm.kl_weight.",
        )


def _gap_growing(history: History, config: Config) -> Findings:
    # The gap grows by itself until staleness has reached its bound.
    settled = min(config.algorithm.max_staleness, KEPT - _FEW_STEPS)
    first = column(history.first[settled : settled + _FEW_STEPS], _GAP)
    last = column(history.last(_SOME_STEPS), _GAP)
    if first and last and median(last) > max(0.1, 3 * median(first)):
        yield (
            f"the sampler–learner gap is growing, from {median(first):.2g} to {median(last):.2g} per token",
            "Lower learner.learning_rate or algorithm.max_staleness. If by_staleness/0/mismatch_kl has grown "
            "too, the engines disagree on equal weights: try model.dtype=float32.",
        )


def _too_stale(history: History, config: Config) -> Findings:
    if not (lines := history.last(_SOME_STEPS)):
        return
    late, trained = _rise(lines, *_LATE), _rise(lines, "ledger/trained")
    if (share := fmean(map(_share_too_stale, lines))) > 0.25:
        yield (
            f"many groups are too stale: {share:.0%} of the tokens come from versions that the learner has "
            "left far behind",
            "Lower algorithm.max_staleness or learner.learning_rate.",
        )
    elif late > 0.1 * (late + trained):
        yield (
            f"many groups are too stale: {late / (late + trained):.0%} were dropped for coming too late",
            "Raise generator.task_timeout_s, or remove the slowest generator.",
        )


def _share_too_stale(line: Line) -> float:
    """The share of the step's tokens at a staleness with a low effective sample size, or many cut weights."""
    stale = total = 0.0
    for key, tokens in line.items():
        if found := re.fullmatch(r"(by_staleness/(\d+)/)tokens", key):
            cut = line.get(f"{found[1]}truncated_ratio", 0) + line.get(f"{found[1]}masked_ratio", 0)
            total += tokens
            stale += tokens * (found[2] != "0" and (line.get(f"{found[1]}ess", 1) < 0.5 or cut > 0.2))
    return stale / total if total else 0.0
