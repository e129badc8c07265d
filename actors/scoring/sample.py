"""One completion, as rewards see it."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ..replies.marks import EVERY_FAMILY, Marks


@dataclass(frozen=True)
class Sample:
    text: str
    """The decoded completion. Of the special tokens, only markers of thinking and tool calls are kept."""
    prompt: str | list[dict[str, Any]] = ""
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    token_ids: list[int] | None = None
    """None when text is scored without a tokenizer."""
    finished: bool = True
    """It ended by itself, not at the length limit."""
    prompt_end: str = ""
    """The prompt's last tokens as text, where a chat template may have opened a tag."""
    max_new_tokens: int = 0
    step: int = 0
    mode: Literal["train", "eval"] = "train"
    turns: list[dict[str, Any]] | None = None
    """For an episode: each turn's `reply`, `observation`, `reward` and so on. `text` is the last reply."""
    marks: Marks = EVERY_FAMILY
    plain: str | None = None
    """`text` without the markers that are special tokens, as users' functions get it. None if the same."""
    raw: tuple[str, str] | None = None
    """The prompt and the text with all special tokens, where a response template is to parse them."""
    with_tools: dict[str, Any] | None = None
    """For an episode with tools: its `messages`, `token_ids` and `text`, with the results of the calls."""
    images: list[bytes] | None = None
    """The image files that the model saw: the prompt's, then an episode's. None in a run without images."""
    marked_prompt: str | list[dict[str, Any]] = ""
    """If the prompt has images, it with their exact places. `prompt` has `<image>` there."""

    @property
    def whole(self) -> str:
        """`text`, with the opening marker of the thinking put back if the prompt ended with it."""
        return self.marks.opening(self.prompt_end) + self.text

    @property
    def plain_text(self) -> str:
        return self.text if self.plain is None else self.plain

    def to_dict(self) -> dict[str, Any]:
        """As plain data, for a child process."""
        return {**vars(self), "marks": vars(self.marks)}

    @classmethod
    def from_dict(cls, row: dict[str, Any]) -> Self:
        return cls(**{**row, "marks": Marks(**row["marks"])})


def pack_samples(samples: list[Sample], *, images: bool) -> tuple[list[dict[str, Any]], list[bytes]]:
    """For a child process. Samples name their images by number, so that a group's are sent once."""
    numbers: dict[bytes, int] = {}
    rows = [sample.to_dict() for sample in samples]
    for row in rows:
        if row["images"]:
            row["images"] = [numbers.setdefault(data, len(numbers)) for data in row["images"] if images]
    return rows, list(numbers)


def unpack_samples(rows: list[dict[str, Any]], files: list[bytes]) -> list[Sample]:
    return [
        Sample.from_dict(row | {"images": row["images"] and [files[n] for n in row["images"]]})
        for row in rows
    ]
