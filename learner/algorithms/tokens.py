"""The sampled tokens of some completions, end to end, as losses and corrections see them."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


@dataclass(frozen=True)
class Tokens:
    """Each tensor has one entry per token. Only `log_probs` carries a gradient."""

    lengths: list[int]
    log_probs: Tensor
    """Under the learner now."""
    proximal: Tensor
    """Under the learner at the start of the step."""
    sampler: Tensor
    advantages: Tensor

    @property
    def log_mismatch(self) -> Tensor:
        """log ρ: how much likelier the learner, at the start of the step, finds a token than the sampler."""
        return self.proximal - self.sampler

    def completion_sum(self, values: Tensor) -> Tensor:
        """On each token, the sum over its completion. `index_add` would not be deterministic on a GPU."""
        return torch.cat([part.sum().expand(len(part)) for part in values.split(self.lengths)])

    def completion_mean(self, values: Tensor) -> Tensor:
        return torch.cat([part.mean().expand(len(part)) for part in values.split(self.lengths)])
