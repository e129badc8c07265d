"""Settings of PriorZero: the search, and the two losses."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .fields import refuse_changes
from .needs import Needs, TreeSearch


class PriorZeroConfig(TreeSearch):
    target: Literal["choice", "visits"] = "choice"
    """What the supervised loss teaches: the action that was taken, or the search's shares of visits."""
    supervised_weight: float = Field(0.5, ge=0)
    """Weight of the supervised loss."""
    return_weight: float = Field(0.3, ge=0)
    """Weight of the loss on returns."""
    clip: float | None = Field(None, gt=0, lt=1)
    """Clip the ratio to the sampler at 1 ± this in the loss on returns, as PPO does. Default: REINFORCE, or
    0.2 with a world model."""
    compare: list[Literal["search", "uniform_search", "random"]] = ["search", "uniform_search"]  # noqa: RUF012
    """Ways to choose actions that the evaluations before and after training report beside the model alone.
    With a world model, every evaluation does."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.supervised_weight or self.return_weight):
            raise ValueError("supervised_weight and return_weight are both 0, so nothing would be learned")
        if self.world_model:
            refuse_changes(self, ["rollout_depth"], "the world model values a leaf", "algorithm.priorzero")
        return self

    @property
    def ratio_clip(self) -> float | None:
        return self.clip or (0.2 if self.world_model else None)

    @property
    def needs(self) -> Needs:
        return Needs(differing_rewards=False, search=self, baselines=tuple(dict.fromkeys(self.compare)))
