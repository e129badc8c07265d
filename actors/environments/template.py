"""The model's chat template: rendering messages with it, and finding out how it writes tool calls."""

import functools
import json
import re
import secrets
from typing import Any

from common.config import Config
from common.images.processor import Processor
from common.messages import Prompt

from .album import render
from .pool import EpisodeFailed

Messages = list[dict[str, Any]]

MARK = f"m{secrets.token_hex(8)}"
QUESTION = {"role": "user", "content": "a"}
WITH_TOOLS = "for ChatML, Rollstream's examples/agent/chatml_with_tools.jinja has one"

_CALL_ID = "call00000"  # Mistral's templates want nine letters or digits
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F", "parameters": {"type": "object", "properties": {}}},
}
_NO_VARIABLES = {
    *("tokenize", "add_generation_prompt", "continue_final_message", "tools", "documents", "chat_template"),
    *("conversation", "messages", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
}


class ChatTemplate:
    """A method that renders raises `EpisodeFailed` if the template refuses the messages."""

    def __init__(
        self, config: Config, tokenizer: Any, stop_ids: list[int], processor: Processor | None = None
    ) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        self._render_images = processor and functools.partial(render, processor)
        self.stops: list[str] = tokenizer.convert_ids_to_tokens(stop_ids)
        self.templated = bool(tokenizer.chat_template) and config.data.chat is not False
        self.name = f"the chat template of {config.model.chat_template or config.model.name}"
        self._options = config.data.chat_template_options or {}
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [*special, *self.stops])))

    def render(
        self,
        messages: Messages,
        tools: Messages | None,
        more: bool = True,
        options: dict[str, Any] | None = None,
    ) -> str:
        """`more` adds the header of the next reply. `options` are further variables of the template."""
        variables = self._options | {k: v for k, v in (options or {}).items() if k not in _NO_VARIABLES}
        try:
            text: str = (self._render_images or self.tokenizer.apply_chat_template)(
                messages, tools=tools, tokenize=False, add_generation_prompt=more, **variables
            )
        except Exception as error:  # a template is a small program, and may raise anything
            raise EpisodeFailed(f"{self.name} refuses the conversation: {error!s:.200}") from None
        return text

    def escaped(self, text: str) -> str:
        """Put a space inside each special token, so that no observation can end a turn or forge one."""
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    def escaped_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escaped_json(key): self.escaped_json(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped_json, value))
        return self.escaped(value) if isinstance(value, str) else value

    def encode(self, text: str) -> list[int]:
        whole = text.encode(errors="replace").decode()  # the tokenizer raises on half of a surrogate pair
        return list(self.tokenizer.encode(whole, add_special_tokens=False, verbose=False))

    def with_bos(self, ids: list[int], prompt: Prompt) -> list[int]:
        """The ids of a whole prompt, which begin with BOS if the learner's encoding of the row does."""
        bos = self.tokenizer.bos_token_id
        return [bos, *ids] if prompt.token_ids[0] == bos and ids[:1] != [bos] else ids

    def shows_tools(self, tools: Messages | None = None) -> bool:
        return self.templated and self.render([QUESTION], tools or [_TOOL]) != self.render([QUESTION], None)

    def call_as_written(self) -> tuple[str, dict[str, Any]]:
        """A reply that calls `f` as the template writes it, and that call's arguments.

        The reply is empty if the template leaves calls to the model.
        """
        asked = [{"role": "user", "content": MARK}]
        text = self._with_calls(asked, [{"name": "f", "id": _CALL_ID}], "", []).partition(MARK)[2]
        header = self.render(asked, None).partition(MARK)[2]
        start = len(header) if text.startswith(header) else 0
        ends = [place for stop in self.stops if (place := text.find(stop, text.find(MARK))) >= 0]
        return text[start : min(ends, default=None)] if MARK in text else "", {"x": MARK}

    @functools.cached_property
    def writes_calls(self) -> bool:
        try:
            return bool(self.call_as_written()[0])
        except EpisodeFailed:
            return False

    @functools.cached_property
    def call_opening(self) -> str:
        """A reply that calls a tool, up to the tool's name. Empty if no reply can begin with a call."""
        if not self.writes_calls:
            return '<tool_call>{"name": "'
        asked = [{"role": "user", "content": MARK}]
        text = self._with_calls(asked, [{"name": f"f{MARK}", "id": _CALL_ID}], "", []).partition(MARK)[2]
        header = self.render(asked, None).partition(MARK)[2]
        opening, named, _ = text.removeprefix(header).partition(f"f{MARK}")
        return opening if named and text.startswith(header) else ""

    def _with_calls(self, earlier: Messages, calls: Messages, content: str, results: Messages) -> str:
        def render(arguments: Any) -> str:
            made = [
                {
                    "type": "function",
                    "id": call["id"],
                    "function": {"name": call["name"], "arguments": arguments},
                }
                for call in calls
            ]
            reply = {"role": "assistant", "content": content, "tool_calls": made}
            return self.render([*earlier, reply, *results], None, more=bool(results))

        try:
            return render({"x": MARK})
        except EpisodeFailed:  # DeepSeek's templates take the arguments as text
            return render(json.dumps({"x": MARK}))
