"""Under FSDP every rank must have a gradient for every weight, also where torch cannot be told so."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FSDPModule

from learner.policy.ranks import Ranks, whole


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, states, chosen):
        return self.experts[chosen](states)


class Mixture(Experts):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.layers = nn.ModuleList([Experts(), Experts()])

    def forward(self, states, chosen):
        states = super().forward(states, chosen)
        for layer in self.layers:
            states = layer(states, chosen)
        return states.square().sum(), None


@pytest.fixture
def one_rank(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    ranks = Ranks()
    ranks.device = torch.device("cpu")
    yield ranks
    distributed.destroy_process_group()


def test_an_unused_expert_gets_a_gradient_of_zero_on_torch_2_11(one_rank, monkeypatch):
    monkeypatch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
    plain, sharded = Mixture(), Mixture()
    one_rank.shard(sharded, torch.float32)
    for model in (plain, sharded):
        for states in torch.arange(8.0).view(2, 1, 4):
            model(states, 1)[0].backward()
    for (name, expected), found in zip(plain.named_parameters(), sharded.parameters(), strict=True):
        gradient = torch.zeros_like(expected) if "experts.0" in name else expected.grad
        torch.testing.assert_close(whole(found.grad), gradient)
