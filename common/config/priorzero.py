"""Settings of PriorZero: the search, and the two losses."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .fields import Section

Player = Literal["prior", "search", "uniform_search", "random"]
"""Who picks an episode's actions. In training it is always the search, with the model's prior."""


class PriorZeroConfig(Section):
    history: int = Field(5, ge=1)
    """Recent turns in the prompt, after the first observation."""
    simulations: int = Field(25, ge=1)
    """Simulations of the search before each action."""
    rollout_depth: int = Field(5, ge=0)
    """Random actions by which the search values a new leaf."""
    discount: float = Field(0.9, gt=0, le=1)
    """The factor on a reward for each turn that it lies ahead, in the search and in the returns."""
    target: Literal["choice", "visits"] = "choice"
    """What the supervised loss teaches: the action that was taken, or the search's shares of visits."""
    supervised_weight: float = Field(0.5, ge=0)
    """Weight of the supervised loss."""
    return_weight: float = Field(0.3, ge=0)
    """Weight of the loss on returns."""
    clip: float | None = Field(None, gt=0, lt=1)
    """Clip the ratio to the sampler at 1 ± this in the loss on returns, as PPO does. Default: REINFORCE."""
    compare: list[Literal["search", "uniform_search", "random"]] = ["search", "uniform_search"]  # noqa: RUF012
    """Players that the evaluations before and after training report beside the prior alone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.supervised_weight or self.return_weight):
            raise ValueError("supervised_weight and return_weight are both 0, so nothing would be learned")
        return self
