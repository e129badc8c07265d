"""What an algorithm needs from the data and the workers. They read this, and never the algorithm's name."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from .fields import Function, Section
from .world_model import WorldModelConfig

ActionChoice = Literal["prior", "search", "uniform_search", "random"]
"""How an action is chosen: by the model alone, by a search with its prior or a uniform one, or at random."""


class ChainSplit(Section):
    """Where a completion's chain of thought ends."""

    marker: str = Field("<answer>", min_length=1)
    """The text that ends the chain of thought."""
    split: Function | None = None
    """In place of the marker: a function from a completion's text to its chain (a prefix), or `None`."""


class TreeSearch(Section):
    """How a generator searches for each action of an episode."""

    history: int = Field(5, ge=1)
    """Recent turns in the prompt, after the first observation."""
    simulations: int = Field(25, ge=1)
    """Simulations of the search before each action."""
    rollout_depth: int = Field(5, ge=0)
    """Random actions by which the search values a new leaf."""
    discount: float = Field(0.9, gt=0, le=1)
    """The factor on a reward for each turn that it lies ahead, in the search and in the returns."""
    world_model: WorldModelConfig | None = None
    """Search in a model that is learned during the run, and not in clones. `{}` turns it on."""


@dataclass(frozen=True)
class Needs:
    rewards: bool = True
    """Whether it trains on rewards."""
    differing_rewards: bool = True
    """Whether it learns only from groups whose rewards differ."""
    reference: bool = False
    """Whether each row of the data must have a reference."""
    examples: bool = False
    """Whether every row is a supervised example, so that training samples nothing."""
    teacher: bool = False
    """Whether every sampled prompt must have a teacher."""
    chain_split: ChainSplit | None = None
    """If set, the reward workers report the length of each chain of thought."""
    search: TreeSearch | None = None
    """If set, the generators choose actions by a tree search, and write no replies."""
    baselines: tuple[ActionChoice, ...] = ()
    """More ways to choose actions, which the evaluations before and after training report as well."""

    @property
    def world_model(self) -> WorldModelConfig | None:
        """If set, the learner trains one for the search, and every evaluation reports the baselines."""
        return self.search.world_model if self.search else None
