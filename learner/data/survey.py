"""Statistics of a data source for `rollstream check`: lengths, skipped rows and duplicates."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass, field
from hashlib import blake2b

from common.images.message import digest_of
from common.messages import Prompt

from .prompts import Unusable
from .source import DataSource

MAX_ROWS = 10_000
MAX_TOKENS = 3_000_000
_MAX_COSTLY_ROWS = 500
"""For rows that are generated, or whose images must be decoded."""
_READ_WHOLE_ROWS, _READ_WHOLE_BYTES = 200_000, 256 * 2**20
_EXAMPLES = 5
_SAMPLE, _MAX_SAMPLE = 20, 50
# What JSON makes of `\boxed` and `\frac`, and what terminals and wrong encodings leave behind.
_DAMAGE = re.compile("[\x00\x08\x0c\x1b\ufffd]|Ã[\xa0-\xbf]|â€")


@dataclass
class Survey:
    """Counts are of the rows examined, which on large data are a sample."""

    examples: list[Prompt]
    """The first usable rows."""
    sample: list[Prompt] = field(default_factory=list)
    """Rows from all over the source, with one of each `data_source`."""
    examined: int = 0
    lengths: list[int] = field(default_factory=list)
    image_tokens: list[int] = field(default_factory=list)
    """Of each image."""
    with_images: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    duplicates: int = 0
    without_answer: int = 0
    damaged: list[str] = field(default_factory=list)
    questions: dict[bytes, str] = field(default_factory=dict)
    """An origin for each `question_key`."""


def question_key(prompt: Prompt, of_episode: bool) -> bytes:
    """A hash to find overlap between sets. It ignores the system prompt, spacing and letter case."""
    if of_episode:
        return _digest(prompt.identity(of_episode=True))
    words = [*_words(prompt).casefold().split(), *(digest_of(image.data) for image in prompt.images)]
    return _digest(" ".join(words).encode(errors="replace"))


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=12).digest()


def _words(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    turns = [turn for turn in prompt.content if turn["role"] != "system"] or prompt.content
    return " ".join(turn["content"] for turn in turns)


def survey(source: DataSource, of_episode: bool) -> Survey:
    """Raises `InputError` at a broken row."""
    source.read_whole(_READ_WHOLE_ROWS, _READ_WHOLE_BYTES)
    found, seen, tokens = Survey(_first_prompts(source)), set(), 0
    kinds: set[str] = set()
    is_costly = source.table.size is None or source.shows_images
    for index in source.spread(_MAX_COSTLY_ROWS if is_costly else MAX_ROWS):
        if tokens > MAX_TOKENS:
            break
        found.examined += 1
        try:
            prompt = source.prompt(index)
        except Unusable as error:
            found.skipped[error.reason] += 1
            found.first_skipped.setdefault(error.reason, str(error))
            tokens += error.tokens
            continue
        tokens += len(prompt.token_ids)
        found.lengths.append(len(prompt.token_ids))
        found.image_tokens += [image.length for image in prompt.images]
        found.with_images += bool(prompt.images)
        kind = str(prompt.columns.get("data_source"))
        if len(found.sample) < (_SAMPLE if kind in kinds else _MAX_SAMPLE):
            found.sample.append(prompt)
            kinds.add(kind)
        key = _digest(prompt.identity(of_episode=of_episode))
        found.duplicates += key in seen
        seen.add(key)
        found.without_answer += prompt.answer in (None, "")
        found.questions.setdefault(question_key(prompt, of_episode), prompt.origin)
        if _DAMAGE.search(f"{_words(prompt)} {prompt.answer}"):
            found.damaged.append(prompt.origin)
    return found


def _first_prompts(source: DataSource) -> list[Prompt]:
    prompts = []
    for index in range(min(len(source), MAX_ROWS)):
        with contextlib.suppress(Unusable):
            prompts.append(source.prompt(index))
        if len(prompts) == _EXAMPLES:
            break
    return prompts or [source.usable]
