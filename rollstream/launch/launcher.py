"""`rollstream run`: all roles as children of this process, restarted when they crash."""

import contextlib
import os
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import structlog

from actors.engines import EXPECTED_ENGINE
from common.config import Config, dump_config
from common.connection import Connection
from common.errors import RUN_STOPPED, InputError, RunError, Signalled, describe
from common.messages import ROLE_NAMES
from learner.monitoring.phase import FAILURE_FILE, recording_end
from rollstream.launch.children import ROLLSTREAM, Child
from rollstream.launch.display import Display
from rollstream.launch.private_redis import SOCKET, has_clients, server_command
from rollstream.launch.shares import count_cores, engines, find_gpus, share
from rollstream.run_status import read_folder

log = structlog.get_logger()

_RESTART_WINDOW_S = 600
_WORKER_GRACE_S = 3
_LEARNER_GRACE_S = 600
_NAMES = {**ROLE_NAMES, "redis": "private Redis"}


def launch(config: Config, redis_url: str | None) -> None:
    """Returns when the run is finished. No process outlives the call."""
    with (
        recording_end(config),
        tempfile.TemporaryDirectory(prefix="rollstream-") as folder,
        Display() as display,
    ):
        if redis_url:
            Connection(redis_url)  # a wrong URL is refused once, and not by every role
        _Launcher(config, Path(folder), display).run(redis_url)


class _Launcher:
    def __init__(self, config: Config, folder: Path, display: Display) -> None:
        self._config, self._folder, self._display = config, folder, display
        self._children: list[Child] = []
        self._crashes: dict[Child, list[float]] = defaultdict(list)
        self._restart_at: dict[Child, float] = {}
        self._given_up: set[Child] = set()
        self._teachers: dict[Child, str] = {}
        """The id of the model that each teacher runs."""
        self._failure_file = folder / "failure"
        self._last_step = -float("inf")
        self._signals = 0
        self._private_redis: str | None = None
        signal.signal(signal.SIGINT, self._count_signal)
        signal.signal(signal.SIGTERM, self._count_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under `nohup`
            signal.signal(signal.SIGHUP, self._count_signal)

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def run(self, redis_url: str | None) -> None:
        failure: Exception | None = None
        try:
            self._start(redis_url)
            self._supervise()
        except Exception as error:
            failure = error
            with contextlib.suppress(OSError):
                self._failure_file.write_text(describe(error), errors="replace")
        finally:
            self._stop()
        # While it was being stopped, the learner may have finished, or failed.
        learner = next((child for child in self._children if child.role == "learner"), None)
        if learner and learner.process.returncode == 0:
            return
        if failure:
            raise failure
        assert learner
        raise _error_of(learner) if learner.error else Signalled(RUN_STOPPED)

    def _start(self, redis_url: str | None) -> None:
        learner_share, *engine_shares = share(self._config, count_cores(), find_gpus())
        # A restarted learner must get these settings, whatever has become of the user's file.
        settings = self._folder / "config.yaml"
        settings.write_text(dump_config(self._config), encoding="utf-8")
        env = {
            **os.environ,
            "REDIS_URL": redis_url or self._start_redis(),
            "ROLLSTREAM_RUN": self._config.run.name,
            "TMPDIR": str(self._folder),
        }
        self._start_role(
            "learner", env | learner_share | {FAILURE_FILE: str(self._failure_file)}, str(settings)
        )
        if "reward" in self._config.roles:
            self._start_role("reward", env)
        for teacher, variables in zip(engines(self._config), engine_shares, strict=True):
            if teacher:
                self._start_role("teacher", env | variables, f"--model={teacher}")
                self._teachers[self._children[-1]] = teacher
            else:
                self._start_role(
                    "generator", env | variables | {EXPECTED_ENGINE: self._config.generator.engine}
                )

    def _start_redis(self) -> str:
        command, url = server_command(self._folder)
        self._children.append(Child("redis", command, dict(os.environ), lambda _: None))
        _wait(lambda: (self._folder / SOCKET).exists() or not self._alive("redis"), 30)
        log.info("started a private Redis", url=url)
        self._private_redis = url
        return url

    def _start_role(self, role: str, env: dict[str, str], *arguments: str) -> None:
        self._children.append(Child(role, [*ROLLSTREAM, role, *arguments], env, self._show))

    def _show(self, event: dict[str, Any]) -> None:
        if (event["role"], event["event"]) == ("learner", "step"):
            self._last_step = time.monotonic()
        self._display.show(event)

    def _supervise(self) -> None:
        """Restart children that crash, until the learner finishes or a signal arrives."""
        while not self._signals:
            for child in self._children:
                status = child.process.poll()
                if status == 0 and child.role == "learner":
                    return
                if status is not None and (status != 0 or child.role == "redis"):
                    self._handle_exit(child)
            time.sleep(0.05)

    def _handle_exit(self, child: Child) -> None:
        if child in self._given_up:
            return
        if child not in self._restart_at:
            child.end()
            try:
                self._plan_restart(child)
            except RunError as error:
                if not self._has_replacement(child):
                    raise
                self._given_up.add(child)
                log.warning(f"going on without one {_NAMES[child.role]}", cause=str(error))
        elif time.monotonic() >= self._restart_at[child]:
            del self._restart_at[child]
            child.start()

    def _has_replacement(self, child: Child) -> bool:
        """Whether another worker can do its work: one of ours, or one that was added by hand."""
        model = self._teachers.get(child)
        ours = [
            each for each in self._children if (each.role, self._teachers.get(each)) == (child.role, model)
        ]
        pids = {pid for other in ours for pid in other.pids}
        workers = (read_folder(Path(self._config.run.dir)) or {}).get("workers", [])
        alike = [w for w in workers if w["role"] == child.role and (not model or model in w["teachers"])]
        by_hand = any(worker["ready"] and worker["pid"] not in pids for worker in alike)
        return by_hand or bool(set(ours) - self._given_up - {child})

    def _plan_restart(self, child: Child) -> None:
        """Schedule a restart with back-off, or raise if a restart would not help."""
        now, name, cause = time.monotonic(), _NAMES.get(child.role, child.role), child.cause()
        # The learner reports an error message only if a restart would not help.
        if child.error and (child.role == "learner" or child.process.returncode == InputError.exit_status):
            raise _error_of(child)
        # Redis does not say that it is ready, but no role is ready without it.
        witnesses = self._children if child.role == "redis" else [child]
        if not any(witness.was_ready for witness in witnesses):
            raise RunError(f"The {name} could not start. {cause}")
        # An old crash stops counting only after a training step, or a slow crash loop would never end.
        counted_from = min(now - _RESTART_WINDOW_S, self._last_step)
        crashes = self._crashes[child] = [at for at in self._crashes[child] if at > counted_from] + [now]
        if len(crashes) > self._config.run.max_restarts:
            raise RunError(f"The {name} keeps failing ({len(crashes)} times; see run.max_restarts). {cause}")
        self._restart_at[child] = now + (pause := min(0.5 * 2 ** (len(crashes) - 1), 30))
        log.warning(f"restarting the {name}", in_seconds=pause, cause=cause)

    def _stop(self) -> None:
        signals = min(self._signals, 1)
        if signals and self._alive("learner"):
            log.info(
                "stopping after this step, with a checkpoint; Ctrl-C again stops at once, and loses no step"
            )
        for child in self._children:
            if child.role != "redis":
                child.signal(signal.SIGTERM)
        _wait(lambda: not self._alive(*ROLE_NAMES) or self._signals > signals, _WORKER_GRACE_S)
        _wait(lambda: not self._alive("learner") or self._signals > signals, _LEARNER_GRACE_S)
        # Workers that were added by hand must see the end.
        if (url := self._private_redis) and not self._signals:
            _wait(lambda: not has_clients(url), _WORKER_GRACE_S)
        for child in reversed(self._children):
            with contextlib.suppress(OSError):
                child.end()

    def _alive(self, *roles: str) -> bool:
        return any(child.process.poll() is None for child in self._children if child.role in roles)


def _error_of(child: Child) -> RunError:
    if child.error == RUN_STOPPED:
        return Signalled(child.error)
    return (InputError if child.process.returncode == InputError.exit_status else RunError)(child.error)


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
