"""OpenAI's Chat Completions."""

import time
from collections.abc import Iterator
from typing import Literal

from ..exchange import Answer, Ask, Choice, Message, Refusal, ToolCall
from .body import Body, Count, Function, Json, Memory, Part, Stops, Text, refuse_hosted, wanted_schema


class _Arguments(Part):
    name: str
    arguments: str = ""


class _Call(Part):
    id: str = ""
    function: _Arguments


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning_content: Text = ""
    reasoning: Text = ""
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or []]
        role = "system" if self.role == "developer" else self.role
        reasoning = self.reasoning_content or self.reasoning
        return Message(role, self.content, reasoning, tuple(calls), self.tool_call_id or "")


class _Tool(Part):
    type: str = "function"
    function: Function | None = None


class _Named(Part):
    function: Function


class ChatCompletions(Body):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Named | None = None
    response_format: Json | None = None
    n: Count | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stops = []  # noqa: RUF012
    stream_options: Json | None = None
    functions: list[Json] | None = None
    # The last two are vLLM's additions.
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False

    def ask(self, memory: Memory) -> Ask:
        if self.functions:
            raise Refusal("functions: this older form is not served; send them as `tools`")
        if others := [tool.type for tool in self.tools or [] if not tool.function]:
            raise refuse_hosted(others[0])
        messages, choice = [each.message() for each in self.messages], self.tool_choice or "auto"
        continued = self.continue_final_message and messages and messages[-1].role == "assistant"
        begun = messages.pop().content if continued else ""
        return Ask(
            messages,
            [tool.function.as_tool for tool in self.tools or [] if tool.function],
            tool_choice="required" if isinstance(choice, _Named) else choice,
            tool_name=choice.function.name if isinstance(choice, _Named) else "",
            begun=begun,
            schema=wanted_schema(self.response_format),
            n=self.n or 1,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(self.stop),
            template_options=self.chat_template_kwargs or {},
            settings=self.replaced,
        )

    def answer(self, answer: Answer, memory: Memory) -> Json:
        sampled = sum(choice.tokens for choice in answer.choices)
        thought = sum(choice.reasoning_tokens for choice in answer.choices)
        return {
            "id": f"chatcmpl-{answer.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [
                {"index": index, "message": _written(each), "finish_reason": each.finish, "logprobs": None}
                for index, each in enumerate(answer.choices)
            ],
            "usage": {
                "prompt_tokens": answer.prompt_tokens,
                "completion_tokens": sampled,
                "total_tokens": answer.prompt_tokens + sampled,
                "completion_tokens_details": {"reasoning_tokens": thought},
            },
        }

    def events(self, whole: Json) -> Iterator[Json | str]:
        head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        for choice in whole["choices"]:
            message = choice["message"]
            deltas = [
                {"role": "assistant"},
                {key: message[key] for key in ("reasoning_content", "reasoning") if key in message},
                {} if message["content"] is None else {"content": message["content"]},
                *({"tool_calls": [{"index": i, **c}]} for i, c in enumerate(message.get("tool_calls", []))),
            ]
            pieces = [*((delta, None) for delta in deltas if delta), ({}, choice["finish_reason"])]
            for delta, finish in pieces:
                yield head | {
                    "choices": [{"index": choice["index"], "delta": delta, "finish_reason": finish}]
                }
        if (self.stream_options or {}).get("include_usage"):
            yield head | {"choices": [], "usage": whole["usage"]}
        yield "[DONE]"


def _written(choice: Choice) -> Json:
    message = choice.message
    written: Json = {"role": "assistant", "content": message.content or (None if message.calls else "")}
    if message.reasoning:  # servers differ in the name, and so do clients
        written |= {"reasoning_content": message.reasoning, "reasoning": message.reasoning}
    if message.calls:
        written["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    return written
