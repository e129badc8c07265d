"""Settings of the training data and the held-out sets."""

from typing import Literal

from pydantic import Field

from .fields import LocationOrName, Section


class Source(Section):
    path: LocationOrName
    """A file, a glob, a `datasets` folder or a hub id."""


class HeldOutSet(Source):
    group_size: int | None = Field(None, ge=1, le=1024)
    """Completions per prompt. Default: `evaluation.group_size`."""
    temperature: float | None = Field(None, ge=0)
    """0 is greedy. Default: `evaluation.temperature`."""
    max_new_tokens: int | None = Field(None, ge=1, le=262_144)
    """Default: `sampling.max_new_tokens`."""
    max_prompts: int | None = Field(None, ge=1)
    """Default: `evaluation.max_prompts`."""


class DataConfig(Section):
    train: list[Source] = Field(default_factory=list)
    """One source, or a list to mix."""
    eval: dict[str, HeldOutSet] = Field(default_factory=dict)
    """One held-out set, or several by name."""
    prompt_column: str | None = None
    """Default: found among the usual names."""
    answer_column: str | None = None
    """Default: found among the usual names."""
    reference_column: str | None = None
    """What JEPO trains on, where that is not the answer."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """Longer prompts are skipped and counted."""
    epochs: int | Literal["auto"] | None = "auto"
    """Passes over the data; `null` is no end. `auto` is as many as `learner.steps` needs, or else one."""
    submitted: bool = False
    """Accept prompts from `rollstream submit`. They go before the files' prompts."""
    max_submitted: int = Field(10_000, ge=1)
    """Submitted prompts that may wait at once."""
