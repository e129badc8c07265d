"""Runs one reward with its time limit: in child processes, or in the worker if it cannot hang."""

import asyncio
import inspect
from typing import Any, Literal

import structlog

from common.config import Config
from common.config.rewards import RewardConfig
from common.errors import InputError

from ..rewards import make
from ..user_code.faults import describe, too_slow
from ..user_code.process import Ended, Process
from .results import Result, read_value
from .sample import Sample, pack_samples

log = structlog.get_logger()

DEFAULT_SECONDS = 60.0
ASYNC_CALLS = 64

Kind = Literal["reward", "split", "built-in"]


class _Slot:
    """Holds one child process. It is started on first use, and restarted after it dies."""

    def __init__(self, reward: RewardConfig, spec: dict[str, Any]) -> None:
        self._reward, self._spec = reward, spec
        self._lock = asyncio.Lock()
        self._process: Process | None = None
        self._closed = False
        self.about: dict[str, Any] = {}

    async def ready(self) -> Process:
        async with self._lock:
            if self._process and self._process.alive:
                return self._process
            if self._process:
                await self._process.close()
            if self._closed:
                raise InputError("the worker is stopping")
            process = self._process = Process(self._reward.label)
            # A built-in may be downloading a model.
            seconds = None if self._spec["kind"] == "built-in" else self._spec["timeout"]
            about = await process.load(self._spec, seconds)
            if self.about and about["digest"] != self.about["digest"]:
                log.warning("reward restarted with changed source", reward=self._reward.label)
            self.about = about
            process.limit_memory(self._reward.memory_gb)
            return process

    async def close(self) -> None:
        self._closed = True
        if self._process:
            await self._process.close()


class ChildProcessRunner:
    """A pool of child processes, one for each concurrent call. An async function's calls share one."""

    per_sample = True
    digest = ""

    def __init__(self, reward: RewardConfig, kind: Kind, run: dict[str, Any] | None = None) -> None:
        """`run` is what `about_the_run` gives."""
        self._reward = reward
        self._seconds = reward.timeout_s or DEFAULT_SECONDS
        self._spec = reward.model_dump(include={"use", "args", "folder"})
        self._spec |= {"kind": kind, "timeout": self._seconds, "run": run}
        self._slots = [_Slot(reward, self._spec)]
        self._spare, self._spare_lock = _Slot(reward, self._spec), asyncio.Lock()

    async def start(self, lazily: bool = False) -> None:
        first = self._slots[0]
        if not lazily:
            await first.ready()
            self.per_sample, self.digest = first.about["per_sample"], first.about["digest"]
        is_async = first.about.get("is_async")
        self.concurrency = self._reward.concurrency or (ASYNC_CALLS if is_async else 1)
        self._grace = 2.0 if is_async else 0.0  # for the child to cancel a slow call itself
        for _ in range(1, self.concurrency):
            self._slots.append(first if is_async else _Slot(self._reward, self._spec))
        self._free = self._slots[::-1]  # a stack, so that a process starts only when the others are busy
        self._turns = asyncio.Semaphore(self.concurrency)

    async def call(self, samples: list[Sample]) -> Result:
        async with self._turns:
            slot = self._free.pop()
            try:
                return await self._call(slot, samples)
            finally:
                self._free.append(slot)

    async def _call(self, slot: _Slot, samples: list[Sample]) -> Result:
        try:
            process = await slot.ready()
            packed = pack_samples(samples, images=self._spec["kind"] == "reward")
            return Result(**await process.call(packed, self._seconds, self._grace))
        except InputError as error:
            return Result(error=str(error))
        except Ended as error:
            if slot is self._spare or not error.shared:
                return Result(error=str(error), over_limit=error.over_limit)
        # Any of the calls that shared the process may have ended it. Run alone, only that one fails.
        async with self._spare_lock:
            return await self._call(self._spare, samples)

    async def close(self) -> None:
        await asyncio.gather(*(slot.close() for slot in {*self._slots, self._spare}))


class BuiltInRunner:
    per_sample = True
    digest = ""

    def __init__(self, reward: RewardConfig, config: Config) -> None:
        self.built_in = make(reward.use, reward.args, reward.folder).in_run(config, reward.label)
        self._label = reward.label
        self._seconds = reward.timeout_s or self.built_in.default_timeout or DEFAULT_SECONDS
        self._is_async = inspect.iscoroutinefunction(self.built_in.score)
        self.concurrency = reward.concurrency or (ASYNC_CALLS if self._is_async else 1)
        self._turns = asyncio.Semaphore(self.concurrency)
        settled = {"args": self.built_in.model_dump(exclude_unset=True), "timeout_s": self._seconds}
        self._children = ChildProcessRunner(reward.model_copy(update=settled), "built-in")

    async def start(self) -> None:
        if self.built_in.runs_in == "worker":
            self.built_in.load()
        else:
            await self._children.start(lazily=self.built_in.runs_in == "child if needed")

    async def call(self, samples: list[Sample]) -> Result:
        try:
            result = await self._call(samples[0])
        except Exception as error:
            return Result(error=describe(error))
        if self.built_in.unchecked is not None:
            unchecked = result.over_limit
            if unchecked:
                log.warning("answer too costly to check", reward=self._label, ending=samples[0].text[-200:])
                result = Result([{"": self.built_in.unchecked}])
            result.log_metric(f"rewards/{self._label}/unchecked", unchecked)
        return result

    async def _call(self, sample: Sample) -> Result:
        if self.built_in.runs_in != "worker":
            value = self.built_in.shortcut(sample)
            return await self._children.call([sample]) if value is None else Result([read_value(value)])
        if not self._is_async:
            return Result([read_value(self.built_in.score(sample))])
        try:
            async with self._turns, asyncio.timeout(self._seconds):
                return Result([read_value(await self.built_in.score(sample))])
        except TimeoutError:
            return Result(error=too_slow(self._seconds))

    async def close(self) -> None:
        await self._children.close()
        await self.built_in.close()


Runner = ChildProcessRunner | BuiltInRunner
