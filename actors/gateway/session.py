"""One episode's requests: their limits, their retries, and the sampling of their replies."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.config.environment import EnvironmentConfig
from common.messages import Completion, Ending, Task, TokenIds

from ..engines.interface import Engine
from ..environments.album import Album
from ..environments.running import Interrupted
from .budget import Budget
from .exchange import Answer, Ask, Refusal
from .outcome import Reward
from .prompts import Prompts, TooLong
from .tree import Context, Reply

SPARE_REQUESTS, REQUESTS_PER_TURN = 100, 4
"""An episode may make this many requests, refused and retried ones included, before it is ended."""
_GROUP_PROMPT_TOKENS = 12_000_000
"""Each segment carries its whole prompt, and a group must fit into one message."""


@dataclass(frozen=True)
class Service:
    """What all episodes of a generator share."""

    engine: Engine
    prompts: Prompts
    settings: EnvironmentConfig
    context_length: int
    overriding: Callable[[str, Any], None]
    """Called with each setting of a client that is not honoured."""


@dataclass(eq=False)
class Exchange:
    """A request's sampling. It goes on if the client hangs up, since a retry may come for the answer."""

    job: "asyncio.Task[Answer | Refusal]" = field(init=False)
    replies: list[Reply] = field(default_factory=list)
    clients: int = 0
    is_accepted: bool = False
    """Whether its prompt is encoded. Nearly every refusal has come by then."""
    is_delivered: bool = False


class Session:
    def __init__(self, task: Task, service: Service, album: Album | None = None) -> None:
        self._task, self._service, self._settings = task, service, service.settings
        self._album = album or Album()
        self.replies: list[Reply] = []
        """In the order in which they were finished."""
        self.memory: dict[str, Any] = {}
        self.posted: Reward | None = None
        """The reward that the agent has posted, if it has."""
        self.requests = self.retried = self.refused = 0
        self.last_refusal = ""
        self.limit: tuple[Ending, str] | None = None
        """The limit that the agent has run into, unless it has found a way on."""
        self._exchanges: dict[bytes, list[Exchange]] = defaultdict(list)
        self._model: str | None = None
        self._budget = Budget(task.max_new_tokens)
        self._turns = self._prompt_tokens = self._sampling = 0
        self._began = self._last_active = time.monotonic()
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def until_stuck(self) -> str:
        """Returns why the agent must be ended. Raises what the engine has raised."""
        patience, timeout = self._settings.call_timeout_s, self._settings.episode_timeout_s
        while not self._ended.done():
            now = time.monotonic()
            silent_until = (now if self._sampling else self._last_active) + patience
            if now >= silent_until:
                return (
                    f"it neither sent a request nor returned for {patience:g} s (environment.call_timeout_s)"
                )
            if not self._sampling and now >= self._began + timeout + patience:
                self._out_of_time()
                return "it did not return"
            await asyncio.wait([self._ended], timeout=silent_until - now)
        return self._ended.result()

    async def close(self) -> None:
        """A reply that is not finished by now has reached no one, and is not trained."""
        jobs = [exchange.job for same in self._exchanges.values() for exchange in same]
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        if not self._ended.cancel():
            self._ended.exception()  # so that asyncio does not report it as overlooked

    def count_request(self) -> None:
        self.requests += 1
        self._last_active = time.monotonic()
        if self.requests > (most := SPARE_REQUESTS + REQUESTS_PER_TURN * self._settings.max_turns):
            problem = f"it flooded the gateway with more than {most} requests"
            if not self._ended.done():
                self._ended.set_result(problem)
            raise Refusal(problem, "too_many_requests")

    def count_refusal(self, refusal: Refusal) -> None:
        self.refused += 1
        self.last_refusal = str(refusal)

    def note_model(self, name: str) -> None:
        """A second name may be a judge's, and the model in training would then grade itself."""
        self._model = self._model or name
        if name != self._model:
            self._service.overriding("model", f"{name}, which the model in training plays too")

    def post_reward(self, reward: Reward) -> None:
        """A model with a shell could post one too, so it never replaces what a function returns."""
        if not self._settings.command:
            raise Refusal("only an environment.command may post its reward; a function returns it")
        self.posted = reward

    @contextlib.contextmanager
    def exchange(self, ask: Ask, digest: bytes, is_retry: bool) -> Iterator[Exchange]:
        """A retry joins the exchange that it repeats. Any other request is sampled, however like another.

        A request is a retry if its client says so, or if an identical one has lost its client.
        """
        same = self._exchanges[digest]
        same[:] = [each for each in same if each.replies or not each.job.done()]
        lost = [each for each in same if not (each.clients or each.is_delivered)]
        if lost or (is_retry and same):
            exchange = lost[0] if lost else same[-1]
            self.retried += 1
        else:
            same.append(exchange := Exchange())
            exchange.job = asyncio.create_task(self._guarded(ask, exchange))
        exchange.clients += 1
        try:
            yield exchange
        finally:
            exchange.clients -= 1

    async def count_tokens(self, ask: Ask) -> int:
        return len((await self._context(ask)).ids())

    async def _guarded(self, ask: Ask, exchange: Exchange) -> Answer | Refusal:
        self._sampling += 1
        try:
            return await self._answer(ask, exchange)
        except Refusal as refusal:
            return refusal
        except Exception as error:  # the generator's fault, and not the agent's
            if not self._ended.done():
                self._ended.set_exception(error)
            return Refusal("the generator has failed, or is leaving", "server_error", 500)
        finally:
            self._sampling -= 1
            self._last_active = time.monotonic()

    async def _answer(self, ask: Ask, exchange: Exchange) -> Answer:
        context = await self._context(ask)
        prompt, exchange.is_accepted = context.ids(), True
        self._report_overrides(ask)
        extends = await self._admit(ask, context, len(prompt))
        room = self._service.context_length - len(prompt)
        wanted = min(limit for limit in (ask.max_tokens, self._settings.max_turn_tokens, 2**31) if limit)
        sampled = await asyncio.gather(*(self._sample(prompt, min(wanted, room), ask) for _ in range(ask.n)))
        choices = []
        for number, tokens in enumerate(sampled):
            if tokens.finish_reason != "stop" and tokens.length < wanted:
                refusal = self._out_of_context("more") if tokens.length == room else self._out_of_tokens()
            if tokens.length:
                reply, choice = self._service.prompts.reply(ask, context, tokens, extends and not number)
                self.replies.append(reply)
                exchange.replies.append(reply)
                choices.append(choice)
        if len(choices) < ask.n:
            raise refusal
        return Answer(choices, len(prompt))

    async def _context(self, ask: Ask) -> Context:
        try:  # in a thread, since a long request would hold up every other episode
            return await asyncio.to_thread(
                self._service.prompts.context, ask, [*self.replies], self._task.prompt, self._album
            )
        except TooLong as size:
            raise self._out_of_context(str(size)) from None
        except RecursionError:
            raise Refusal("a tool call's arguments are nested too deeply") from None

    async def _admit(self, ask: Ask, context: Context, length: int) -> bool:
        """Count the request against the episode's limits. Returns whether it extends its parent's segment."""
        settings, parent = self._settings, context.parent
        if time.monotonic() - self._began > settings.episode_timeout_s:
            raise self._out_of_time()
        if self._turns + ask.n > settings.max_turns:
            problem = f"an episode may have {settings.max_turns} replies (environment.max_turns)"
            raise self._limit("turn_limit", problem)
        if length >= self._service.context_length:
            raise self._out_of_context(f"{length:,} tokens")
        extends = bool(parent and not parent.is_extended and len(context.added))
        forked_tokens = length * (ask.n - extends)
        if (self._prompt_tokens + forked_tokens) * self._task.group_size > _GROUP_PROMPT_TOKENS:
            problem = f"the prompts of a group's forks may have {_GROUP_PROMPT_TOKENS:,} tokens in all"
            raise self._limit("token_limit", problem)
        self._turns += ask.n
        self._prompt_tokens += forked_tokens
        if parent and extends:
            parent.is_extended = True
        if not await self._budget.spend(len(context.added) * extends):
            self._turns -= ask.n
            if parent and extends:
                parent.is_extended = False
            raise self._out_of_tokens()
        if self.limit and self.limit[0] == "token_limit":  # it has shortened its history
            self.limit = None
        return extends

    async def _sample(self, prompt: TokenIds, limit: int, ask: Ask) -> Completion:
        task, reply = self._task, Completion.empty()
        options = task.options.model_copy(update={"stop": task.options.stop + ask.stop})
        while reply.finish_reason != "stop" and reply.length < limit:
            # vLLM would count the begun tokens as the prompt's, so such penalties need a single call.
            if not (share := await self._budget.reserve(limit - reply.length, whole=options.counts_tokens)):
                break
            before, begun = np.concatenate([prompt, reply.token_ids]), reply.length
            (more,) = await self._album.sample(
                self._service.engine, before, 1, share, task.temperature, options, begun
            )
            self._budget.settle(share, more.length)
            if more.finish_reason == "abort":
                raise Interrupted
            reply = reply.followed_by(more)
        return reply

    def _report_overrides(self, ask: Ask) -> None:
        ours = self._task.options.model_dump() | {"temperature": self._task.temperature}
        ours |= {"logprobs": False, "top_logprobs": 0, "parallel_tool_calls": True, "logit_bias": {}}
        for name, value in ask.settings.items():
            if value != ours.get(name):
                self._service.overriding(name, value)
        if ask.schema is not None:
            self._service.overriding("response_format", "a format, which is asked for in the system message")
        if ask.tool_choice == "required" and not self._service.prompts.can_force(ask):
            self._service.overriding("tool_choice", "required")

    def _out_of_context(self, size: str) -> Refusal:
        problem = (
            f"the maximum context length is {self._service.context_length:,} tokens (data.max_prompt_tokens "
            f"plus sampling.max_new_tokens), and the request needs {size}"
        )
        return self._limit("token_limit", problem, "context_length_exceeded")

    def _out_of_time(self) -> Refusal:
        seconds = self._settings.episode_timeout_s
        return self._limit(
            "time_limit", f"the episode's {seconds:g} s are over (environment.episode_timeout_s)"
        )

    def _out_of_tokens(self) -> Refusal:
        problem = (
            f"an episode may have {self._task.max_new_tokens:,} tokens of replies and of the messages "
            "between them (sampling.max_new_tokens)"
        )
        return self._limit("token_limit", problem, "context_length_exceeded" if self._budget.left else "")

    def _limit(self, ending: Ending, problem: str, code: str = "") -> Refusal:
        """Its status is 400, since clients would retry a 429."""
        self.limit = ending, problem
        return Refusal(problem, code or "episode_limit")
