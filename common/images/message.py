"""An image as it travels: its file's bytes, and its place among the tokens."""

from collections.abc import Callable, Iterable, Sequence
from operator import not_
from typing import Annotated, Any

import msgpack
import xxhash
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

_FIRST, _REPEAT = 2, 3  # msgpack extension types


class _File:
    """Marks an image's bytes in a dumped message, for `packing_images`."""

    def __init__(self, data: bytes) -> None:
        self.data = data


def _marked(data: bytes) -> Any:
    return _File(data)


def _unmarked(value: Any) -> Any:
    return value.data if isinstance(value, _File) else value


ImageFile = Annotated[bytes, BeforeValidator(_unmarked), PlainSerializer(_marked)]
"""The bytes of an image file. A message holds equal ones once, however many completions show them."""


def digest_of(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class PlacedImage(BaseModel):
    """Only within its span does the model's placeholder token stand for an image's features.

    Anywhere else, as when the model samples it or a user's text holds it, it is an ordinary token.
    """

    model_config = ConfigDict(frozen=True)

    data: ImageFile = Field(repr=False)
    start: int = Field(ge=0)
    """The index of its first placeholder token."""
    length: int = Field(ge=1)
    """The tokens from there to its last placeholder. Some models put marks of rows or tiles between them."""

    @property
    def stop(self) -> int:
        return self.start + self.length


Images = Annotated[tuple[PlacedImage, ...], Field(exclude_if=not_)]
"""In the order of their tokens. A message without images does not mention them."""


def shifted(images: Iterable[PlacedImage], tokens: int) -> tuple[PlacedImage, ...]:
    """The images of a sequence, once this many tokens are put before it."""
    return tuple(image.model_copy(update={"start": image.start + tokens}) for image in images)


def check_places(images: Sequence[PlacedImage], length: int) -> None:
    """Raise `ValueError` unless the images lie one after another within this many tokens."""
    starts = [*(image.start for image in images), length]
    if any(image.stop > start for image, start in zip(images, starts[1:], strict=True)):
        raise ValueError("an image overlaps the next, or ends after the last token")


def packing_images(otherwise: Callable[[object], object]) -> Callable[[object], object]:
    """msgpack's `default` for one message. It writes a repeated image as the number of the first."""
    numbers: dict[bytes, int] = {}

    def pack(value: object) -> object:
        if not isinstance(value, _File):
            return otherwise(value)
        if value.data in numbers:
            return msgpack.ExtType(_REPEAT, numbers[value.data].to_bytes(4))
        numbers[value.data] = len(numbers)
        return msgpack.ExtType(_FIRST, value.data)

    return pack


def unpacking_images(otherwise: Callable[[int, bytes], object]) -> Callable[[int, bytes], object]:
    """msgpack's `ext_hook` for one message."""
    files: list[bytes] = []

    def unpack(code: int, data: bytes) -> object:
        if code == _FIRST:
            files.append(data)
            return data
        if code == _REPEAT and (number := int.from_bytes(data)) < len(files):
            return files[number]
        return otherwise(code, data)

    return unpack
