"""An observation or a tool's result that has images, as the text that goes to the generator.

It runs in the episode's process, where only a run with images may import more than Python's own library.
"""

from typing import Any

from actors.user_code.faults import shorten
from common.images.marks import cleaned, given, is_image_part, is_picture


def has_pictures(value: Any) -> bool:
    """Whether it is a Pillow image, or a list with one. No other value is sure to be meant as an image."""
    return any(map(is_picture, _parts(value)))


def is_shown(value: Any) -> bool:
    """Whether it is an image, or a list of texts and images."""
    return any(map(_is_image, _parts(value))) and is_content(value)


def as_text(value: Any, longest: int) -> str:
    """`value` is a text, an image or a list of both. Each text is cut to `longest` characters."""
    return "".join(
        given(_source(part)) if _is_image(part) else cleaned(shorten(_text(part) or "", longest))
        for part in _parts(value)
    )


def is_content(value: Any) -> bool:
    """Whether `as_text` takes it."""
    return all(_is_image(part) or _text(part) is not None for part in _parts(value))


def _parts(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _text(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part
    return text if isinstance(text, str) else None


def _is_image(part: Any) -> bool:
    is_frame = getattr(part, "ndim", 0) == 3 and str(getattr(part, "dtype", "")) == "uint8"  # as Gym renders
    return is_picture(part) or is_image_part(part) or is_frame


def _source(image: Any) -> str:
    """A path or an address stays as it is, for the generator to read within the run's limits."""
    from common.images.sources import as_data_url, unwrapped

    value = unwrapped(image)
    is_pixels = is_picture(value) or isinstance(value, bytes) or hasattr(value, "__array_interface__")
    return as_data_url(value) if is_pixels else str(value or "")
