"""The model's own processor, applied to one image at a time: its tokens in a prompt, and its pixels."""

import itertools
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import first_line
from .cache import Cache
from .marks import MARK, as_parts, with_each_text, with_parts
from .message import PlacedImage, check_places, digest_of
from .pictures import BadImage, decode, require_pillow
from .processor_files import load_processor

PIXEL_CACHE_BYTES = 256 * 2**20
DECODING_THREADS = 4
"""Images that are prepared at once. One of 50 million pixels takes several hundred MiB meanwhile."""

_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_ESCAPE = "\ufdd1"
_COUNTS_KEPT = 2**16

Size = tuple[int, int]
Messages = list[dict[str, Any]]


class Pixels(NamedTuple):
    """One image, ready for the vision tower."""

    tensors: dict[str, Any]
    """The processor's outputs, such as `pixel_values`, for a batch of this image alone."""
    placeholders: int
    """How many features the tower makes of it."""


class Processor:
    """Any thread may use it."""

    def __init__(self, folder: Path, tokenizer: Any, model_config: Any) -> None:
        """It keeps `tokenizer`, and may add to its special tokens."""
        require_pillow()
        self.own = load_processor(folder, tokenizer, model_config)
        self.placeholder: int = model_config.image_token_id
        """The token in whose place the language model gets one feature of an image."""
        self._placeholder_text: str = tokenizer.convert_ids_to_tokens(self.placeholder)
        self._token: str = self.own.image_token
        """What a chat template writes for an image, and the processor expands."""
        around = (getattr(model_config, f"vision_{end}_token_id", None) for end in ("start", "end"))
        self._around = [tokenizer.convert_ids_to_tokens(token) if token else "" for token in around]
        self.written = self._token.join(self._around)
        """An image in text that has been through the chat template."""
        self._tokenizer, self._pixels = tokenizer, Cache[Pixels](PIXEL_CACHE_BYTES)
        self._decoding = [threading.Lock() for _ in range(DECODING_THREADS)]
        self._counts = Cache[int](_COUNTS_KEPT)
        """Placeholders by digest. An episode's images are checked at each turn, long after their pixels."""
        self._expansion = lru_cache(4096)(self._expand)
        self._reads_strings = self._template_reads_strings()

    @classmethod
    def in_folder(cls, folder: Path, code_options: dict[str, Any]) -> Self:
        """From the files that the learner sent."""
        from transformers import AutoConfig, AutoTokenizer

        config = AutoConfig.from_pretrained(folder, **code_options)
        return cls(folder, AutoTokenizer.from_pretrained(folder, **code_options), config)

    def apply_chat_template(self, messages: Messages, **options: Any) -> str:
        """The messages as text, which has `MARK` wherever the template shows one of their images."""
        # The template's own token for an image must be told from the same token in a user's text.
        messages = with_each_text(messages, lambda text: text.replace(self._token, _ESCAPE))
        images = itertools.repeat({"type": "image"})
        messages = with_parts(messages, images)
        if not self._reads_strings:
            messages = [
                {**each, "content": as_parts(each["content"], images)}
                if isinstance(each.get("content"), str)
                else each
                for each in messages
            ]
        text: str = self._tokenizer.apply_chat_template(messages, **options | {"tokenize": False})
        return text.replace(self._token, MARK).replace(_ESCAPE, self._token)

    def without_template(self, text: str) -> str:
        """Add the tokens that a chat template would put around each image."""
        return text.replace(MARK, MARK.join(self._around))

    def encode(
        self, text: str, images: Sequence[tuple[bytes, Size]], tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """The token ids of a text that has a `MARK` for each image, and the images' places among them."""
        pieces = text.split(MARK)
        if len(pieces) != len(images) + 1:
            raise BadImage(
                "image_count", f"the chat template shows {len(pieces) - 1} of {len(images)} images"
            )
        expansions = [self._expansion(size) for _, size in images]
        # All at once, as the processor does: an expansion's line breaks may join the text's in one token.
        ids = tokenize("".join(map(str.__add__, pieces, [*expansions, ""])))
        places = np.flatnonzero(np.equal(ids, self.placeholder)).tolist()
        placed, passed = [], 0
        for (data, _), piece, expansion in zip(images, pieces, expansions, strict=False):
            first = passed + piece.count(self._placeholder_text)
            passed = first + expansion.count(self._placeholder_text)
            start, last = places[first], places[passed - 1]
            placed.append(PlacedImage(data=data, start=start, length=last + 1 - start))
        return ids, tuple(placed)

    def pixels(self, data: bytes) -> Pixels:
        if pixels := self._pixels.get(digest := digest_of(data)):
            return pixels
        # The digest picks the lock, so the episodes of a group wait for the first to prepare their image.
        with self._decoding[int(digest, 16) % DECODING_THREADS]:
            return self._pixels.get(digest) or self._prepare(data, digest)

    def check(self, token_ids: ArrayLike, images: Sequence[PlacedImage]) -> None:
        """Raise `ValueError` unless each image can be read, and has a placeholder for each feature."""
        is_placeholder = np.equal(token_ids, self.placeholder)
        check_places(images, len(is_placeholder))
        for image in images:
            given = is_placeholder[image.start : image.stop].sum()
            wanted = self._counts.get(digest_of(image.data)) or self.pixels(image.data).placeholders
            if given != wanted:
                raise ValueError(
                    f"an image has {given} tokens, and this machine's processor makes {wanted} of it; "
                    "give all roles the same version of transformers"
                )

    def process(self, picture: Any, after: str = "") -> Any:
        """All that the processor itself makes of a text that is one image, and then `after`."""
        text = self.written + after if after else self._token
        try:
            return self.own(images=[[picture]], text=[text], add_special_tokens=False, return_tensors="pt")
        except (ValueError, TypeError, ZeroDivisionError) as error:  # as for a shape that is too narrow
            raise BadImage("image_refused", f"the processor refuses an image: {first_line(error)}") from None

    def _prepare(self, data: bytes, digest: str) -> Pixels:
        outputs = self.process(decode(data))
        tensors = {name: value for name, value in outputs.items() if name not in _OF_TEXT}
        pixels = Pixels(tensors, int((outputs["input_ids"] == self.placeholder).sum()))
        self._pixels.put(digest, pixels, sum(getattr(value, "nbytes", 0) for value in tensors.values()))
        self._counts.put(digest, pixels.placeholders, 1)
        return pixels

    def _expand(self, size: Size) -> str:
        """The text that stands for any image of this size."""
        import PIL.Image

        ids = self.process(PIL.Image.new("RGB", size))["input_ids"][0]
        if self.placeholder not in ids:
            raise BadImage("image_refused", f"the processor makes no tokens of {size[0]} × {size[1]} pixels")
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _template_reads_strings(self) -> bool:
        """Some templates take a message's content only as parts, and silently leave out a string."""
        try:
            probe = [{"role": "user", "content": _ESCAPE}]
            return _ESCAPE in self._tokenizer.apply_chat_template(probe, tokenize=False)
        except Exception:  # a template is a small program, and may raise anything
            return False
