"""The run's status: in the run folder, in Redis, and as warnings in the log."""

import json
import time
from typing import Any

import structlog

from common.logs import report_health
from learner.lease import Lease
from learner.problems import Problems
from learner.roster import Roster
from learner.run_folder import RunFolder
from learner.state import State

log = structlog.get_logger()

_REMIND_S = 300
_STUCK_STEP_S = 3600
_ROLES = {"generator": "generator", "reward": "reward worker"}


class Monitor:
    def __init__(
        self, lease: Lease, state: State, folder: RunFolder, roster: Roster, problems: Problems
    ) -> None:
        self._lease, self._state, self._folder = lease, state, folder
        self._roster, self._problems = roster, problems
        self._config = state.ledger.config
        self._began = self._step_began = time.monotonic()
        self._version = state.ledger.version
        self._warned: dict[str, float] = {}
        self._status: dict[str, Any] = {}

    def report(self, phase: str = "running", error: str | None = None) -> None:
        """Needs no Redis, so the folder tells the truth while Redis is away."""
        ledger, now = self._state.ledger, time.monotonic()
        with self._state.changed:
            status = {
                "phase": phase,
                "error": error,
                "name": self._config.run.name,
                "time": time.time(),
                "step": ledger.version,
                "steps": self._config.learner.steps,
                "ledger": ledger.counts(),
                "submitted": len(ledger.submitted),
                "problems": list(self._problems.latest),
                "warnings": self._warnings() if phase == "running" else {},
            }
            if self._state.running_batch is None or ledger.version != self._version:
                self._step_began, self._version = now, ledger.version
        workers = self._roster.workers() if phase == "running" else {}
        status["workers"] = [
            {"name": name, **w.status.model_dump(), "rates": w.rates} for name, w in workers.items()
        ]
        status["queues"] = self._roster.queues
        self._status = status
        self._folder.write_json("status.json", status, durable=False)
        if now - self._step_began < _STUCK_STEP_S:
            report_health()

    def share(self) -> None:
        self._roster.poll()
        self._lease.write(("SET", self._lease.keys.status, json.dumps(self._status)))

    def _warnings(self) -> dict[str, str]:
        state, now, found = self._state, time.monotonic(), {}
        for role, name in _ROLES.items():
            if not self._roster.workers(role) and now - self._began > self._config.run.worker_timeout_s:
                found[f"no_{role}"] = (
                    f"no live {name}, so the learner waits: start one with `rollstream {role}`"
                )
        if len({worker.status.digest for worker in self._roster.workers("reward").values()} - {""}) > 1:
            found["reward_code"] = "reward workers run different reward code: give them the same files"
        if state.data_ended and self._config.data.submitted and not state.ledger.in_flight:
            found["no_prompts"] = (
                "no prompts are left, so the learner waits: add some with `rollstream submit`"
            )
        for key, text in found.items():
            if now - self._warned.get(key, -_REMIND_S) >= _REMIND_S:
                self._warned[key] = now
                log.warning(text)
        self._warned = {key: at for key, at in self._warned.items() if key in found}
        return found
