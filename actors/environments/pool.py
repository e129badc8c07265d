"""A pool of processes that run the user's environment and tools. `child.py` is the other end."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import AsyncIterator
from typing import Any

import structlog

from actors.user_code.channel import STACK_SIGNAL, pack, receive
from actors.user_code.faults import cause_of_death
from actors.user_code.process import Ended, Process
from common.config import Config
from common.errors import InputError

log = structlog.get_logger()


class EpisodeFailed(Exception):
    """The user's code raised, hung, crashed or returned something invalid."""


class EpisodeProcess:
    """A process that runs one episode at a time."""

    def __init__(self, parent: Process, seconds: float) -> None:
        self.parent, self._seconds = parent, seconds
        self._ending: asyncio.Task[int] | None = None

    async def open(self, fd_socket: socket.socket) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(fd_socket, [b"."], [theirs.fileno()])
        try:
            self._pid: int = await self.parent.call(None, None)
        except BaseException:
            ours.close()
            raise
        self._reader, self._writer = await asyncio.open_connection(sock=ours)

    @property
    def usable(self) -> bool:
        return self._ending is None and self.parent.alive and not self._reader.at_eof()

    async def call(self, method: str, *arguments: Any, calls: int | None = 1) -> Any:
        """Call a method of the child's runner. The time limit is `calls` times `call_timeout_s`, or none."""
        seconds = calls and self._seconds * calls
        self._writer.write(pack((method, arguments)))
        try:
            async with asyncio.timeout(seconds):
                answer = await receive(self._reader)
        except TimeoutError:
            await self.print_stack()
            await asyncio.shield(self.end())
            limit = f"{seconds:g} s (environment.call_timeout_s)"
            raise EpisodeFailed(f"{method} ran past {limit}; the generator's log has its stack") from None
        except (EOFError, OSError):
            status = await asyncio.shield(self.end())
            raise EpisodeFailed(f"its process died in {method} ({cause_of_death(status)})") from None
        except asyncio.CancelledError:
            self.end()
            raise
        if "error" in answer:
            raise EpisodeFailed(answer["error"])
        return answer["value"]

    async def print_stack(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, STACK_SIGNAL)
        await asyncio.sleep(0.2)

    def end(self) -> asyncio.Task[int]:
        self._ending = self._ending or asyncio.create_task(self._kill())
        return self._ending

    async def _kill(self) -> int:
        try:
            return int(await self.parent.call(self._pid, None))
        except Ended:  # the parent has died, and has taken its forks with it
            return -signal.SIGKILL
        finally:
            self._writer.transport.abort()


class ProcessPool:
    def __init__(self, config: Config, url: str | None = None) -> None:
        """`url` is the gateway's, in a run with an agent."""
        assert config.environment
        self._settings = config.environment
        needs = config.algorithm.needs
        searched = ["valid_actions", *([] if needs.world_model else ["clone"])] if needs.search else []
        self._spec = self._settings.model_dump() | {"url": url, "methods": ["reset", "step", *searched]}
        self._spec["images"] = config.images.wanted
        self._parent: Process | None = None
        self._fd_socket = socket.socket(socket.AF_UNIX)
        self._starting = asyncio.Lock()
        self._idle: list[EpisodeProcess] = []
        self.tools: list[dict[str, Any]] = []
        """Each tool's name, docstring and parameters. Known after `start`."""

    async def start(self) -> Process:
        """Load the user's code, unless it is loaded. Raises `InputError`."""
        async with self._starting:
            if self._parent and self._parent.alive:
                return self._parent
            await self.close()
            self._fd_socket, theirs = socket.socketpair()
            with theirs:
                spec = self._spec | {"fd_socket": theirs.fileno()}
                settings = self._settings
                label = settings.use or settings.agent_name or "tools"
                parent = self._parent = Process(label, "environment", [theirs.fileno()], settings.python)
            try:
                self.tools = (await parent.load(spec, self._settings.call_timeout_s))["tools"]
            except InputError as error:
                raise InputError(f"environment: {error}") from None
            return parent

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[EpisodeProcess]:
        """A process for one episode. It returns to the pool only if the episode ended cleanly."""
        while self._idle and not self._idle[-1].usable:
            self._idle.pop().end()
        process = self._idle.pop() if self._idle else await self._new_process()
        try:
            yield process
        except BaseException:
            await self._clean_up(process)
            process.end()
            raise
        # Tools and agents keep any state in their module, where the next episode would find it.
        if await self._clean_up(process) and not (self.tools or self._settings.agent_name):
            self._idle.append(process)
        else:
            process.end()

    async def _new_process(self) -> EpisodeProcess:
        async def opened() -> EpisodeProcess:
            process = EpisodeProcess(await self.start(), self._settings.call_timeout_s)
            await process.open(self._fd_socket)
            return process

        # Shielded, because a cancelled call would end the parent, and every other episode with it.
        opening = asyncio.create_task(opened())
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(
                lambda done: done.cancelled() or done.exception() or done.result().end()
            )
            raise
        except (InputError, Ended, OSError) as error:
            raise EpisodeFailed(f"no process could be started for it: {error}") from None

    async def _clean_up(self, process: EpisodeProcess) -> bool:
        try:
            if process.usable:
                await process.call("close")
                return True
        except EpisodeFailed as error:
            log.warning("the environment's close failed", error=str(error))
        process.end()
        return False

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        if self._parent:
            await self._parent.close()
        await asyncio.gather(*(process.end() for process in idle))
        self._fd_socket.close()
