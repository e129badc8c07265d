"""Replies parsed by transformers, for a tokenizer that brings a response template."""

import json
from typing import Any


def by_response_template(
    template: dict[str, Any], prompt: str, text: str, tools: list[Any] | None = None
) -> dict[str, Any] | None:
    """The message, or None if the reply is malformed. Both texts have all their special tokens."""
    from transformers.utils.chat_parsing import parse_response  # not in a reward worker's own process

    try:
        message: dict[str, Any] = parse_response(text, template, prefix=prompt, tools=tools)
        for call in message.get("tool_calls", []):
            function = call.get("function", call)
            if not isinstance(function["name"], str):
                return None
            function["arguments"] = function.get("arguments") or {}
        json.dumps(message)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
    return {**message, "content": message.get("content") or ""}
