"""Settings of the update rule."""

from typing import Literal

from pydantic import Field

from .fields import Function, Section


class JepoConfig(Section):
    marker: str = Field("<answer>", min_length=1)
    """The text that ends the chain of thought."""
    split: Function | None = None
    """In place of the marker: a function from a completion's text to its chain (a prefix of it), or `None`."""


class AlgorithmConfig(Section):
    name: Literal["grpo", "gdpo", "jepo"] = "grpo"
    """The update rule."""
    max_staleness: int = Field(4, ge=0)
    """The most versions by which a trained group may lag. 0 is synchronous, on-policy training."""
    truncated_reward: Literal["zero", "keep", "soft"] = "keep"
    """What a completion that hit the length limit earns."""
    dynamic_sampling: bool = False
    """Drop groups without signal and sample others in their place."""
    dynamic_sampling_batches: int = Field(10, ge=1)
    """After dropping this many batches' worth in one step, train on what there is."""
    jepo: JepoConfig = JepoConfig()
    """Settings of `name: jepo`."""
