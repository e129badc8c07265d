"""The world model's losses, and the measures of how well it predicts."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from common.world_model.network import Network

from .targets import Turns

WEIGHTS = {"latent": 10.0, "reward": 1.0, "policy": 1.0, "value": 0.5, "end": 1.0, "admissible": 1.0}
"""The first four are those of the original implementation, which has no others."""


def losses(network: Network, predicted: Turns, wanted: Turns) -> dict[str, Tensor]:
    valid = wanted.admissible.bool()
    log_policy = predicted.policy.masked_fill(~valid, -torch.inf).log_softmax(-1).masked_fill(~valid, 0)
    admissible = binary_cross_entropy_with_logits(predicted.admissible, wanted.admissible, reduction="sum")
    return {
        "latent": mse_loss(predicted.latent, wanted.latent),
        "reward": cross_entropy(predicted.reward, network.two_hot(wanted.reward)),
        "policy": -(wanted.policy * log_policy).sum(-1).mean(),
        "value": cross_entropy(predicted.value, network.two_hot(wanted.value)),
        "end": binary_cross_entropy_with_logits(predicted.end, wanted.end),
        # Per valid action: in a mean over all columns, the many easy refusals would drown it out.
        "admissible": admissible / valid.sum(),
    }


def measures(network: Network, predicted: Turns, wanted: Turns, observations: list[str]) -> dict[str, Tensor]:
    """One value per turn. `observations` are those that followed."""
    # A small latent error may only mean that all latents have become alike. Telling texts apart cannot.
    nearest = torch.cdist(predicted.latent, wanted.latent).argmin(-1).tolist()
    found = [observations[other] == own for other, own in zip(nearest, observations, strict=True)]
    claimed, valid = predicted.admissible > 0, wanted.admissible.bool()
    return {
        "latent_error": (predicted.latent - wanted.latent).square().mean(-1),
        "observation_accuracy": torch.tensor(found),
        "reward_error": (network.mean(predicted.reward) - wanted.reward).abs(),
        "value_error": (network.mean(predicted.value) - wanted.value).abs(),
        "end_accuracy": (predicted.end > 0) == wanted.end.bool(),
        "admissible_overlap": (claimed & valid).sum(-1) / (claimed | valid).sum(-1),
    }
