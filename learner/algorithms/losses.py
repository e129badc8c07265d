"""The loss of each token, and each token's share of the batch's loss.

A loss takes the tokens, the log-probs that its ratio is taken against, and the settings. It returns each
token's loss, and flags whose means over the tokens become metrics.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from common.config.algorithm import Aggregation, AlgorithmConfig

from .tokens import Tokens, bounded_exp

Flags = dict[str, Tensor]


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Flags]:
    below, above = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    loss = -advantages * torch.where(below | above, ratio.detach().clamp(low, high), ratio)
    return loss, {
        "clip_ratio/low_mean": below,
        "clip_ratio/high_mean": above,
        "clip_ratio/region_mean": below | above,
    }


def ppo(tokens: Tokens, old: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Flags]:
    ratio = bounded_exp(tokens.log_probs - old)
    loss, flags = _clipped(ratio, tokens.advantages, *config.clip_range)
    if config.dual_clip is None:
        return loss, flags
    capped = (ratio > config.dual_clip) & (tokens.advantages < 0)
    loss = torch.where(capped, -tokens.advantages * config.dual_clip, loss)
    return loss, {**flags, "clip_ratio/dual_mean": capped}


def gspo(tokens: Tokens, old: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Flags]:
    # The completion's ratio in value and the token's in gradient, so that advantages may differ by token.
    now = tokens.log_probs.detach()
    ratio = bounded_exp(tokens.completion_mean(now - old)) * (tokens.log_probs - now).exp()
    return _clipped(ratio, tokens.advantages, *config.clip_range)


def cispo(tokens: Tokens, old: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Flags]:
    ratio = bounded_exp(tokens.log_probs.detach() - old)
    loss = -ratio.clamp(max=config.cispo_cap) * tokens.advantages * tokens.log_probs
    return loss, {"cispo_clip_ratio": (ratio > config.cispo_cap) & (tokens.advantages > 0)}


def drpo(tokens: Tokens, old: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Flags]:
    ratio = bounded_exp(tokens.log_probs - old)
    penalty = tokens.advantages.abs() * old.exp() * (ratio - 1) ** 2 / (2 * config.drpo_delta)
    return penalty - tokens.advantages * ratio, {}


LOSSES: dict[str, Callable[[Tokens, Tensor, AlgorithmConfig], tuple[Tensor, Flags]]] = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
    "drpo": drpo,
}


def token_shares(mode: Aggregation, lengths: Sequence[int], limit: int) -> list[float]:
    """For each completion of an update, the factor on its tokens' losses.

    The denominators cover the whole update, so no split into micro-batches or ranks can change them.
    """
    tokens, completions = sum(lengths), sum(length > 0 for length in lengths)
    denominators = {
        "token_mean": [tokens] * len(lengths),
        "seq_mean_token_mean": [completions * length for length in lengths],
        "constant": [completions * limit] * len(lengths),
    }[mode]
    return [1 / d if length else 0.0 for d, length in zip(denominators, lengths, strict=True)]
