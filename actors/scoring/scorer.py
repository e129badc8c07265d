"""All of a run's rewards, applied to a group."""

import asyncio
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import structlog

from common.config import Config
from common.config.rewards import RewardConfig
from common.errors import InputError
from common.images.marks import with_tags
from common.images.pictures import require_pillow
from common.messages import Completion, Group, Prompt, RewardError, Scores, Task, Turn
from common.segments import added_images

from .agents import of_agent, with_stopped_agents_last
from .results import LARGEST, Result
from .runners import BuiltInRunner, ChildProcessRunner, Runner
from .sample import Sample
from .sources import is_for, names_of
from .text import TextCodec, tokenizer_settings
from .trainers import about_the_run

log = structlog.get_logger()

_PROMPT_END_TOKENS = 32


class Scorer:
    capacity = 4
    """How many groups it can score at once. `start` sets this and `code_digest`."""
    code_digest = ""
    """The hash of the source code of the user's reward functions."""

    def __init__(self, config: Config, files: dict[str, bytes] | None, rows: int | None = None) -> None:
        """`rows` counts the training data, where that is known."""
        self._config, self._files = config, files
        template = tokenizer_settings(files or {}).get("response_template")
        self._run = about_the_run(config, rows, template)
        self._chains, self._split_label = config.algorithm.needs.chain_split, f"{config.algorithm.name}.split"
        self._runners: dict[str, Runner] = {}
        self._codec: TextCodec | None = None
        self._warned: set[str] = set()

    async def start(self) -> None:
        """Load every function, or raise `InputError` and leave nothing running."""
        if self._config.images.wanted:
            require_pillow()
        markers = [self._chains.marker] if self._chains else []
        try:
            async with asyncio.TaskGroup() as starts:
                for reward in self._config.rewards:
                    starts.create_task(self._start(reward, "reward", markers))
                if self._chains and self._chains.split:
                    folder = next((reward.folder for reward in self._config.rewards if reward.folder), None)
                    split = RewardConfig(use=self._chains.split, name=self._split_label, folder=folder)
                    starts.create_task(self._start(split, "split", markers))
            self._codec = None if self._files is None else TextCodec(self._files, markers)
        except BaseException as error:
            await self.close()
            raise error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error from None
        for runner in self._runners.values():
            calls_per_group = self._config.sampling.group_size if runner.per_sample else 1
            self.capacity = max(self.capacity, math.ceil(runner.concurrency / calls_per_group) + 1)
        digests = "".join(runner.digest for runner in self._runners.values())
        self.code_digest = hashlib.sha256(digests.encode()).hexdigest()[:16]

    async def _start(self, reward: RewardConfig, kind: Any, markers: list[str]) -> None:
        runner: Runner
        try:
            if ":" in reward.use:
                runner = ChildProcessRunner(reward, kind, self._run)
            elif kind == "split" or reward.use.endswith(".py"):
                raise InputError(f"name the function too, as in {reward.use}:my_function")
            else:
                runner = BuiltInRunner(reward, self._config)
                markers += runner.built_in.markers
            self._runners[reward.label] = runner
            await runner.start()
        except InputError as error:
            raise InputError(f"reward '{reward.label}': {error}") from None

    async def score(self, group: Group) -> Scores:
        """A function's fault is never raised: it is in the result's `errors`."""
        assert self._codec, "scoring token ids needs the tokenizer's files"
        task = group.task
        blank = replace(
            self._blank(task.prompt),
            max_new_tokens=task.max_new_tokens,
            step=task.version,
            mode="train" if task.held_out is None else "eval",
        )
        samples = [self._sample(blank, task, completion) for completion in group.completions]
        scores = await self._score(samples, names_of(task.prompt, task.held_out))
        return with_stopped_agents_last(scores, group, self._config)

    async def score_texts(
        self,
        prompt: Prompt,
        completions: list[str],
        sampled: bool = False,
        held_out: str | None = None,
        without: Sequence[str] = (),
    ) -> Scores:
        """Score ready text as if it had ended by itself at step 0, but not with the rewards in `without`.

        A text with no mark of thinking is a reply, whatever the prompt opened, unless it was `sampled`.
        """
        blank, codec = self._blank(prompt), self._codec
        samples = [
            replace(
                blank,
                text=t,
                token_ids=codec.encode(t) if codec else None,
                raw=blank.raw and (blank.raw[0], t),
            )
            for t in completions
        ]
        if not sampled:
            samples = [
                s if "</think>" in s.marks.tagged(s.whole) else replace(s, prompt_end="") for s in samples
            ]
        if self._config.environment:  # each text stands for an episode of one turn
            samples = [
                replace(s, turns=[Turn(reply=s.text).model_dump(exclude={"decision"})]) for s in samples
            ]
        return await self._score(samples, names_of(prompt, held_out), without)

    async def close(self) -> None:
        await asyncio.gather(*(runner.close() for runner in self._runners.values()))

    def _blank(self, prompt: Prompt) -> Sample:
        end = prompt.content[-200:] if isinstance(prompt.content, str) else ""
        if self._codec and len(prompt.token_ids):
            end = self._codec.raw(prompt.token_ids[-_PROMPT_END_TOKENS:].tolist())
        limit = self._config.sampling.max_new_tokens
        blank = Sample(
            "", prompt.content, prompt.answer, prompt.columns, prompt_end=end, max_new_tokens=limit
        )
        if prompt.images:
            blank = replace(blank, prompt=with_tags(prompt.content), marked_prompt=prompt.content)
        if prompt.images or self._config.images.wanted:
            blank = replace(blank, images=[image.data for image in prompt.images])
        if self._codec and self._run["response_template"] and isinstance(prompt.content, list):
            blank = replace(blank, raw=(self._codec.raw(prompt.token_ids.tolist()), ""))
        return replace(blank, marks=self._codec.marks) if self._codec else blank

    def _sample(self, blank: Sample, task: Task, completion: Completion) -> Sample | None:
        assert self._codec
        codec, ids, episode = self._codec, completion.token_ids.tolist(), completion.episode
        blank = replace(blank, finished=completion.finish_reason == "stop")
        if episode is None:
            raw = blank.raw and (blank.raw[0], codec.raw(ids))
            return replace(blank, text=codec.marked(ids), plain=codec.decode(ids), token_ids=ids, raw=raw)
        if episode.ending == "failed":
            return None
        if blank.images is not None:
            blank = replace(
                blank,
                images=[
                    *blank.images,
                    *(i.data for i in added_images(task.prompt.images, completion.segments)),
                ],
            )
        turns = [turn.model_dump(exclude={"decision"}) for turn in episode.turns]
        own = completion.token_ids[completion.loss_mask].tolist()
        sample = replace(
            blank, text=turns[-1]["reply"] if turns else "", token_ids=own, turns=turns, raw=None
        )
        if episode.agent:
            return of_agent(sample, completion, codec)
        if self._config.environment and self._config.environment.tools:
            whole = {"messages": episode.messages, "token_ids": ids, "text": codec.decode(ids)}
            sample = replace(sample, with_tools=whole)
        if self._config.algorithm.needs.search:  # the replies are actions, chosen and not written
            return replace(sample, prompt_end="")
        start = int(np.flatnonzero(~completion.loss_mask).max(initial=-1)) + 1
        before = [*task.prompt_of(completion.segments[0]).tolist(), *ids[:start]][-_PROMPT_END_TOKENS:]
        plain = None if codec.marked(ids[start:]) == codec.decode(ids[start:]) else codec.decode(ids[start:])
        return replace(sample, prompt_end=codec.raw(before), plain=plain)

    async def _score(
        self, given: Sequence[Sample | None], source: list[str], without: Sequence[str] = ()
    ) -> Scores:
        """None stands for a failed episode, which no reward sees. `source` holds the row's source's names."""
        sheet = _Sheet(len(given), self._config.gates)
        samples = {index: sample for index, sample in enumerate(given) if sample}
        rewards = {reward.label: reward for reward in self._config.rewards}
        others = [reward for reward in rewards.values() if not is_for(reward, source)]
        for reward in others:
            sheet.add_columns(reward.label, reward)
        # Ready text is scored without the environment's return, which is for every row.
        has_return = self._config.environment and self._config.environment.has_return
        if others and len(others) == len(rewards) and not self._chains and not has_return:
            names = ", ".join(source) or "give the row a data_source column"
            problem = f"no reward is for this row; name its source in a reward's `sources` ({names})"
            sheet.errors[others[0].label, problem] = [*samples]
        calls = [
            (label, indices, runner.call([samples[index] for index in indices]))
            for label, runner in self._runners.items()
            if rewards.get(label) not in others and label not in without
            for indices in ([[i] for i in samples] if runner.per_sample else [[*samples]])
            if indices
        ]
        results = await asyncio.gather(*(call for _, _, call in calls))
        for (label, indices, _), result in zip(calls, results, strict=True):
            sheet.enter(label, rewards.get(label), indices, result)
        for name in sheet.not_finite - self._warned:
            log.warning("reward is NaN or infinite, and counts as None", reward=name)
        self._warned |= sheet.not_finite
        chain_characters = sheet.rewards.pop(self._split_label, None)
        return Scores(
            rewards=sheet.rewards,
            errors=[RewardError(reward=r, completions=c, traceback=t) for (r, t), c in sheet.errors.items()],
            metrics=sheet.metrics,
            extras=sheet.extras,
            chain_lengths=self._chain_lengths([*samples.values()], chain_characters),
        )

    def _chain_lengths(self, samples: list[Sample], characters: list[Any] | None) -> list[int | None] | None:
        if not (self._chains and self._codec):
            return None
        if characters is None:
            return [
                self._codec.through_marker(s.token_ids or [], s.plain_text, self._chains.marker)
                for s in samples
            ]
        return [
            None if count is None else self._codec.covering(sample.token_ids or [], sample.plain_text[:count])
            for sample, count in zip(samples, characters, strict=True)
        ]


class _Sheet:
    """Gathers the results of calls into columns with one place per completion."""

    def __init__(self, size: int, gates: list[str]) -> None:
        self.size, self._gates = size, gates
        self.rewards: dict[str, list[Any]] = defaultdict(lambda: [None] * size)
        self.extras: dict[str, list[Any]] = defaultdict(lambda: [None] * size)
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.errors: dict[tuple[str, str], list[int]] = defaultdict(list)
        self.not_finite: set[str] = set()

    def add_columns(self, label: str, reward: RewardConfig | None) -> None:
        for name in [label, *(reward.weights if reward else [])]:
            self.rewards.setdefault(name, [None] * self.size)

    def enter(self, label: str, reward: RewardConfig | None, indices: list[int], result: Result) -> None:
        self.add_columns(label, reward)
        if result.error is not None:
            self.errors[label, result.error] += indices
            return
        for index, value in zip(indices, result.values, strict=True):
            if reward and (problem := _lacking(reward, value, self._gates) or _too_large(reward, value)):
                self.errors[label, problem].append(index)
            else:
                self._enter_value(label, index, value)
        self._enter_logged(label, indices, result)

    def _enter_value(self, label: str, index: int, value: dict[str, Any]) -> None:
        for part, number in value.items():
            name = f"{label}/{part}" if part else label
            if isinstance(number, str | bool):
                self.extras[name][index] = number
            elif number is not None and abs(number) <= LARGEST:
                self.rewards[name][index] = number
            elif number is not None:
                self.not_finite.add(label)

    def _enter_logged(self, label: str, indices: list[int], result: Result) -> None:
        for name, numbers in result.metrics.items():
            self.metrics[name] += numbers
        for name, values in result.extras.items():
            if len(values) == len(indices):
                for index, extra in zip(indices, values, strict=True):
                    self.extras[name][index] = extra
            else:
                problem = f"log_extra got {len(values)} values of '{name}' for {len(indices)} completions"
                log.warning("extra column left out", reward=label, reason=problem)


def _too_large(reward: RewardConfig, value: dict[str, Any]) -> str | None:
    for number in (value.get(part) for part in reward.parts or [""]):
        if isinstance(number, float) and LARGEST < abs(number) < math.inf:
            return f"it gave {number:g}, and a reward must lie within ±{LARGEST:g}; scale it down, or clip it"
    return None


def _lacking(reward: RewardConfig, value: dict[str, Any], gates: list[str]) -> str | None:
    """Why nothing in this value could be trained on. Left alone, a misspelt part would be None for ever."""
    if value == {"": None}:
        return None
    given = ", ".join(name or "score" for name, part in value.items() if not isinstance(part, str))
    if not reward.parts and "" not in value:
        return f"it returned no 'score', only: {given}. Return one, or give weights in the reward's `parts`"
    for part in reward.parts:
        if isinstance(value.get(part, ""), str):
            return f"the reward's `parts` names '{part}', but it returned only: {given}"
    for label, _, part in (gate.partition("/") for gate in gates):
        if label == reward.label and part and isinstance(value.get(part, ""), str):
            return f"a gate names its part '{part}', but it returned only: {given}"
    return None
