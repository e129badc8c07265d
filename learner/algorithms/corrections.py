"""Weights and masks for tokens that other weights than the learner's sampled. None carries a gradient."""

import torch
from torch import Tensor

from common.config.algorithm import AlgorithmConfig

from .losses import Flags
from .tokens import Tokens, bounded_exp


def _outside(ratio: Tensor, low: float, high: float) -> Tensor:
    return (ratio < low) | (ratio > high)


def importance_weights(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Flags]:
    """The factor on each token's policy loss. Rejected tokens stay in the loss's denominator."""
    mode, (low, high), correction = config.correction_mode, config.weight_range, config.correction
    log_ratio = tokens.log_mismatch
    weights = torch.ones_like(log_ratio)
    truncated = masked = torch.zeros_like(log_ratio, dtype=torch.bool)
    if mode not in ("direct", "none"):
        weights = bounded_exp(tokens.completion_sum(log_ratio) if mode.startswith("sequence") else log_ratio)
        if mode.endswith("truncate"):
            truncated, weights = weights > high, weights.clamp(max=high)
        else:
            masked = _outside(weights, low, high)
    if correction.geometric:
        masked = masked | _outside(bounded_exp(tokens.completion_mean(log_ratio)), *correction.geometric)
    if correction.negative_drift is not None:
        drift = tokens.completion_mean(tokens.sampler - tokens.log_probs.detach())
        masked = masked | ((tokens.advantages < 0) & (drift > correction.negative_drift))
    flags = {"correction/truncated_ratio": truncated, "correction/masked_ratio": masked}
    return weights.masked_fill(masked, 0), flags


def effective_size(log_weights: Tensor) -> float:
    """(Σw)² / Σw²: how many equally weighted samples these are worth."""
    return float(1 / log_weights.double().softmax(0).square().sum())
