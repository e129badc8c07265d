"""The images of one episode, from its messages to its segments.

An episode's text and tokens are cut and joined in many ways, so both carry their images within them. In a
text, an image is a mark that holds its number here. Among token ids, its first placeholder is replaced by a
negative number. `placed` undoes that, for the engine and for the segments.
"""

import asyncio
import re
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from common.config.images import ImagesConfig
from common.images.marks import END, GIVEN, MARK, cleaned, with_each_text
from common.images.message import PlacedImage
from common.images.pictures import BadImage, decode
from common.images.processor import Processor, Size
from common.images.sources import read_images
from common.messages import Completion, Prompt, TokenIds

from ..engines.interface import Engine
from .pool import EpisodeFailed

T = TypeVar("T")

_NUMBERED = re.compile(rf"{MARK}#(\d+){END}")


class Album:
    """Without a processor it refuses images, and leaves text and tokens as they are."""

    def __init__(
        self,
        processor: Processor | None = None,
        limits: ImagesConfig | None = None,
        folder: Path | None = None,
    ) -> None:
        self._processor, self._limits, self._folder = processor, limits or ImagesConfig(), folder
        self._images: list[tuple[bytes, Size]] = []
        self._lengths: dict[int, int] = {}
        self._known: dict[str, int] = {}
        """The numbers of an agent's images, by URL."""
        self._lock = threading.Lock()

    async def work(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that may decode images, without holding up the other episodes."""
        return await asyncio.to_thread(function, *arguments) if self._processor else function(*arguments)

    def content_of(self, prompt: Prompt) -> Any:
        """The row's text or messages, with its images numbered."""
        files = (image.data for image in prompt.images)

        def numbered(text: str) -> str:
            first, *rest = map(cleaned, text.split(MARK))
            return first + "".join(self._mark(self._add(next(files))) + piece for piece in rest)

        return with_each_text(prompt.content, numbered if prompt.images else self.admitted)

    def admitted(self, text: str, *, resent: bool = False) -> str:
        """Read the images that the text gives, and number them. Raises `EpisodeFailed`.

        An agent's history is `resent` with each request, so its images are read once. An environment's file
        or address may show a new picture at each turn.
        """
        read = self._read_once if resent else self._read
        return GIVEN.sub(lambda found: self._mark(read(found[1])), text)

    def encode(self, text: str, tokenize: Callable[[str], list[int]], *, templated: bool = True) -> list[int]:
        if not (self._processor and (numbers := [int(number) for number in _NUMBERED.findall(text)])):
            return tokenize(text)
        text = _NUMBERED.sub(MARK, text)
        try:
            ids, placed = self._processor.encode(
                text if templated else self._processor.without_template(text),
                [self._images[number] for number in numbers],
                tokenize,
            )
        except (BadImage, IndexError) as error:
            raise EpisodeFailed(f"an image cannot be shown: {error}") from None
        for number, image in zip(numbers, placed, strict=True):
            ids[image.start], self._lengths[number] = -1 - number, image.length
        return ids

    def placed(self, marked: TokenIds) -> tuple[TokenIds, tuple[PlacedImage, ...]]:
        """The true token ids, and the images among them."""
        if not self._processor:
            return marked, ()
        numbers = {int(start): -1 - int(marked[start]) for start in np.flatnonzero(marked < 0)}
        images = tuple(
            PlacedImage(data=self._images[number][0], start=start, length=self._lengths[number])
            for start, number in numbers.items()
        )
        return np.where(marked < 0, np.int32(self._processor.placeholder), marked), images

    async def sample(self, engine: Engine, marked: TokenIds, *arguments: Any) -> list[Completion]:
        ids, images = self.placed(marked)
        return await (partial(engine.sample, images=images) if images else engine.sample)(ids, *arguments)

    def masked(self, marked: TokenIds, version: int) -> Completion:
        """Tokens that the model did not sample."""
        ids, images = self.placed(marked)
        spans = [(version, len(ids))] if len(ids) else []
        told = Completion.of(ids, np.zeros(len(ids)), spans, "stop", loss_mask=False)
        return _with_last_segment(told, images=images) if images else told

    def begun(self, earlier: Completion, tokens: Completion, marked_prompt: TokenIds) -> Completion:
        """`earlier`, and then a segment of these tokens after this prompt."""
        ids, images = self.placed(marked_prompt)
        whole = earlier.followed_by(tokens, ids)
        return _with_last_segment(whole, prompt_images=images) if images else whole

    def _read(self, source: str) -> int:
        if not self._processor:
            raise EpisodeFailed(
                "only text can be sent to the model in this run, and this is an image; see images.enabled"
            )
        try:
            ((data, size),) = read_images([source], self._limits, self._folder)
        except BadImage as error:
            raise EpisodeFailed(f"{error.reason}: {error}") from None
        return self._add(data, size)

    def _read_once(self, source: str) -> int:
        if source not in self._known:
            self._known[source] = self._read(source)
        return self._known[source]

    def _add(self, data: bytes, size: Size | None = None) -> int:
        with self._lock:
            files, limits = [known for known, _ in self._images], self._limits
            if data in files:
                return files.index(data)
            if len(files) >= limits.max_count:
                raise EpisodeFailed(f"the episode has more than {limits.max_count} images (images.max_count)")
            if sum(map(len, files)) + len(data) > limits.max_bytes:
                raise EpisodeFailed(
                    f"the episode's images are over {limits.max_bytes:,} bytes (images.max_bytes)"
                )
            self._images.append((data, size or _size_of(data)))
            return len(files)

    @staticmethod
    def _mark(number: int) -> str:
        return f"{MARK}#{number}{END}"


def render(processor: Processor, messages: list[dict[str, Any]], **options: Any) -> str:
    """Apply the chat template. Each image keeps its number."""
    marks = [found[0] for each in messages for found in _NUMBERED.finditer(each.get("content") or "")]
    bare = with_each_text(messages, partial(_NUMBERED.sub, MARK))
    first, *rest = processor.apply_chat_template(bare, **options).split(MARK)
    if len(rest) != len(marks):
        raise ValueError(
            f"it shows {len(rest)} of {len(marks)} images, as it may in a message of another role"
        )
    return first + "".join(map(str.__add__, marks, rest))


@lru_cache(8)  # all episodes of a group ask
def _size_of(data: bytes) -> Size:
    return decode(data).size


def _with_last_segment(completion: Completion, **changes: Any) -> Completion:
    *earlier, last = completion.segments
    return completion.model_copy(update={"segments": [*earlier, last.model_copy(update=changes)]})
