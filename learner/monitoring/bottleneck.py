"""Which role holds the run back, from a snapshot of the learner and the queues each second."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from common.keys import TEACHER_QUEUE

Cause = Literal["learner", "generator", "in_flight", "straggler", "teacher", "reward", "prompts"]

_WINDOW_S = 120
_WINDOW_STEPS = 5
_MOST_SNAPSHOTS = 7200
_FIRST_VERDICT_S = 10
_FIRST_VERDICT_STEPS = 2
_NOTABLE = 0.2
_LEAD = 1.25
"""How far a cause must be ahead of the present one to replace it, so that a close call does not flicker."""
_TARGET_LOAD = 0.8
_WAITS: dict[Cause, tuple[str, str]] = {
    "generator": ("samples", "add generators, on cores or GPUs of their own"),
    "in_flight": (
        "samples",
        "every task in flight is being sampled, so raise algorithm.max_staleness (or max_mismatch_kl, if "
        "sample/batches_ahead stays below it), or add generators to share them",
    ),
    "straggler": (
        "its oldest groups",
        "others are ready, so raise algorithm.max_staleness, or remove the slowest generator",
    ),
    "teacher": ("a teacher's log-probs", "add teachers, on cores or GPUs of their own"),
    "reward": ("scores", "add reward workers, or raise the reward's concurrency"),
    "prompts": ("prompts", "submit more"),
}


@dataclass(frozen=True)
class Snapshot:
    at: float
    cause: Cause
    generators: int
    busy_generators: int
    head_start: bool = False
    """The learner is still on the batches that were issued together at its start."""


def cause_of_wait(with_workers: int, batch_is_ready: bool, queues: dict[str, dict[str, int]]) -> Cause:
    """What the learner is waiting for, from the depths of the queues."""
    tasks, rollouts, scored = (queues.get(name, {}) for name in ("tasks", "rollouts", "scored"))
    sampling, scoring = sum(tasks.values()), sum(rollouts.values())
    if not with_workers:
        return "prompts"
    teaching = sum(sum(depth.values()) for name, depth in queues.items() if name.startswith(TEACHER_QUEUE))
    if teaching > max(sampling, scoring):
        return "teacher"
    if scoring > sampling:
        return "reward"
    if not sampling and any(scored.values()):
        return "learner"  # it has yet to take them in
    if batch_is_ready:
        return "straggler"
    return "generator" if tasks.get("waiting") else "in_flight"


class Bottleneck:
    def __init__(self) -> None:
        self._snapshots: deque[Snapshot] = deque(maxlen=_MOST_SNAPSHOTS)
        self._cause: Cause | None = None

    def add(self, snapshot: Snapshot, step_s: float) -> None:
        snapshots = self._snapshots
        if snapshot.head_start and snapshot.cause == "learner" and not snapshots:
            return  # these batches were sampled while it loaded or waited for the first
        snapshots.append(snapshot)
        while snapshot.at - snapshots[0].at > max(_WINDOW_S, _WINDOW_STEPS * step_s):
            snapshots.popleft()
        # Within one step, the learner may do nothing but wait, or nothing but train.
        long_enough = snapshot.at - snapshots[0].at >= max(_FIRST_VERDICT_S, _FIRST_VERDICT_STEPS * step_s)
        if self._cause or long_enough or len(snapshots) == _MOST_SNAPSHOTS:
            self._cause = self._main_cause()

    def _waits(self) -> Counter[Cause]:
        return Counter(snapshot.cause for snapshot in self._snapshots if snapshot.cause != "learner")

    def _main_cause(self) -> Cause:
        waits, present = self._waits(), self._cause
        notable = _NOTABLE / _LEAD if present not in (None, "learner") else _NOTABLE
        if waits.total() / len(self._snapshots) < notable:
            return "learner"
        return max(waits, key=lambda cause: waits[cause] * (_LEAD if cause == present else 1))

    def verdict(self) -> dict[str, Any] | None:
        if not (cause := self._cause):
            return None
        snapshots, waits = self._snapshots, self._waits()
        waiting = waits.total() / len(snapshots)
        live, busy = (
            fmean(snapshot.generators for snapshot in snapshots),
            fmean(snapshot.busy_generators for snapshot in snapshots),
        )
        if cause == "learner":
            text = f"the learner is the limit, busy {1 - waiting:.0%} of the time"
            idle = f", while generators idle {1 - busy / live:.0%} of it" if busy < live else ""
            text += f"{idle}: more generators would not help, more learner.devices would"
        else:
            text = f"the learner waits for {_WAITS[cause][0]} {waiting:.0%} of the time: {_WAITS[cause][1]}"
        # From means over the window, so that a generator just added is not multiplied again.
        if cause == "generator":
            wanted = live / (1 - min(waits["generator"] / len(snapshots), 0.5))
        elif cause in ("in_flight", "straggler"):
            wanted = snapshots[-1].generators
        else:
            wanted = min(snapshots[-1].generators, busy / _TARGET_LOAD)
        return {
            "role": {"in_flight": "generator", "straggler": "generator"}.get(cause, cause),
            "text": text,
            "learner_waiting": waiting,
            "generators_wanted": max(1, math.ceil(wanted)),
        }
