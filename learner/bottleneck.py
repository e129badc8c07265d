"""Which role holds the run back, from a look at the learner and the queues each second."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

Cause = Literal["learner", "generator", "in_flight", "straggler", "reward", "prompts"]

_WINDOW_S = 120
_WINDOW_STEPS = 5
_MOST_LOOKS = 7200
_FEWEST_LOOKS = 3
_NOTABLE = 0.2
_TARGET_LOAD = 0.8
_WAITS: dict[Cause, tuple[str, str]] = {
    "generator": ("samples", "add generators, on cores or GPUs of their own"),
    "in_flight": (
        "samples",
        "every task in flight is being sampled, so raise algorithm.max_staleness, or add generators to "
        "share them",
    ),
    "straggler": (
        "its oldest groups",
        "others are ready, so raise algorithm.max_staleness, or remove the slowest worker",
    ),
    "reward": ("scores", "add reward workers, or raise the reward's concurrency"),
    "prompts": ("prompts", "submit more"),
}


@dataclass(frozen=True)
class Look:
    at: float
    cause: Cause
    generators: int
    busy_generators: int


def cause_of_wait(with_workers: int, batch_is_ready: bool, queues: dict[str, dict[str, int]]) -> Cause:
    tasks, rollouts = (queues.get(name, {}) for name in ("tasks", "rollouts"))
    if not with_workers:
        return "prompts"
    if batch_is_ready:
        return "straggler"
    if sum(rollouts.values()) > sum(tasks.values()):
        return "reward"
    return "generator" if tasks.get("waiting") else "in_flight"


class Bottleneck:
    def __init__(self) -> None:
        self._looks: deque[Look] = deque(maxlen=_MOST_LOOKS)

    def add(self, look: Look, step_s: float) -> None:
        self._looks.append(look)
        while look.at - self._looks[0].at > max(_WINDOW_S, _WINDOW_STEPS * step_s):
            self._looks.popleft()

    def verdict(self) -> dict[str, Any] | None:
        looks = self._looks
        if len(looks) < _FEWEST_LOOKS:
            return None
        waits = Counter(look.cause for look in looks if look.cause != "learner")
        waiting = waits.total() / len(looks)
        live, busy = fmean(look.generators for look in looks), fmean(look.busy_generators for look in looks)
        cause: Cause = waits.most_common(1)[0][0] if waiting >= _NOTABLE else "learner"
        if cause == "learner":
            text = f"the learner is the limit, busy {1 - waiting:.0%} of the time"
            idle = f", while generators idle {1 - busy / live:.0%} of it" if busy < live else ""
            text += f"{idle}: more generators would not help, more learner.devices would"
        else:
            text = f"the learner waits for {_WAITS[cause][0]} {waiting:.0%} of the time: {_WAITS[cause][1]}"
        # From means over the window, so that a generator just added is not multiplied again.
        if cause == "generator":
            wanted = live / (1 - min(waits["generator"] / len(looks), 0.5))
        elif cause in ("in_flight", "straggler"):
            wanted = looks[-1].generators
        else:
            wanted = min(looks[-1].generators, busy / _TARGET_LOAD)
        return {
            "role": {"in_flight": "generator", "straggler": "generator"}.get(cause, cause),
            "text": text,
            "learner_waiting": waiting,
            "generators_wanted": max(1, math.ceil(wanted)),
        }
