"""The tokens around the model's replies. A reply itself is never rendered or encoded: its ids are kept.

What comes between two replies is found by rendering a stand-in reply and the new messages, and taking
the text from the stand-in's stop token on. So a template that would rewrite earlier turns never sees them.
"""

from typing import Any

import numpy as np
import structlog

from common.config import Config
from common.errors import InputError
from common.images.processor import Processor
from common.messages import Prompt, TokenIds

from .album import Album
from .pool import EpisodeFailed
from .template import MARK, QUESTION, WITH_TOOLS, ChatTemplate
from .template import Messages as Messages

log = structlog.get_logger()


class Chat(ChatTemplate):
    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        stop_ids: list[int],
        tools: Messages,
        processor: Processor | None = None,
    ) -> None:
        """Raises `InputError` for a template whose turns cannot be appended to each other."""
        super().__init__(config, tokenizer, stop_ids, processor)
        self._system = config.data.system_prompt
        self._tools = [*(config.data.tools or []), *tools] or None
        try:
            self._check(tools)
            self.stop_id: int = self.between([QUESTION], closed=False)[0]
            """The token that ends a reply."""
        except EpisodeFailed as error:
            raise InputError(
                f"environment: {error}. Name a Jinja file with another in model.chat_template"
            ) from None

    def opening(self, prompt: Prompt, observation: str, album: Album | None = None) -> TokenIds:
        """The row's messages, with the observation added to the last, up to where the model replies."""
        album = album or Album()
        content, observation = album.content_of(prompt), album.admitted(observation)
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
        if self._system and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": self._system})
        if observation and messages[-1]["role"] == "user":
            messages[-1] = {
                **messages[-1],
                "content": f"{messages[-1]['content']}\n\n{self.escaped(observation)}",
            }
        elif observation:
            messages.append({"role": "user", "content": self.escaped(observation)})
        if self.templated:
            text = self.render(messages, self._tools)
        else:
            text = "\n\n".join(m["content"] for m in messages) + ("\n" if observation else "")
        ids = album.encode(text, self.encode, templated=self.templated)
        return np.array(self.with_bos(ids, prompt), np.int32)

    def between(self, messages: Messages, album: Album | None = None, *, closed: bool) -> TokenIds:
        """The tokens between one reply and the next. A `closed` reply has its own stop token."""
        album = album or Album()
        messages = [{**each, "content": self.escaped(album.admitted(each["content"]))} for each in messages]
        if self.templated:
            text = self._after_reply([QUESTION], messages)
        else:
            text = "".join([self.stops[0], *(f"{message['content']}\n" for message in messages)])
        return np.array(album.encode(text, self.encode, templated=self.templated)[closed:], np.int32)

    def action(self, text: str) -> TokenIds:
        """An action's text, encoded as a whole reply."""
        return np.array([*self.encode(self.escaped(text)), self.stop_id], np.int32)

    def _after_reply(self, earlier: Messages, messages: Messages) -> str:
        reply = {"role": "assistant", "content": MARK}
        if messages[0]["role"] == "tool":
            calls = [{"id": f"call{number:05}", **message} for number, message in enumerate(messages)]
            results = [{**call, "tool_call_id": call["id"]} for call in calls]
            # Gemma writes a reply's text after the results, so the stand-in has text only if it must.
            text = self._with_calls(earlier, calls, "" if self.writes_calls else MARK, results)
        else:
            text = self.render([*earlier, reply, *messages], None)
        _, found, rest = text.rpartition(MARK)
        if found and (stops := [place for stop in self.stops if (place := rest.find(stop)) >= 0]):
            return rest[min(stops) :]
        # gpt-oss ends its last reply with a stop token, and earlier ones with a token that stops nothing.
        last = self.render([*earlier, reply], None, more=False).rpartition(MARK)[2]
        if found and last in self.stops and (ending := self._special.match(rest)):
            return last + rest[ending.end() :]
        raise EpisodeFailed(f"{self.name} leaves earlier replies out, or ends them with no stop token")

    def _check(self, tools: Messages) -> None:
        if tools and not self.shows_tools(tools):
            raise EpisodeFailed(f"{self.name} is missing, or has no place for tools ({WITH_TOOLS})")
        if not self.templated:
            return
        thought = [QUESTION, {"role": "assistant", "content": "<think>\nmusing\n</think>\n\nb"}, QUESTION]
        answers = [{"role": "user", "content": "sighting"}]
        answers += [{"role": "tool", "name": "f", "content": "sighting"}] if tools else []
        for answer in answers:
            second, third = (self._after_reply(earlier, [answer]) for earlier in ([QUESTION], thought))
            if "sighting" not in second:
                raise EpisodeFailed(
                    f"{self.name} shows no {answer['role']} message after a reply's stop token"
                )
            if second != third:
                raise EpisodeFailed(f"{self.name} writes a turn differently by its place in the conversation")
        if "musing" not in self.render(thought, None):
            log.info(f"{self.name} drops the reasoning of earlier turns; episodes keep it, as it was sampled")
