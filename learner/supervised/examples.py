"""Turns one row into an example: which of its messages are trained, and how they are written."""

import contextlib
import copy
import re
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import structlog

from common.config import Config
from common.config.data import Layout
from common.messages import Prompt
from common.segments import Segment, TokenIds
from learner.data.columns import Columns, as_text, find_key, get, parse_nested
from learner.data.prompts import ASKING_ROLES, Messages, PromptMaker, Unusable, read_messages
from learner.data.tables import DatasetRow
from learner.policy.model_info import ModelInfo

from .tokens import masked_segment, segment_of
from .turns import Passage, passages

log = structlog.get_logger()

_COMPLETION = "completion"
"""TRL's column for the reply."""
_HAS_MARKS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_CHARACTERS_PER_TOKEN = 128
_NO_QUESTION = ("system", "developer", "assistant")

T = TypeVar("T")


class _Chat(NamedTuple):
    messages: Messages
    trained: list[int]
    """The places of the assistant turns to train."""
    tools: Messages | None
    is_raw: bool
    """Whether a reply is written as it is, and not by the chat template."""
    is_plain: bool
    """Whether the prompt is too."""


class ExampleMaker(PromptMaker):
    """With `optional`, a row that makes no example is still a prompt, for rewards to score."""

    def __init__(self, config: Config, info: ModelInfo, layout: Layout, *, optional: bool = False) -> None:
        # An example is tokenised here, whole, so the limits on an episode's first prompt do not apply.
        config = config.model_copy(update={"environment": None})
        super().__init__(config, info, layout)
        self._asking, self._optional, self._info = _TidyMaker(config, info, layout), optional, info
        self._asking.needs_reference, self.needs_reference = False, True
        self._longest = self.limit + config.sampling.max_new_tokens
        self._over = (
            f"over the limit of {self._longest:,} ({self._limit_source}, plus sampling.max_new_tokens)"
        )
        self._has_marks = bool(_HAS_MARKS.search(str(info.tokenizer.chat_template)))
        self._warned = False

    def _make(self, row: DatasetRow, origin: str, columns: Columns, folder: Path | None) -> Prompt:
        prompt = self._asking.make(row, origin, columns, folder)
        try:
            chat = self._conversation(row, columns, origin)
            self._check_roles(chat.messages)
            self._check_text(chat.messages)
            example = (
                self._as_is(chat, prompt)
                if chat.is_raw
                else _tidied(chat.messages, partial(self._templated, chat, prompt))
            )
            if (
                size := max(len(each.token_ids) + len(cast(TokenIds, each.prompt)) for each in example)
            ) > self._longest:
                raise Unusable("too_long", f"the example has {size:,} tokens, {self._over}", size)
        except Unusable:
            if self._optional:
                return prompt
            raise
        last = chat.messages[chat.trained[-1]]
        reference = last["content"] or as_text(last.get("tool_calls"))
        return prompt.model_copy(update={"example": example, "reference": reference})

    def _conversation(self, row: DatasetRow, columns: Columns, origin: str) -> _Chat:
        content, final_turn, _ = self._content_with_images(row, columns)
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        is_raw = is_plain = not self._chat or self._is_rendered(content)
        column = columns.reference or find_key(row, _COMPLETION)
        if not column and final_turn is None and get(row, columns.answer) not in (None, ""):
            column = columns.answer
        if column:
            is_raw |= messages[-1]["role"] == "assistant"  # the prompt has begun the reply
            messages, first = [*messages, *_reply(get(row, column))], len(messages)
        else:
            whole = [] if isinstance(content, str) else read_messages(get(row, columns.prompt), [])
            turns = zip_longest(whole, messages, fillvalue=dict[str, Any]())
            messages, first = [turn | of_prompt for turn, of_prompt in turns], 0
        if self.layout.system_prompt and messages[0]["role"] not in ("system", "developer"):
            messages, first = [{"role": "system", "content": self.layout.system_prompt}, *messages], first + 1
        asked = next((i for i, each in enumerate(messages) if each["role"] not in _NO_QUESTION), 0)
        if not (
            trained := [i for i in range(max(first, asked + 1), len(messages)) if _is_trained(messages[i])]
        ):
            raise Unusable(
                "no_reference", "it has no assistant turn and no reference; see data.reference_column"
            )
        return _Chat(messages, trained, self._tools(row, origin), is_raw, is_plain)

    def _check_roles(self, messages: Messages) -> None:
        """A turn by an unknown role may be a reply, which would go untrained without a word."""
        for role in sorted({each["role"] for each in messages} - {"assistant", *ASKING_ROLES}):
            if not re.search(f"['\"]{re.escape(role)}['\"]", str(self._tokenizer.chat_template)):
                raise Unusable(
                    "bad_messages",
                    f"a turn is by {role!r:.40}, a role that the chat template does not know; "
                    "replies and their tool_calls belong to 'assistant'",
                )

    def _check_text(self, messages: Messages) -> None:
        if len(text := as_text(messages)) > self._longest * _CHARACTERS_PER_TOKEN:
            raise Unusable("too_long", f"the example's {len(text):,} characters make tokens {self._over}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Unusable("bad_text", "the example holds half of a surrogate pair") from None

    def _as_is(self, chat: _Chat, prompt: Prompt) -> list[Segment]:
        """Each reply follows its prompt's text directly, and ends with the end token."""
        segments, processor = [], self._support.processor
        for place in chat.trained:
            asking, reply = chat.messages[:place], chat.messages[place]
            if reply.get("tool_calls"):
                raise Unusable("template_error", "a tool call needs a chat template to write it")
            if chat.is_plain:
                before = "\n\n".join(message["content"] for message in asking if message["content"])
                before = processor.without_template(before) if processor and prompt.images else before
            else:
                before = self._asking._render(asking, chat.tools)
            text = before + reply["content"]
            text += "" if text.endswith(self._turn_ends) else self._turn_ends[0]
            passage = Passage(text, [(len(before), len(text))])
            segments.append(segment_of(passage, prompt, self._info, self._limits))
        return segments

    def _templated(self, chat: _Chat, prompt: Prompt, messages: Messages) -> list[Segment]:
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        # Marks are of all assistant turns, and only the tokenizer can read them.
        if not self._has_marks or chat.trained != replies or self._support.processor:
            render = partial(self._apply, tools=chat.tools, tokenize=False)
            found = passages(messages, chat.trained, render, self._turn_ends)
            return [segment_of(passage, prompt, self._info, self._limits) for passage in found]
        marked = self._apply(
            messages, False, tools=chat.tools, return_assistant_tokens_mask=True, return_dict=True
        )
        mask = list(map(bool, marked["assistant_masks"]))
        segment = masked_segment(list(marked["input_ids"]), mask, prompt, self._tokenizer)
        trained = segment.token_ids[segment.arrays["loss_mask"]]
        if not (self._warned or np.isin(trained, self._info.stop_ids).any()):
            self._warned = True
            log.warning(
                "the chat template's generation marks leave out the end token, so stopping is not taught"
            )
        return [segment]

    def _apply(self, messages: Messages, more: bool, **options: Any) -> Any:
        try:
            return (self._support.processor or self._tokenizer).apply_chat_template(
                messages, add_generation_prompt=more, **options, **self._options
            )
        except Exception as error:  # a template is a small program, and may raise anything
            raise Unusable("template_error", f"the chat template refuses it: {error!s:.200}") from None


class _TidyMaker(PromptMaker):
    def _render(self, messages: Messages, tools: Messages | None) -> str:
        return _tidied(messages, partial(super()._render, tools=tools))


def _tidied(messages: Messages, use: Callable[[Messages], T]) -> T:
    """Call `use` on the messages in the form that chat templates expect."""
    # A table gives every message every key, and templates ask whether a key is there.
    given = [{key: value for key, value in each.items() if value not in (None, [])} for each in messages]
    parsed = list(map(_with_parsed_arguments, given))
    try:
        return use(parsed)
    except Unusable as error:
        if parsed != given:
            with contextlib.suppress(Unusable):
                return use(given)  # DeepSeek's templates take the arguments as text
        raise error


def _is_trained(message: dict[str, Any]) -> bool:
    """OpenAI's fine-tuning format leaves a turn out with `weight: 0`."""
    if message["role"] != "assistant" or not (message["content"].strip() or message.get("tool_calls")):
        return False
    if (weight := message.get("weight")) not in (None, 0, 1, "0", "1"):
        raise Unusable("bad_messages", f"a turn's weight must be 0 or 1, but is {weight!r:.40}")
    return weight not in (0, "0")


def _reply(value: Any) -> Messages:
    """A reference is messages or text. Any other value, such as a number or an object, is written as JSON."""
    parsed = parse_nested(value)
    turns = parsed if isinstance(parsed, list) else [parsed]
    if turns and all(isinstance(turn, dict) and _is_message(turn) for turn in turns):
        return read_messages(turns)
    return [{"role": "assistant", "content": as_text(value)}]


def _is_message(turn: dict[str, Any]) -> bool:
    return {"from", "value"} <= turn.keys() or (
        "role" in turn and bool({"content", "tool_calls"} & turn.keys())
    )


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has a call's arguments as JSON text, which most templates would quote again."""
    if not (calls := parse_nested(message.get("tool_calls"))):
        return message
    if not (
        isinstance(calls, list)
        and all(isinstance(c, dict) and isinstance(c.get("function", c), dict) for c in calls)
    ):
        raise Unusable("bad_messages", f"tool_calls must be a list of calls, but is {calls!r:.80}")
    calls = copy.deepcopy(calls)
    for function in (call.get("function", call) for call in calls):
        if "arguments" in function:
            function["arguments"] = parse_nested(function["arguments"])
    return message | {"tool_calls": calls}
