"""A program as an agent. It reads the row as JSON, and may print its result as JSON on its last line."""

import contextlib
import json
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.errors import InputError

from ..user_code.faults import BadCall, cause_of_death

_KEPT_BYTES = 4 * 2**20
_SHOWN_BYTES = 2000


def as_function(command: list[str]) -> Callable[..., Any]:
    if not shutil.which(command[0]):
        raise InputError(
            f"the command {command[0]!r:.200} is no program on the PATH, nor one in {Path.cwd()}"
        )

    def run(**row: Any) -> Any:
        pipe = subprocess.PIPE
        program = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        output, errors = _Tail(program.stdout, logged=False), _Tail(program.stderr, logged=True)
        assert program.stdin
        with contextlib.suppress(BrokenPipeError), program.stdin:
            program.stdin.write(json.dumps(row, default=str).encode() + b"\n")
        if status := program.wait():
            printed = (errors.text() or output.text())[-_SHOWN_BYTES:]
            raise BadCall(f"{printed}\nthe command ended with {cause_of_death(status)}".strip())
        try:
            return json.loads(output.text().rpartition("\n")[2])
        except ValueError:
            return None

    return run


class _Tail(threading.Thread):
    """Reads a pipe, and keeps its end."""

    def __init__(self, pipe: Any, *, logged: bool) -> None:
        super().__init__(daemon=True)
        self._pipe, self._logged, self._data = pipe, logged, bytearray()
        self.start()

    def run(self) -> None:
        while chunk := self._pipe.read1():
            self._data += chunk
            del self._data[:-_KEPT_BYTES]
            if self._logged:
                sys.stderr.buffer.write(chunk)

    def text(self) -> str:
        self.join(2)  # a process that the program has left behind may hold the pipe open
        return self._data.decode(errors="replace").strip()
