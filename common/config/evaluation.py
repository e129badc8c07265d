"""Settings that all held-out sets share."""

from pydantic import Field

from .fields import HeldOutTemperature, Section
from .sampling import HeldOutSampling


class EarlyStoppingConfig(Section):
    patience: int = Field(3, ge=1)
    """Training ends after this many evaluations in a row that do not beat the best score."""
    min_delta: float = Field(0.0, ge=0)
    """A score beats the best only if it is higher by more than this."""


class EvaluationConfig(HeldOutSampling):
    every: int | None = Field(None, ge=1)
    """Steps between evaluations during training. Default: only before and after."""
    group_size: int = Field(1, ge=1, le=1024)
    """Completions per prompt."""
    temperature: HeldOutTemperature | None = None
    """0 is greedy; otherwise from 0.01 to 2. Default: `sampling.temperature`."""
    max_prompts: int = Field(1000, ge=1)
    """A larger set is cut to a seeded sample of this size."""
    max_in_flight: int = Field(256, ge=1)
    """The most held-out prompts sampled at once. During training, also at most `groups_per_step`."""
    correct_at: float = 1.0
    """pass@k counts a completion as right when its reward is at least this."""
    correct_reward: str | None = None
    """The reward that pass@k reads. Default: the first reward that covers the row's source."""
    best_metric: str | None = Field(None, min_length=1)
    """The score that early stopping and `learner.keep_best_model` want high, as `pass@1` or `<set>/pass@1`.
    A supervised loss or a KL to the teacher is wanted low. Default: the first set's reward, or else that."""
    early_stopping: EarlyStoppingConfig | None = None
    """End training once that score has stopped rising. `{}` turns it on."""
