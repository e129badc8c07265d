"""JEPO's bounds and advantages for one group, in float64 and in log space.

`likelihoods` has, for each chain, the summed log-probs of the reference after it. `log_weights` has each
chain's log-ratio of learner to sampler.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .advantages import EPSILON, deviation, standardised, varies


@dataclass(frozen=True)
class Estimate:
    """The gradient of the bound is Σ advantages·∇(chain's log-prob) + Σ shares·∇likelihoods.

    For the single-sample bound, each term of the first sum also takes its share.
    """

    bound: float
    advantages: Tensor
    shares: Tensor


def multi_sample(likelihoods: Tensor, log_weights: Tensor) -> Estimate:
    """The log of the weighted mean probability, with a leave-one-out baseline."""
    joint = log_weights + likelihoods
    bound = joint.logsumexp(0) - log_weights.logsumexp(0)
    advantages = torch.zeros_like(likelihoods)
    if varies(likelihoods):
        # Entry i is excluded, not subtracted from the total: one chain may hold all of it but a rounding.
        own = torch.eye(len(joint), dtype=torch.bool)
        others = [torch.where(own, -torch.inf, values).logsumexp(1) for values in (joint, log_weights)]
        advantages = bound - (others[0] - others[1])
    return Estimate(float(bound), advantages, joint.softmax(0))


def single_sample(likelihoods: Tensor, log_weights: Tensor) -> Estimate:
    """The mean log-probability. Both terms of a chain take its weight."""
    n, weights = len(likelihoods), log_weights.exp()
    advantages = torch.zeros_like(likelihoods)
    if varies(likelihoods):
        advantages = (likelihoods - likelihoods.mean()) * n / (n - 1)
    return Estimate(float(log_weights.softmax(0) @ likelihoods), advantages, weights / n)


BOUNDS = {"multi_sample": multi_sample, "single_sample": single_sample}


def clipped_log_weights(log_weights: Tensor, max_weight: float) -> tuple[Tensor, Tensor]:
    """Centred and clipped, since the weights of long chains are degenerate. Also: which were clipped."""
    centred, limit = log_weights - log_weights.mean(), math.log(max_weight)
    return centred.clamp(-limit, limit), centred.abs() > limit


def chain_advantages(bound: str, estimate: Estimate, log_weights: Tensor) -> Tensor:
    """As trained on: divided by their deviation, with no mean subtracted, and clipped."""
    scaled = (estimate.advantages / (deviation(estimate.advantages) + EPSILON)).clamp(-1, 1)
    return scaled * log_weights.exp() if bound == "single_sample" else scaled


def format_advantages(well_formed: Sequence[bool | None]) -> Tensor:
    rewards = [{True: 0.0, False: -10.0, None: math.nan}[formed] for formed in well_formed]
    return standardised(torch.tensor(rewards, dtype=torch.float64)).clamp(-1, 1)
