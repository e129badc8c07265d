"""A request and its answer, in one form for all protocols."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Refusal(Exception):
    """A request that gets an error, which each protocol writes in its own form."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON."""

    def parsed(self, **options: Any) -> Any:
        """The arguments, or their text if a client has sent something other than JSON."""
        try:
            return json.loads(self.arguments or "{}", **options)
        except (ValueError, RecursionError):
            return self.arguments


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """The call that a tool's message answers."""

    @property
    def gist(self) -> tuple[Any, ...]:
        """What survives a client's round trip. Outer spaces, call ids and the spelling of JSON may not."""
        calls = [(call.name, json.dumps(call.parsed(parse_int=float), sort_keys=True)) for call in self.calls]
        return self.role, self.content.strip(), *calls


@dataclass(frozen=True)
class Ask:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    """In the form of Chat Completions, which chat templates expect."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str = ""
    """The tool that is required, if the client has named one."""
    begun: str = ""
    """The start of the reply, if the client has written it."""
    schema: dict[str, Any] | None = None
    """The JSON schema that the reply should fit. An empty one asks for any object."""
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    template_options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The client's settings that the run's own replace."""


@dataclass(frozen=True)
class Choice:
    message: Message
    finish: Literal["stop", "length", "tool_calls"]
    stop_string: str | None
    tokens: int
    reasoning_tokens: int


@dataclass(frozen=True)
class Answer:
    choices: list[Choice]
    prompt_tokens: int
    id: str = field(default_factory=lambda: secrets.token_hex(12))


def joined(messages: list[Message]) -> list[Message]:
    """Neighbouring assistant messages as one turn. Some protocols send each part of a turn by itself."""
    turns: list[Message] = []
    for message in messages:
        if turns and message.role == turns[-1].role == "assistant":
            last = turns.pop()
            content, reasoning = last.content + message.content, last.reasoning + message.reasoning
            message = Message("assistant", content, reasoning, last.calls + message.calls)
        turns.append(message)
    return turns
