"""The teacher: sampled groups in, and the same groups out with the teacher's log-prob of every token.

Its weights never change, so it reads them from the hub or a folder, and a rewind is nothing to it.
"""

import asyncio
import contextlib
import traceback
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import structlog
from numpy.typing import NDArray

from actors.engines.frozen import open_teachers
from actors.engines.interface import Engine
from actors.worker import Member
from common.errors import InputError, RunError
from common.messages import Group
from common.segments import Segment, TokenIds
from common.streams import Claim
from common.teaching import TEACHER_LOGPS

log = structlog.get_logger()

_GROUPS_AT_ONCE = {"vllm": 16, "transformers": 2}
"""Enough to keep the engine busy, and few enough to leave work for another teacher."""
_TOKENS_PER_CALL, _WITH_PROMPT = 1024, 4096
"""Segments share a call up to these lengths, because transformers then makes a square mask of it."""
_MAX_FAILURES = 4


async def teach(member: Member) -> None:
    if not member.teachers:
        names = ", ".join(teacher.model.name for teacher in member.settings.config.teachers.values())
        raise InputError(f"--model names no teacher of this run, which has {names}.")
    member.status["teachers"] = list(member.teachers)
    async with contextlib.AsyncExitStack() as stack:
        engines = await open_teachers(member.settings, member.teachers, stack)
        member.status["engine"] = ", ".join({f"{each.name} on {each.device}" for each in engines.values()})
        capacity = sum(_GROUPS_AT_ONCE[engine.name] for engine in engines.values())
        await member.consume(lambda: int(member.busy < capacity), _Teacher(member, engines).grade)


class _Teacher:
    def __init__(self, member: Member, engines: dict[str, Engine]) -> None:
        self._member, self._failures_in_a_row = member, 0
        self._engines = {member.keys.teacher(key): engine for key, engine in engines.items()}

    async def grade(self, claim: Claim, group: Group) -> None:
        member = self._member
        log.debug("task taken", task_id=group.task.id)
        try:
            graded = await with_teacher_logps(self._engines[claim.stream], group)
        except RunError:
            raise
        except Exception:
            await member.set_aside(claim, "teaching_failed", error := traceback.format_exc())
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= _MAX_FAILURES:
                failed = f"This teacher failed {_MAX_FAILURES} tasks in a row."
                raise RunError(f"{failed} The last error:\n{error}") from None
            return
        self._failures_in_a_row = 0
        member.totals["groups"] += 1
        member.totals["tokens"] += sum(completion.length for completion in group.completions)
        log.debug("task taught", task_id=group.task.id)
        await member.forward(claim, member.keys.rollouts, graded)


async def with_teacher_logps(engine: Engine, group: Group) -> Group:
    """Each segment is scored in its own context. Those with the same one share its computation."""
    task, by_prompt = group.task, defaultdict[bytes, list[Segment]](list)
    hinted = task.prompt.teaching.hinted if task.prompt.teaching else None
    for segment in (segment for completion in group.completions for segment in completion.segments):
        if segment.arrays["loss_mask"].any():
            by_prompt[(task.prompt_of(segment) if hinted is None else hinted).tobytes()].append(segment)
    found: dict[int, NDArray[np.float32]] = {}

    async def score(prompt: TokenIds, segments: list[Segment]) -> None:
        scored = await engine.score(prompt, [_until_last_trained(segment) for segment in segments])
        for segment, each in zip(segments, scored, strict=True):
            found[id(segment)] = np.pad(each.sampler_logps, (0, len(segment.token_ids) - each.length))

    await asyncio.gather(
        *(
            score(np.frombuffer(key, np.int32), call)
            for key, same in by_prompt.items()
            for call in _calls(same, min(_TOKENS_PER_CALL, _WITH_PROMPT - len(np.frombuffer(key, np.int32))))
        )
    )

    def graded(segment: Segment) -> Segment:
        logps = found.get(id(segment), np.zeros(len(segment.token_ids), np.float32))
        return segment.model_copy(update={"arrays": segment.arrays | {TEACHER_LOGPS: logps}})

    completions = [
        c.model_copy(update={"segments": list(map(graded, c.segments))}) for c in group.completions
    ]
    return group.model_copy(update={"completions": completions})


def _until_last_trained(segment: Segment) -> TokenIds:
    return segment.token_ids[: np.flatnonzero(segment.arrays["loss_mask"])[-1] + 1]


def _calls(segments: list[Segment], room: int) -> Iterator[list[Segment]]:
    call: list[Segment] = []
    for segment in segments:
        if call and sum(len(each.token_ids) for each in [*call, segment]) > room:
            yield call
            call = []
        call.append(segment)
    yield call
