"""Offering tools to the model, and reading its calls. A call is only ever parsed as data."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import parse_google_format_docstring

from common.errors import InputError
from common.messages import TokenIds

from ..replies.calls import FORMS, HERMES, Call
from ..replies.marks import Marks
from ..replies.response_template import by_response_template
from .template import ChatTemplate

_FORM = '{"name": <a tool\'s name>, "arguments": <an object>}'
_THOUGHT_KEY = re.compile(r"""reasoning_content|(?<=[.'"])thinking\b""")  # as a template reads it back


class Request(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""
    error: str = ""
    """What the model is told in place of a result, if the call cannot be made."""
    id: str = ""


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


def call_marks(chat: ChatTemplate, marks: Marks) -> tuple[Marks, bool]:
    """The marks that read the template's calls, and whether its response template must read them instead."""
    written, arguments = chat.call_as_written()
    if not written:
        return marks, False
    for candidate in [marks, *(replace(marks, forms=[form]) for form in FORMS)]:
        if [call and call.arguments for call in candidate.calls(written)] == [arguments]:
            return candidate, False
    if not getattr(chat.tokenizer, "response_template", None):
        raise InputError(
            f"{chat.name} writes calls in a form that is not known here ({written!r:.160}); give the "
            "tokenizer a response_template that describes it"
        )
    return marks, True


class CallReader:
    """Reads calls in the form in which the chat template writes them."""

    def __init__(self, chat: ChatTemplate, tools: list[dict[str, Any]], marks: Marks) -> None:
        self._tokenizer, self._tools = chat.tokenizer, tools
        self._texts = {tool["function"]["name"]: text_parameters(tool) for tool in tools}
        self._has_template = bool(getattr(self._tokenizer, "response_template", None))
        key = _THOUGHT_KEY.search(str(self._tokenizer.chat_template))
        self._thought_key = key[0] if key else "reasoning_content"
        written, _ = chat.call_as_written()
        self._advice = f"; write it as {_FORM}" if not written or '"name"' in written else ""
        try:
            self._marks, self._by_template = call_marks(chat, marks)
        except InputError as error:
            raise InputError(f"environment.tools: {error}") from None

    def read(self, reply: str, before: TokenIds, ids: TokenIds) -> tuple[list[Request], dict[str, Any]]:
        """The calls in a reply, and the reply as the message that TRL would make of it."""
        parsed = self._parsed(before, ids) if self._has_template else None
        calls = self._marks.calls(reply)
        if self._by_template and self._marks.reply(reply).strip():
            found = [None] if parsed is None else parsed.get("tool_calls") or []
            calls = [call and as_call(call) for call in found]
        return [self._request(call) for call in calls], parsed or self._message(reply, calls, ids)

    def _parsed(self, before: TokenIds, ids: TokenIds) -> dict[str, Any] | None:
        prompt, text = self._tokenizer.decode([before.tolist(), ids.tolist()])
        return by_response_template(self._tokenizer.response_template, prompt, text, self._tools)

    def _message(self, reply: str, calls: list[Call | None], ids: TokenIds) -> dict[str, Any]:
        if None in calls:
            return {"role": "assistant", "content": self._tokenizer.decode(ids, skip_special_tokens=True)}
        functions = [{"name": call.name, "arguments": self._arguments(call)} for call in calls if call]
        optional = {
            self._thought_key: self._marks.thought(reply),
            "tool_calls": [{"type": "function", "function": function} for function in functions],
        }
        message = {"role": "assistant", "content": self._marks.content(reply).strip()}
        return message | {key: value for key, value in optional.items() if value}

    def _arguments(self, call: Call) -> dict[str, Any]:
        return call.typed(self._texts.get(call.name, call.arguments))

    def _request(self, call: Call | None) -> Request:
        if call is None:
            return Request("unknown", "", f"Error: the call is malformed{self._advice}")
        if call.name not in self._texts:
            error = f"Error: no tool is called {call.name!a:.60}; use {', '.join(self._texts)}"
            return Request("unknown", "", error, call.id)
        return Request(call.name, json.dumps(self._arguments(call)), id=call.id)


def text_parameters(tool: dict[str, Any]) -> list[str]:
    """Those that may be text. The schema may be a client's, and so have any shape."""

    def may_be_text(about: Any) -> bool:
        if isinstance(about, list):
            return any(map(may_be_text, about))
        if isinstance(about, dict):
            return may_be_text([about.get(key) for key in ("type", "anyOf", "oneOf")])
        return bool(about == "string")

    properties = tool["function"]["parameters"]["properties"]
    return (
        [name for name in properties if may_be_text(properties[name])] if isinstance(properties, dict) else []
    )


def as_call(parsed: Any) -> Call | None:
    calls = FORMS[HERMES].read(json.dumps(parsed.get("function", parsed)))
    return calls[0] if calls else None
