"""What an algorithm provides. `train_step` in `learner/trainer.py` calls the first four methods in order.

What it needs from the generators and reward workers is in its settings: see `common/config/needs.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from common.config import Config
from common.messages import Scored
from learner.own_code.code import NO_CODE, OwnCode
from learner.policy.interface import Loss, SequenceOutput, Trainable
from learner.policy.model_info import ModelInfo

from .metrics import Values, completion_metrics, finite, means, reward_metrics
from .shaping import Rewards, shape
from .statistics import varies


@dataclass
class TrainingGroup:
    """A scored group, and what the algorithm has made of it."""

    scored: Scored
    staleness: int
    sequences: list[Any] = field(default_factory=list)
    """The `TokenSequence`s to train on, of the algorithm's own subclass."""
    advantages: list[float] = field(default_factory=list)
    """One per completion, for `samples.jsonl`."""
    values: Values = field(default_factory=dict)
    """Metrics of this group. Each is averaged over the step."""
    own_metrics: Values = field(default_factory=dict)
    """Those of the user's advantage function."""
    turn_advantages: list[list[float]] | None = None
    """The world model's, if the run has one: for each completion, one per turn."""

    @property
    def step(self) -> int:
        """The number of the step that trains it."""
        return self.scored.group.oldest_version + self.staleness + 1


class Update(NamedTuple):
    """One optimiser update that has been made, or skipped because `grad_norm` was not finite."""

    objective: Any
    outputs: list[SequenceOutput]
    grad_norm: float


class HeldOutScores(NamedTuple):
    """Scores of held-out groups that need the learner's weights."""

    metrics: dict[str, float]
    objective: list[list[float]]
    """For each group, the metric that the algorithm optimises in place of the reward, if there is one."""


class Algorithm(ABC):
    """It keeps no state between steps, so that the journal can replay one."""

    def __init__(self, config: Config, info: ModelInfo, code: OwnCode = NO_CODE) -> None:
        self.config, self.settings = config, config.algorithm
        self.needs_entropy_gradient = self.settings.entropy_weight > 0

    @abstractmethod
    def prepare(self, groups: Sequence[TrainingGroup]) -> None:
        """Give each group of the step's batch its sequences and advantages."""

    def before_update(self, policy: Trainable, groups: Sequence[TrainingGroup]) -> None:  # noqa: B027
        """Add the sequences and advantages that depend on the current weights, to the next minibatch."""

    @abstractmethod
    def objective(self, policy: Trainable, sequences: Sequence[Any]) -> Loss:
        """The loss of one optimiser update on these sequences."""

    @abstractmethod
    def step_metrics(
        self, groups: Sequence[TrainingGroup], updates: Sequence[Update]
    ) -> dict[str, float]: ...

    def score_held_out(self, policy: Trainable, groups: Sequence[Scored]) -> HeldOutScores:
        return HeldOutScores({}, [[] for _ in groups])

    def rewards(self, scored: Scored) -> Rewards:
        return shape(scored, self.config)

    def rewards_differ(self, rewards: Rewards, by: float = 0) -> bool:
        return varies(rewards.total, by)

    def has_signal(self, scored: Scored) -> bool:
        """Whether the group would give a gradient. Dynamic sampling drops the others."""
        return self.rewards_differ(self.rewards(scored))

    def total_rewards(self, scored: Scored) -> list[float | None]:
        """Each completion's weighted sum after the gates, without the truncation rule."""
        return [None if math.isnan(total) else total for total in self.rewards(scored).raw_total.tolist()]

    def sample_metrics(self, groups: Sequence[Scored]) -> dict[str, float]:
        """Metrics of the rewards and lengths. They include groups that dynamic sampling dropped."""
        if not groups:
            return {}
        rewards = [self.rewards(scored) for scored in groups]
        shaped = self.settings.truncated_reward != "keep" or bool(self.config.gates)
        metrics = reward_metrics(rewards, shaped=shaped) | completion_metrics(groups)
        if rewards[0].shaped:
            metrics["frac_reward_zero_std"] = fmean(not self.rewards_differ(group) for group in rewards)
        for name, value in means(scored.scores.metrics for scored in groups).items():
            metrics[f"logged/{name}" if name in metrics else name] = value
        return finite(metrics)
