"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ..exchange import Answer, Ask, Message, Refusal, ToolCall, joined
from .body import (
    Body,
    Count,
    Function,
    Json,
    Memory,
    Part,
    Stops,
    Text,
    part_as_text,
    refuse_hosted,
    wanted_schema,
)

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"


class _Block(Part):
    type: Literal["text", "thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}  # noqa: RUF012
    tool_use_id: str = ""
    content: Text = ""


def _as_blocks(content: Any) -> Any:
    """An image becomes a text, which marks its place."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(blocks, list):
        return blocks
    return [{"type": "text", "text": part_as_text(each)} if _is_shown(each) else each for each in blocks]


def _is_shown(block: Any) -> bool:
    return isinstance(block, dict) and ("text" in block or block.get("type") == "image")


class _Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)]

    def messages(self) -> Iterator[Message]:
        results = [block for block in self.content if block.type == "tool_result"]
        yield from (Message("tool", block.content, call_id=block.tool_use_id) for block in results)
        if len(results) < len(self.content) or not results:
            uses = [block for block in self.content if block.type == "tool_use"]
            yield Message(
                self.role,
                "".join(block.text for block in self.content),
                "".join(block.thinking for block in self.content),
                tuple(ToolCall(use.id, use.name, json.dumps(use.input)) for use in uses),
            )


class _Tool(Part):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(Part):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Output(Part):
    format: Json | None = None


class Messages(Body):
    messages: list[_Turn]
    system: Text = ""
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _Output | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops = []  # noqa: RUF012
    thinking: Json | None = None

    def ask(self, memory: Memory) -> Ask:
        if others := [tool.type or tool.name for tool in self.tools or [] if tool.input_schema is None]:
            raise refuse_hosted(others[0])
        messages = joined([message for turn in self.messages for message in turn.messages()])
        begun = messages.pop().content if messages and messages[-1].role == "assistant" else ""
        choice = self.tool_choice or _ToolChoice()
        return Ask(
            [Message("system", self.system), *messages] if self.system else messages,
            [
                Function(name=tool.name, description=tool.description, parameters=tool.input_schema).as_tool
                for tool in self.tools or []
            ],
            tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            tool_name=choice.name,
            begun=begun,
            schema=wanted_schema(self.output_config.format if self.output_config else None),
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences),
            settings=self.replaced
            | {"parallel_tool_calls": not choice.disable_parallel_tool_use}
            | {key: value for key, value in (self.thinking or {}).items() if key == "budget_tokens"},
        )

    def answer(self, answer: Answer, memory: Memory) -> Json:
        (choice,) = answer.choices
        message, blocks = choice.message, list[Json]()
        # A client that has not asked for thinking takes the first block for the text.
        if message.reasoning and (self.thinking or {}).get("type", "disabled") != "disabled":
            blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": _SIGNATURE})
        if message.content or not message.calls:
            blocks.append({"type": "text", "text": message.content})
        blocks += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.parsed()} for c in message.calls
        ]
        by_string = choice.finish == "stop" and choice.stop_string
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "stop_reason": "stop_sequence" if by_string else _STOP_REASONS[choice.finish],
            "stop_sequence": by_string or None,
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": choice.tokens},
        }

    def events(self, whole: Json) -> Iterator[Json | str]:
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        begun: Json = (
            whole | dict.fromkeys(ending) | {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
        )
        yield {"type": "message_start", "message": begun}
        for index, block in enumerate(whole["content"]):
            empty, deltas = _in_pieces(block)
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    @staticmethod
    def error(refusal: Refusal) -> Json:
        # This protocol has no codes, so agents that compact their history look for these words.
        words = "prompt is too long: " if refusal.code == "context_length_exceeded" else ""
        kind = _ERRORS.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"{words}{refusal}"}}


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a streamed block starts without, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    keys = [key for key in block if key != "type"]
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
