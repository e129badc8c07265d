"""Offering tools to the model, and reading its calls. A call is only ever parsed as data."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import parse_google_format_docstring

from common.errors import InputError
from common.messages import TokenIds

from .chat import Chat

_FORM = '{"name": <a tool\'s name>, "arguments": <an object>}'


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""
    error: str = ""
    """What the model is told in place of a result, if the call cannot be made."""


def schema(tool: dict[str, Any]) -> dict[str, Any]:
    """The form of transformers' `get_json_schema`, which would need the function in this process."""
    description, described, _ = parse_google_format_docstring(tool["docstring"])
    parameters = {"type": "object", **tool["parameters"]}
    parameters.pop("additionalProperties", None)
    parameters["properties"] = {
        name: {key: value for key, value in about.items() if key != "title"}
        | ({"description": described[name]} if described and name in described else {})
        for name, about in parameters["properties"].items()
    }
    function = {"name": tool["name"], "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def after_reasoning(reply: str) -> str:
    """Reasoning that was cut off is still reasoning."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


class CallReader:
    """Reads calls in the form in which the chat template writes them."""

    def __init__(self, chat: Chat, tools: list[dict[str, Any]]) -> None:
        self._tokenizer, self._tools = chat.tokenizer, tools
        self._names = [tool["function"]["name"] for tool in tools]
        self._find: Callable[[str, TokenIds, TokenIds], list[Any]]
        written = chat.call_as_written()
        if not written or re.search(r'<tool_call>\s*\{\s*"name"', written):
            self._find = self._tagged
        elif getattr(self._tokenizer, "response_template", None):
            self._find = self._by_response_template
        elif re.search(r'\n\{"name": "f", "parameters"', written):
            self._find = self._bare
        else:
            raise InputError(
                f"environment.tools: {chat.name} writes calls in a form that is not known here "
                f"({written!r:.160}); give the tokenizer a response_template that describes it"
            )

    def read(self, reply: str, before: TokenIds, ids: TokenIds) -> list[Call]:
        return [self._call(found) for found in self._find(after_reasoning(reply), before, ids)]

    def _tagged(self, text: str, *_: TokenIds) -> list[Any]:
        blocks = (block.partition("</tool_call>") for block in text.split("<tool_call>")[1:])
        return [_parsed(inside) if closed else None for inside, closed, _ in blocks]

    def _bare(self, text: str, *_: TokenIds) -> list[Any]:
        return [_parsed(text)] if re.match(r'\{\s*"(name|type)"', text) else []

    def _by_response_template(self, _: str, before: TokenIds, ids: TokenIds) -> list[Any]:
        try:
            message = self._tokenizer.parse_response(ids.tolist(), prefix=before.tolist(), tools=self._tools)
            return [call["function"] for call in message.get("tool_calls") or []]
        except (ValueError, TypeError, LookupError, RecursionError):
            return [None]

    def _call(self, found: Any) -> Call:
        call = found if isinstance(found, dict) else {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            form = "" if self._find == self._by_response_template else f"; write it as {_FORM}"
            return Call("unknown", "", f"Error: the call is malformed{form}")
        if name not in self._names:
            return Call("unknown", "", f"Error: no tool is called {name!a:.60}; use {', '.join(self._names)}")
        return Call(name, json.dumps(arguments))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
