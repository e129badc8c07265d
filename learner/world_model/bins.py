"""Widening the bins of values and rewards, without changing what a trained network predicts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.world_model.encoder import Embeddings
from common.world_model.network import Network

from .buffer import Sample
from .targets import hidden_states

_LEAST_SHARE = 1e-4
"""Of every bin, so that the new outer ones can still be learned. It is the same on both sides of 0."""
_RIDGE = 1e-4


@torch.no_grad()
def widen_bins(
    network: Network, largest: float, samples: Sequence[Sample], embeddings: Embeddings, history: int
) -> None:
    """Make room for `largest`, and fit both heads to what they predicted at these turns.

    Otherwise every prediction would grow with the bins, and with it the advantages and the value targets.
    """
    before, after = hidden_states(network, samples, embeddings, history)
    old_values = network.bins * network.scale
    network.largest.fill_(largest)
    to_new_bins = network.two_hot(old_values).double()
    for head, hidden in ((network.value, before), (network.reward, after)):
        shares = head(hidden).double().softmax(-1) @ to_new_bins
        _fit(head, hidden.double(), (shares + _LEAST_SHARE).log())


def _fit(head: nn.Linear, inputs: Tensor, outputs: Tensor) -> None:
    """By ridge regression."""
    centred = inputs - inputs.mean(0)
    gram = centred.T @ centred + _RIDGE * len(inputs) * torch.eye(head.in_features)
    weight = torch.linalg.solve(gram, centred.T @ outputs).T
    head.weight.copy_(weight)
    head.bias.copy_(outputs.mean(0) - weight @ inputs.mean(0))
