"""Settings of the generators."""

from typing import Literal

from pydantic import Field

from .fields import Options, Section


class GeneratorConfig(Section):
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` takes vLLM where it is installed."""
    replicas: int = Field(1, ge=0)
    """Generators that `rollstream run` starts."""
    max_completions: int | None = Field(None, ge=1)
    """Completions that one generator samples at once. Default: what suits its engine and device."""
    recompute_cache: bool = False
    """After a swap, recompute the attention cache of running completions under the new weights."""
    task_timeout_s: float = Field(3600, gt=0)
    """A task that a generator has not finished in this time is issued once more, then dropped."""
    vllm: Options = Field(default_factory=dict)
    """Further engine arguments for vLLM."""
