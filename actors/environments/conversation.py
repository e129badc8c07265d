"""An episode in which the model writes its replies. Each turn is appended to the ids already sampled."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from common.images.marks import cleaned, with_tags
from common.messages import Ending

from ..engines.interface import Engine
from ..scoring.text import TextCodec
from .chat import Chat, Messages
from .pool import EpisodeFailed, EpisodeProcess
from .running import RunningEpisode
from .tools import CallReader, Request


@dataclass(frozen=True)
class Conversation:
    engine: Engine
    chat: Chat
    codec: TextCodec
    calls: CallReader | None

    async def run(self, episode: RunningEpisode, process: EpisodeProcess) -> Ending:
        album = episode.album
        opening = await album.work(self.chat.opening, episode.task.prompt, episode.observation, album)
        prompt = marked = episode.check_length(opening)
        while True:
            before, _ = album.placed(marked)
            limit = min(episode.room, episode.settings.max_turn_tokens or episode.room)
            (reply,) = await album.sample(
                self.engine, marked, 1, limit, episode.task.temperature, episode.task.options
            )
            episode.append(reply, None if episode.tokens.segments else prompt)
            ids, marks = reply.token_ids.tolist(), self.codec.marks
            closed = ids[-1] in self.chat.stop_ids  # a stop string ends a reply, but leaves its turn open
            text = self.codec.marked(ids[: -1 if closed else None])
            whole = marks.opening(self.codec.raw(before[-32:].tolist())) + text
            calls: list[Request] = []
            if self.calls:
                calls, message = self.calls.read(whole, before, reply.token_ids)
                episode.messages.append(message)

            if calls:
                messages = await _call_tools(episode, process, text, calls)
            elif episode.settings.use:
                observation, done = await episode.step(process, text, marks.reply(whole).strip())
                if done:
                    return "done"
                messages = [{"role": "user", "content": observation}]
            else:
                episode.record(text, "")
                return "done" if reply.finish_reason == "stop" else "token_limit"

            if ending := episode.limit_reached():
                return ending
            between = await album.work(partial(self.chat.between, closed=closed), messages, album)
            if len(between) >= episode.room:
                return "token_limit"
            episode.append_masked(between)
            marked = np.concatenate([marked, reply.token_ids, between]).astype(np.int32)
            if self.calls:
                episode.messages += with_tags(messages)


async def _call_tools(
    episode: RunningEpisode, process: EpisodeProcess, reply: str, calls: list[Request]
) -> Messages:
    messages: Messages = []
    failures = 0
    for name, arguments, error, call_id in calls:
        try:
            result, failed = (
                (cleaned(error), True) if error else await process.call("call_tool", name, arguments)
            )
        except EpisodeFailed as fault:
            episode.record(reply, "", tool_calls=len(messages) + 1, tool_failures=failures + 1)
            raise EpisodeFailed(f"the tool {name}: {fault}") from None
        messages.append(
            {"role": "tool", "name": name, "content": result} | ({"id": call_id} if call_id else {})
        )
        failures += failed
    results = "\n".join(message["content"] for message in messages)
    episode.record(reply, results, tool_calls=len(calls), tool_failures=failures)
    return messages
