"""OpenAI's Responses. The episode's memory holds each response's conversation, and each item, by its id."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ..exchange import Answer, Ask, Message, Refusal, ToolCall, joined
from .body import Body, Count, Function, Json, Memory, Part, Text, refuse_hosted, wanted_schema


class _Item(Part):
    type: Literal["message", "reasoning", "function_call", "function_call_output", "item_reference"] = (
        "message"
    )
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Text = ""

    def message(self, memory: Memory) -> Message:
        match self.type:
            case "message":
                return Message("system" if self.role == "developer" else self.role, self.content)
            case "reasoning":
                return Message("assistant", reasoning=self.content or self.summary)
            case "function_call":
                return Message("assistant", calls=(ToolCall(self.call_id, self.name, self.arguments),))
            case "function_call_output":
                return Message("tool", self.output, call_id=self.call_id)
        if not isinstance(item := memory.get(self.id or ""), dict):
            raise Refusal(f"input: this episode has no item {self.id!r:.60}")
        return _Item(**item).message(memory)


class _Tool(Function):
    type: str = "function"
    name: str = ""


class _Text(Part):
    format: Json | None = None


def _as_items(given: Any) -> Any:
    return [{"content": given}] if isinstance(given, str) else given


class Responses(Body):
    input: Annotated[list[_Item], BeforeValidator(_as_items)] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Function | None = None
    text: _Text | None = None
    max_output_tokens: Count | None = None

    def ask(self, memory: Memory) -> Ask:
        for name in ("conversation", "prompt", "background"):
            if (self.model_extra or {}).get(name):
                raise Refusal(f"{name}: this is not served; send `input`, and perhaps `previous_response_id`")
        if others := [tool.type for tool in self.tools or [] if tool.type != "function"]:
            raise refuse_hosted(others[0])
        choice = self.tool_choice or "auto"
        # As at OpenAI, the instructions of an earlier response are not carried over.
        system = [Message("system", self.instructions)] if self.instructions else []
        return Ask(
            [*system, *self._conversation(memory)],
            [tool.as_tool for tool in self.tools or []],
            tool_choice="required" if isinstance(choice, Function) else choice,
            tool_name=choice.name if isinstance(choice, Function) else "",
            schema=wanted_schema(self.text.format if self.text else None),
            max_tokens=self.max_output_tokens,
            settings=self.replaced,
        )

    def _conversation(self, memory: Memory) -> list[Message]:
        earlier = memory.get(self.previous_response_id) if self.previous_response_id else []
        if not isinstance(earlier, list):
            problem = f"previous_response_id: this episode has no response {self.previous_response_id!r:.60}"
            raise Refusal(problem, "previous_response_not_found")
        return joined([*earlier, *(item.message(memory) for item in self.input)])

    def answer(self, answer: Answer, memory: Memory) -> Json:
        (choice,), name = answer.choices, f"resp_{answer.id}"
        output, is_cut = list(_items(choice.message, answer.id)), choice.finish == "length"
        memory |= {item["id"]: item for item in output} | {
            name: [*self._conversation(memory), choice.message]
        }
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": output,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "tools": [tool.model_dump() for tool in self.tools or []],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else "auto",
            "parallel_tool_calls": True,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": choice.tokens,
                "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + choice.tokens,
            },
        }

    def events(self, whole: Json) -> Iterator[Json | str]:
        begun: Json = whole | {
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        events: list[tuple[str, Json]] = [(kind, {"response": begun}) for kind in ("created", "in_progress")]
        for index, item in enumerate(whole["output"]):
            events += [(kind, {"output_index": index, **rest}) for kind, rest in _item_events(item)]
        # Also for a reply that was cut off, since clients' stream helpers raise if this event never comes.
        events.append(("completed", {"response": whole}))
        for number, (kind, rest) in enumerate(events):
            yield {"type": f"response.{kind}", "sequence_number": number, **rest}

    @classmethod
    def error_event(cls, refusal: Refusal) -> Json:
        error = cls.error(
            refusal
        )  # the protocol has its fields at the top, and OpenAI's clients read `error`
        return {**error["error"], **error, "type": "error", "sequence_number": 0}


def _items(message: Message, suffix: str) -> Iterator[Json]:
    done = {"status": "completed"}
    if message.reasoning:
        summary, content = (
            [{"type": f"{k}_text", "text": message.reasoning}] for k in ("summary", "reasoning")
        )
        yield {"id": f"rs_{suffix}", "type": "reasoning", "summary": summary, "content": content, **done}
    if message.content or not message.calls:
        part = {"type": "output_text", "text": message.content, "annotations": [], "logprobs": []}
        yield {"id": f"msg_{suffix}", "type": "message", "role": "assistant", "content": [part], **done}
    for number, call in enumerate(message.calls):
        about = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield {"id": f"fc_{suffix}{number}", "type": "function_call", **about, **done}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    own, is_call = {"item_id": item["id"]}, item["type"] == "function_call"
    empty: Json = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if is_call:
        yield "function_call_arguments.delta", own | {"delta": item["arguments"]}
        yield "function_call_arguments.done", own | {"name": item["name"], "arguments": item["arguments"]}
    for part in item.get("content", []):
        own |= {"content_index": 0}
        yield "content_part.added", own | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", own | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", own | {"text": part["text"], "logprobs": []}
        yield "content_part.done", own | {"part": part}
    yield "output_item.done", {"item": item}
