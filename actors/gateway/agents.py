"""An episode that the user's agent leads: it runs in a process of its own, and calls the gateway."""

import asyncio
from dataclasses import dataclass
from typing import Any

import structlog

from actors.user_code.faults import shorten
from common.agent_record import AgentRecord, Request, Told
from common.images.marks import with_tags
from common.messages import Ending, Turn

from ..environments.pool import EpisodeFailed, EpisodeProcess
from ..environments.running import KEPT_CHARACTERS, RunningEpisode
from .exchange import Message
from .outcome import Reward
from .server import Gateway
from .session import Service, Session
from .tree import completion_of

log = structlog.get_logger()

_CUT_OFF = "the last reply was cut off (environment.max_turn_tokens, or the client's own limit)"
_NO_REQUEST = (
    "the agent sent the gateway no request that it could answer. Its client must take its address and its "
    "key from the environment variables, as OpenAI() and Anthropic() do when they are given no arguments"
)


class Overrides(dict[str, str]):
    """The clients' settings that were not honoured. Each is logged once."""

    def add(self, name: str, value: Any) -> None:
        if name not in self:
            self[name] = f"{value!s:.80}"
            log.warning("a setting of the agent's client is overridden", setting=name, asked=self[name])


@dataclass(frozen=True)
class Agent:
    gateway: Gateway
    service: Service

    async def run(
        self, episode: RunningEpisode, process: EpisodeProcess, row: dict[str, Any], seed: int
    ) -> Ending:
        session = Session(episode.task, self.service, episode.album)
        was_stopped = False
        try:
            async with self.gateway.admitting(session) as key:
                reward, text = await _play(session, process, row, seed, key)
            reward = session.posted or reward
        except EpisodeFailed as error:
            if not (limit := _limit_behind(session)):
                _record(episode, session, None, None)
                refusal = f"\nThe gateway's last error was: {session.last_refusal}" * bool(session.refused)
                raise EpisodeFailed(f"{error}{refusal}") from None
            # Few agents expect a limit. They must be trained all the same, or none would learn to stay
            # within the limits.
            session.limit = limit[0], f"{limit[1]}. Then: {str(error).splitlines()[-1]:.300}"
            reward, text, was_stopped = session.posted or (0.0, {}), None, not session.posted
        _record(episode, session, reward, text, was_stopped)
        if not session.replies:
            raise EpisodeFailed(session.last_refusal or _NO_REQUEST)
        episode.tokens = completion_of(session.replies, episode.album)
        return session.limit[0] if session.limit else "done"


def _limit_behind(session: Session) -> tuple[Ending, str] | None:
    """The limit that is the likely cause of an agent's failure, if it has left something to train on."""
    if not session.replies:
        return None
    is_cut = session.replies[-1].tokens.finish_reason == "length"  # openai-agents raises at such a reply
    return session.limit or (("token_limit", _CUT_OFF) if is_cut else None)


async def _play(
    session: Session, process: EpisodeProcess, row: dict[str, Any], seed: int, key: str
) -> tuple[Reward | None, str | None]:
    playing = asyncio.create_task(process.call("play", row, seed, key, calls=None))
    stuck = asyncio.create_task(session.until_stuck())
    try:
        await asyncio.wait([playing, stuck], return_when=asyncio.FIRST_COMPLETED)
        if stuck.done():
            problem = stuck.result()
            await process.print_stack()
            raise EpisodeFailed(f"the agent was ended: {problem}; the generator's log has its stack")
        reward, text = playing.result()
        return reward, text
    finally:
        playing.cancel()
        stuck.cancel()
        await asyncio.gather(playing, stuck, return_exceptions=True)


def _record(
    episode: RunningEpisode, session: Session, reward: Reward | None, text: str | None, stopped: bool = False
) -> None:
    replies, requests = session.replies, []
    places = {reply: place for place, reply in enumerate(replies)}
    for place, reply in enumerate(replies):
        context = reply.context
        total, parts = reward if reward and reply is replies[-1] else (0.0, {})
        calls = len(reply.message.calls)
        episode.turns.append(
            Turn(reply=shorten(reply.text, 2**24), reward=total, parts=parts, tool_calls=calls)
        )
        request = Request(
            follows=places[context.follows] if context.follows else None,
            told=[Told(role=message.role, text=_shown(message)) for message in context.news],
            forked=bool(place) and not reply.extends,
            unread=not reply.is_read,
        )
        requests.append(request)
    if text is None and replies and not replies[-1].is_read:
        text = next((reply.text for reply in reversed(replies) if reply.is_read), None)
    episode.agent = AgentRecord(
        requests=requests,
        has_reward=reward is not None,
        was_stopped=stopped,
        final_reply=text,
        received=session.requests,
        retried=session.retried,
        refused=session.refused,
        limit=session.limit[1] if session.limit else "",
    )


def _shown(message: Message) -> str:
    calls = [f"{call.name}({call.arguments})" for call in message.calls]
    return shorten("\n".join(filter(None, [with_tags(message.content), *calls])), KEPT_CHARACTERS)
