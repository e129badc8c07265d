"""A row's images: finding them in its column and its messages, and marking their places in the prompt."""

import ast
import contextlib
import re
from typing import Any

from common.config.data import Layout
from common.images.marks import MARK, TAG, is_image_part
from common.images.pictures import BadImage
from common.images.sources import looks_like_image, unwrapped
from learner.data.tables import DatasetRow
from learner.data.tables.names import IMAGE_NAMES

from .columns import find_key, get, parse_nested

Content = str | list[dict[str, Any]]

_PART_AS_TEXT = re.compile(r"""["']type["']\s*:\s*["'](input_)?image""")


def image_keys(row: DatasetRow, layout: Layout) -> list[str]:
    """The row's columns for images."""
    names = [layout.image_column] if layout.image_column else IMAGE_NAMES
    return [key for name in names if (key := find_key(row, name)) is not None]


def in_column(row: DatasetRow, layout: Layout) -> list[Any]:
    """The images in the row's column. `images` wins over `image`, as in TRL."""
    for name in [layout.image_column] if layout.image_column else IMAGE_NAMES:
        value = parse_nested(get(row, name))
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # a list in a CSV's cell
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = ast.literal_eval(value.strip())
        if isinstance(value, list) and value:
            return value
        is_blank = unwrapped(value) is None or (isinstance(value, str) and not value[:100].strip())
        if not (isinstance(value, list) or is_blank):
            return [value]
    return []


def has_image_column(row: DatasetRow, layout: Layout) -> bool:
    return any(map(looks_like_image, in_column(row, layout)))


def has_image_parts(prompt: Any) -> bool:
    if isinstance(prompt, str):
        return prompt.lstrip().startswith("[") and bool(_PART_AS_TEXT.search(prompt))
    contents = (
        turn.get("content")
        for turn in (prompt if isinstance(prompt, list) else [prompt])
        if isinstance(turn, dict)
    )
    return any(is_image_part(part) for parts in contents if isinstance(parts, list) for part in parts)


def place(
    content: Content, parts: list[Any], column: list[Any], written: str, *, expected: bool
) -> tuple[Content, list[Any]]:
    """The prompt with a `MARK` for each image, and the images in that order. Raises `BadImage`.

    `parts` are the messages' image parts, which are marked already. An empty one takes the column's next
    image. Without parts, the column's images replace `<image>` or the model's own `written` form, or else
    they open the first user message. If images are `expected`, a tag without one is an error and not text.
    """
    texts = [content] if isinstance(content, str) else [message["content"] for message in content]
    if parts:
        empty = sum(unwrapped(part) is None for part in parts)
        if empty or len(column) != len(parts):  # or else the column only repeats the parts
            _check_count(empty, len(column), "empty image parts")
        rest = iter(column)
        images = [next(rest) if unwrapped(part) is None else part for part in parts]
    else:
        images = column
        tag = next((tag for tag in (TAG, written) if any(tag in text for text in texts)), None)
        if tag and (column or (expected and tag == TAG)):
            _check_count(sum(text.count(tag) for text in texts), len(column), f"{tag} tags")
            texts = [text.replace(tag, MARK) for text in texts]
        elif column:
            roles = ["user"] if isinstance(content, str) else [message["role"] for message in content]
            first = roles.index("user") if "user" in roles else 0
            texts[first] = MARK * len(column) + texts[first]
    _check_count(sum(text.count(MARK) for text in texts), len(images), "places for images")
    if isinstance(content, str):
        return texts[0], images
    return [{**message, "content": text} for message, text in zip(content, texts, strict=True)], images


def _check_count(places: int, images: int, what: str) -> None:
    if places != images:
        reason = "image_count" if images else "image_missing"
        raise BadImage(reason, f"the prompt has {places} {what}, and the row has {images} images")
