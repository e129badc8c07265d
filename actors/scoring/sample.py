"""One completion, as rewards see it."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Sample:
    text: str
    prompt: str | list[dict[str, Any]] = ""
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    token_ids: list[int] | None = None
    """None for ready text, when there is no tokenizer."""
    finished: bool = True
    """It ended by itself, not at the length limit."""
    prompt_end: str = ""
    """The prompt's last tokens as text, where a chat template may have opened a tag."""
    max_new_tokens: int = 0
    step: int = 0
    mode: Literal["train", "eval"] = "train"
    turns: list[dict[str, Any]] | None = None
    """Of an episode, whose last reply is `text`: each turn's `reply`, `observation`, `reward` and so on."""
