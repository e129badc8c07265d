"""Set-aside messages and reward errors: all counted, the latest kept, the log not flooded."""

import time
from collections import Counter, deque
from typing import Any

import structlog

from common.messages import Failure, RewardError

log = structlog.get_logger()

_KEPT = 50
_LOG_EVERY_S = 30


class Problems:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.latest: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self._logged: dict[str, float] = {}

    def set_aside(self, failure: Failure) -> None:
        self._add(
            "set_aside",
            failure.reason,
            failure.task_id,
            failure.error,
            f"the {failure.role} set a message aside",
        )

    def reward_failed(self, task_id: str, error: RewardError) -> None:
        self._add("reward_errors", error.reward, task_id, error.traceback, "a reward failed")

    def _add(self, kind: str, name: str, task_id: str, error: str, event: str) -> None:
        key = f"{kind}/{name}"
        self.counts[key] += 1
        self.latest.append(
            {"time": time.time(), "kind": kind, "name": name, "task_id": task_id, "error": error}
        )
        if time.monotonic() - self._logged.get(key, -_LOG_EVERY_S) >= _LOG_EVERY_S:
            self._logged[key] = time.monotonic()
            log.warning(event, name=name, task_id=task_id, so_far=self.counts[key], traceback=error)
