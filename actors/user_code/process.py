"""The worker's side of a child process: starting it, calling it, holding it to its limits, ending it."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import structlog

from common.errors import InputError
from common.guard import Guard

from .channel import STACK_SIGNAL, pack, receive
from .faults import cause_of_death, shorten, too_slow
from .printing import OutputLogger

log = structlog.get_logger()

LOAD_SECONDS = 300.0
_WATCH_SECONDS = 0.1
_PACKAGES = {"reward": "scoring", "environment": "environments"}


class Ended(Exception):
    """The process ended with a call unanswered."""

    def __init__(self, reason: str, over_limit: bool, shared: bool) -> None:
        super().__init__(reason)
        self.over_limit = over_limit
        self.shared = shared
        """Other calls were running, so this one may be blameless."""


class Process:
    def __init__(
        self, label: str, kind: str = "reward", inherited: Sequence[int] = (), python: str = sys.executable
    ) -> None:
        """`inherited` are further file descriptors for the child."""
        self._kind, self._log_as = kind, log.bind(**{kind: label})
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._output = OutputLogger(self._log_as, kind)
        self._memory: tuple[int, float] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._guard = Guard()
        ours, theirs = socket.socketpair()
        # Another environment's Python borrows our code and psutil, and must then see none of our libraries.
        paths = [str(Path(__file__).parents[2]), str(Path(psutil.__file__).parents[1])]
        give_back = "del sys.path[-2:]" if python != sys.executable else "del sys.path[-1]"
        # Once the socket closes, the child stays alive so that the guard can find its descendants.
        boot = (
            f"import sys, time; sys.path += {paths!r}; from actors.{_PACKAGES[kind]}.child import main; "
            f"{give_back}; main({theirs.fileno()}); time.sleep(60)"
        )
        with theirs:
            self._child = subprocess.Popen(
                [python, "-P", "-u", "-c", boot],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno(), *inherited],
                process_group=self._guard.shell.pid,
                env={**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace", **self._guard.env},
            )
        self._usage = psutil.Process(self._child.pid)
        self._connected = asyncio.create_task(self._connect(ours))

    @property
    def alive(self) -> bool:
        return self._ending is None and self._child.poll() is None

    async def _connect(self, channel: socket.socket) -> None:
        output = asyncio.StreamReader()
        self._pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), self._child.stdout
        )
        reader, self._writer = await asyncio.open_connection(sock=channel)
        self._logging = asyncio.create_task(self._output.follow(output))
        self._tasks = [asyncio.create_task(self._listen(reader)), asyncio.create_task(self._watch())]

    async def load(self, spec: dict[str, Any], seconds: float | None) -> dict[str, Any]:
        """Have the child import the user's code, and return its description. Raises `InputError` if not."""
        try:
            about: dict[str, Any] = await self.call(spec, seconds and max(seconds, LOAD_SECONDS))
        except Ended as error:
            about = {"error": f"loading it failed:\n{error}"}
        except asyncio.CancelledError:
            await self.close()
            raise
        if "error" in about:
            await self.close()
            raise InputError(about["error"])
        return about

    def limit_memory(self, gigabytes: float) -> None:
        """Limit further growth of resident memory. It is polled, since RLIMIT_AS would break CUDA."""
        self._memory = self._resident(descendants=True), gigabytes

    async def call(self, request: object, seconds: float | None, grace: float = 0) -> Any:
        await asyncio.shield(self._connected)
        if self._ending:
            raise Ended("its process had ended", over_limit=False, shared=True)
        number = next(self._numbers)
        self._writer.write(pack((number, request)))
        if not self._calls:
            self._output.tail = b""
        reply = self._calls[number] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([reply], timeout=seconds and seconds + grace)
        except asyncio.CancelledError:
            reply.cancel()
            if len(self._calls) == 1:  # or the next call would spend its time limit waiting for this one
                self._end("its call was cancelled")
            self._calls.pop(number, None)
            raise
        if seconds and not reply.done():
            self._end(too_slow(seconds), over_limit=True)
        return await reply

    async def close(self) -> None:
        await asyncio.shield(self._end("the worker is stopping"))

    def _end(self, reason: str | None, over_limit: bool = False) -> asyncio.Task[None]:
        self._ending = self._ending or asyncio.create_task(self._kill(reason, over_limit))
        return self._ending

    async def _kill(self, reason: str | None, over_limit: bool) -> None:
        await self._connected
        for task in self._tasks:
            task.cancel()
        try:
            if over_limit:
                self._child.send_signal(STACK_SIGNAL)
            if over_limit or not reason:
                await asyncio.sleep(0.2)  # for it to print its stack, or to finish exiting
        finally:
            await asyncio.to_thread(self._guard.kill)
        self._child.kill()  # in case it has left both the guard's group and its environment
        status = await asyncio.to_thread(self._child.wait)
        await asyncio.wait([self._logging], timeout=1)
        self._pipe.close()
        self._writer.transport.abort()
        if died := not reason:
            reason = f"its process died ({cause_of_death(status)})"
        if not self._calls and (over_limit or died):
            self._log_as.warning(f"{self._kind}'s process ended between calls", reason=reason)
        for reply in self._calls.values():
            if not reply.done():
                printed = self._output.tail.decode(errors="replace").strip()
                text = shorten(f"{printed}\n{reason}".strip())
                reply.set_exception(Ended(text, over_limit, shared=len(self._calls) > 1))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, OSError, ValueError, TypeError):
            while True:
                number, answer = await receive(reader)
                if (reply := self._calls.pop(number, None)) and not reply.done():
                    reply.set_result(answer)
        self._end(None)

    async def _watch(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(_WATCH_SECONDS)
            if self._child.poll() is not None:
                self._end(None)
            elif self._memory:
                loaded, gigabytes = self._memory
                # Finding descendants reads the whole process table, so it is done less often.
                if self._resident(bool(self._calls) and tick % 5 == 0) - loaded > gigabytes * 2**30:
                    reason = f"it went over its memory limit of {gigabytes:g} GB (the reward's `memory_gb`)"
                    self._end(reason, over_limit=True)

    def _resident(self, descendants: bool) -> int:
        total = 0
        with contextlib.suppress(psutil.Error):
            total += self._usage.memory_info().rss
            for process in self._usage.children(recursive=True) if descendants else []:
                total += process.memory_full_info().uss  # a fork's shared pages are not new memory
        return total
