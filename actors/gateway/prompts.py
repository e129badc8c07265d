"""From a request's messages to token ids, and from a reply's ids to a message.

The model reads what the chat template makes of the request, as it will when it is served. Where that text
goes on from an earlier request and its reply, the ids of both are used as they are, and only the rest is
encoded. So one test covers a client that rewrites its history and a template that drops earlier reasoning.
"""

import contextlib
import json
import secrets
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from common.errors import InputError
from common.images.marks import with_tags
from common.messages import Completion, Prompt

from ..environments.album import Album
from ..environments.pool import EpisodeFailed
from ..environments.template import WITH_TOOLS, ChatTemplate
from ..environments.tools import as_call, call_marks, text_parameters
from ..replies.calls import Call
from ..replies.response_template import by_response_template
from ..scoring.text import TextCodec
from .exchange import Ask, Choice, Message, Refusal, ToolCall
from .tree import Context, Reply

_CHARACTERS_PER_TOKEN = (
    32  # far above any real text, so that a huge request is not encoded just to be refused
)
_PROMPT_END = 200
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")


class TooLong(Exception):
    """The request is sure not to fit in the context."""


class Prompts:
    def __init__(self, template: ChatTemplate, codec: TextCodec, context_length: int) -> None:
        if not template.templated:
            raise InputError(
                "environment: an agent sends messages, so the model needs a chat template. Name a Jinja file "
                "in model.chat_template, and do not set data.chat to false"
            )
        self._template, self._codec, self._longest = template, codec, context_length * _CHARACTERS_PER_TOKEN
        self._marks, self._by_template, self._no_tools = codec.marks, False, ""
        # As a server without a reasoning parser does, leave the <think> tags of other models in the content.
        self._thinks = "think" in str(template.tokenizer.chat_template) or len(codec.marks.thinking) > 1
        try:
            if not template.shows_tools():
                raise InputError(f"{template.name} has no place for tools ({WITH_TOOLS})")
            self._marks, self._by_template = call_marks(template, codec.marks)
        except (InputError, EpisodeFailed) as error:  # only an agent that sends tools needs to know
            self._no_tools = f"{error}. Name a Jinja file with another in model.chat_template"

    def context(self, ask: Ask, earlier: list[Reply], row: Prompt, album: Album) -> Context:
        """Raises `Refusal` or `TooLong`."""
        try:
            return self._context(ask, earlier, row, album)
        except EpisodeFailed as error:  # an image that cannot be shown
            raise Refusal(str(error)) from None

    def _context(self, ask: Ask, earlier: list[Reply], row: Prompt, album: Album) -> Context:
        if not ask.messages:
            raise Refusal("the request has no messages")
        if ask.tools and self._no_tools:
            raise Refusal(self._no_tools)
        text, begun = (
            self._render(ask, album),
            self._template.escaped(with_tags(ask.begun)) or self._forced_call(ask),
        )
        if len(text) + len(begun) > self._longest:
            raise TooLong(f"{len(text) + len(begun):,} characters")

        histories = list(accumulate(ask.messages, _history, initial=0))
        places = {history: place for place, history in enumerate(histories)}
        found = [(places[h], reply) for reply in earlier for h in reply.histories if h in places]
        # The latest first. Of replies with the same text, the one that the client is likeliest to mean.
        found.sort(key=lambda pair: (-pair[0], not pair[1].is_read, pair[1].is_extended))
        parent, start = next(((r, end) for _, r in found if (end := self._end_of(r, text))), (None, 0))
        ids = album.encode(text[start:] + begun, self._template.encode)
        added = ids[parent.closed :] if parent else self._template.with_bos(ids, row)
        place, follows = found[0] if found else (0, None)
        offered = [] if ask.tool_choice == "none" else ask.tools
        return Context(
            parent=parent,
            added=np.array(added, np.int32),
            rendered=(len(text), hash(text)),
            begun=self._marks.opening(text[-_PROMPT_END:]) + begun,
            tools={tool["function"]["name"]: text_parameters(tool) for tool in offered},
            history=histories[-1],
            follows=follows,
            news=ask.messages[place:],
        )

    def reply(self, ask: Ask, context: Context, tokens: Completion, extends: bool) -> tuple[Reply, Choice]:
        """The reply as it is kept, and as the client gets it: without a stop string, or its own beginning."""
        ids = tokens.token_ids.tolist()
        closed = ids[-1] in self._template.stop_ids
        sampled = self._codec.marked(ids[: -1 if closed else None])
        whole = shown = self._read(context.begun + sampled, context.tools)
        place, stop = min(((sampled.find(s), s) for s in ask.stop if s in sampled), default=(0, None))
        if stop:
            shown = self._read(context.begun + sampled[:place], context.tools)
        histories = {_history(context.history, message) for message in (whole, shown)}
        if ask.begun:
            own = ask.begun if shown.content.startswith(ask.begun) else ask.begun.strip()
            shown = replace(shown, content=shown.content.removeprefix(own))
        choice = Choice(
            shown,
            "length" if tokens.finish_reason == "length" else "tool_calls" if shown.calls else "stop",
            stop,
            tokens=len(ids),
            reasoning_tokens=min(len(self._codec.encode(shown.reasoning)), len(ids)),
        )
        return Reply(context, tokens, extends, context.begun + sampled, closed, whole, histories), choice

    def can_force(self, ask: Ask) -> bool:
        return bool(self._forced_call(ask))

    def _forced_call(self, ask: Ask) -> str:
        """The start of a call, for a client that requires one. As part of the prompt, it has no loss."""
        if ask.tool_choice != "required":
            return ""
        if not ask.tools or ask.tool_name not in ["", *(tool["function"]["name"] for tool in ask.tools)]:
            raise Refusal("tool_choice: it requires a tool that is not among the request's")
        opening = self._template.call_opening
        # A space before the name is left to the name's first token.
        return (
            opening + self._template.escaped(ask.tool_name)
            if opening and ask.tool_name
            else opening.rstrip(" ")
        )

    def _end_of(self, reply: Reply, text: str) -> int:
        """The place of the reply's stop token, if the text has the reply just as it was given. Else 0."""
        start, digest = reply.context.rendered
        stops = [place for stop in self._template.stops if (place := text.find(stop, start)) >= 0]
        if not stops or hash(text[:start]) != digest:
            return 0
        # GLM's stop tokens are the next message's header, so the sampled one must not replace another.
        if reply.closed and not text.startswith(
            self._codec.raw([int(reply.tokens.token_ids[-1])]), min(stops)
        ):
            return 0
        written = self._marks.opening(text[max(start - _PROMPT_END, 0) : start]) + text[start : min(stops)]
        if written.strip() == reply.text.strip():
            return min(stops)
        again, given = self._read(written, reply.context.tools), reply.message
        same = reply.closed and (again.gist, again.reasoning) == (given.gist, given.reasoning)
        return min(stops) if same else 0

    def _read(self, text: str, tools: dict[str, list[str]]) -> Message:
        """A malformed call stays in the content, as text."""
        marks = self._marks
        reasoning, content = (marks.thought(text), marks.reply(text)) if self._thinks else ("", text)
        calls, around = self._calls(text) if tools else ([], "")
        if not calls or None in calls:
            return Message("assistant", content if content == text else content.strip(), reasoning)
        made = [
            # Mistral's templates want ids of nine letters or digits.
            ToolCall(
                call.id or f"c{secrets.token_hex(4)}",
                call.name,
                json.dumps(call.typed(tools.get(call.name, call.arguments)), ensure_ascii=False),
            )
            for call in calls
            if call
        ]
        return Message("assistant", around.strip(), reasoning, tuple(made))

    def _calls(self, text: str) -> tuple[list[Call | None], str]:
        """The calls in a reply, and the text around them."""
        if not self._by_template:
            return self._marks.calls(text), self._marks.content(text)
        form = self._template.tokenizer.response_template
        parsed = by_response_template(form, "", self._marks.reply(text) + self._template.stops[0]) or {}
        return [as_call(call) for call in parsed.get("tool_calls") or []], parsed.get("content", "")

    def _render(self, ask: Ask, album: Album) -> str:
        shown = [replace(each, content=album.admitted(each.content, resent=True)) for each in ask.messages]
        messages = _with_one_system_message(replace(ask, messages=shown))
        names = {call.id: call.name for message in messages for call in message.calls}
        tools = self._template.escaped_json(ask.tools) or None

        def render(as_text: bool = False, thoughts: bool = True) -> str:
            written = [self._for_template(message, names, as_text, thoughts) for message in messages]
            return self._template.render(written, tools, options=ask.template_options)

        try:
            return render()
        except EpisodeFailed as error:
            # DeepSeek's templates take arguments as text. gpt-oss's refuses a call with text and reasoning.
            for variant in ({"as_text": True}, {"thoughts": False}):
                with contextlib.suppress(EpisodeFailed):
                    return render(**variant)
            raise Refusal(str(error)) from None

    def _for_template(
        self, message: Message, names: dict[str, str], as_text: bool, thoughts: bool
    ) -> dict[str, Any]:
        written: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning and thoughts:
            written |= dict.fromkeys(_THOUGHT_KEYS, message.reasoning)
        if message.role == "tool":
            written |= {"name": names.get(message.call_id, "unknown"), "tool_call_id": message.call_id}
        written = {key: self._template.escaped(text) for key, text in written.items()}
        for call in message.calls:
            name, call_id, arguments = self._template.escaped_json([call.name, call.id, call.parsed()])
            function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
            if self._template.writes_calls:
                made = {"id": call_id, "type": "function", "function": function}
                written.setdefault("tool_calls", []).append(made)
            else:
                written["content"] += f"<tool_call>{json.dumps(function, ensure_ascii=False)}</tool_call>"
        return written


def _history(before: int, message: Message) -> int:
    return hash((before, message.gist))


def _with_one_system_message(ask: Ask) -> list[Message]:
    """Join those that open the request, since many templates take only one.

    A response format is asked for there too. Constrained sampling would not be the distribution in training.
    """
    parts = [message.content for message in takewhile(lambda message: message.role == "system", ask.messages)]
    others = ask.messages[len(parts) :]
    if ask.schema:
        schema = json.dumps(ask.schema, ensure_ascii=False)
        parts.append(f"Answer with nothing but JSON that fits this schema: {schema}")
    elif ask.schema is not None:
        parts.append("Answer with nothing but a JSON object.")
    return [Message("system", "\n\n".join(parts)), *others] if parts else others
