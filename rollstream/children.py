"""One process that `rollstream run` supervises, and its log."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import IO, Any

ROLLSTREAM = [sys.executable, "-P", "-m", "rollstream"]
"""Our own command. `-P` keeps the working folder, and so a user's `common.py`, off the path."""

ERROR_PREFIX = "Error: "
"""Begins the last words of a command that failed for a known reason."""

_PR_SET_PDEATHSIG = 1


def end_with_parent() -> Callable[[], object] | None:
    """A `preexec_fn` that has Linux kill the child if this process is killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


class Child:
    def __init__(
        self, role: str, command: list[str], env: dict[str, str], show: Callable[[dict[str, Any]], None]
    ) -> None:
        self.role, self._command, self._env, self._show = role, command, env, show
        self.was_ready = False
        self.error: list[str] = []
        self.last_lines: deque[str] = deque(maxlen=30)
        self.start()

    def start(self) -> None:
        self.error.clear()
        self.last_lines.clear()
        # In a session of its own it does not see Ctrl-C, and can be ended with all that it started.
        self.process = subprocess.Popen(
            self._command,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            preexec_fn=end_with_parent(),
        )
        self._reader = threading.Thread(target=self._read, args=[self.process.stdout], daemon=True)
        self._reader.start()

    def _read(self, output: IO[str]) -> None:
        with output:
            for line in map(str.rstrip, output):
                if event := _event(line):
                    self.was_ready |= event["event"] == "ready"
                    self._show(event)
                elif self.error or line.startswith(ERROR_PREFIX):
                    self.error.append(line.removeprefix(ERROR_PREFIX))
                elif line:
                    self.last_lines.append(line)
                    self._show({"role": self.role, "event": line})

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def end(self) -> None:
        """Kill it and all that it started, and read its last lines."""
        if self._reader.is_alive() or self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._reader.join(5)


def _event(line: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(event := json.loads(line), dict) and {"event", "role", "level"} <= event.keys():
            return event
    return None
