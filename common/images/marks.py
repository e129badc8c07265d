"""Where images stand in a text. A message's content stays a string, with `MARK` in place of each image."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MARK = "\ufdd0"
"""Unicode reserves this noncharacter for a program's own use, so no text that people wrote holds it."""
TAG = "<image>"
"""How people write an image's place, and how it is shown to them."""
END = "\ufdef"
GIVEN = re.compile(f"{MARK}@([^{MARK}{END}]*){END}")
"""In an episode, an image that has yet to be read: the mark holds its path or URL."""

_IMAGE_TYPES = ("image", "image_url", "input_image")


def given(source: str) -> str:
    return f"{MARK}@{cleaned(source)}{END}"


def cleaned(text: str) -> str:
    """Text that cannot pass for an image, whoever wrote it."""
    return text.replace(MARK, "\ufffd").replace(END, "\ufffd")


def is_picture(value: Any) -> bool:
    """Whether it is a Pillow image. Imports nothing: if it is one, Pillow is loaded."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_image_part(part: Any) -> bool:
    """Whether this part of a message's content is an image, in transformers' form or in OpenAI's."""
    return isinstance(part, dict) and part.get("type") in _IMAGE_TYPES


def with_each_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested lists and dicts, with every string changed."""
    if isinstance(value, dict):
        return {key: with_each_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_each_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def with_tags(content: Any) -> Any:
    """A text or messages as people read them."""
    return with_each_text(content, lambda text: GIVEN.sub(MARK, text).replace(MARK, TAG))


def as_parts(text: str, images: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
    """The text as parts of a message, with the next of the parts `images` for each mark."""
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(text.split(MARK)):
        parts += [next(images)] if index else []
        parts += [{"type": "text", "text": piece}] if piece or MARK not in text else []
    return parts


def with_parts(messages: list[dict[str, Any]], images: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages, of which those with images have their content as parts."""
    rest = iter(images)
    return [
        {**message, "content": as_parts(message["content"], rest)}
        if isinstance(message.get("content"), str) and MARK in message["content"]
        else message
        for message in messages
    ]
