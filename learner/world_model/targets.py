"""What the network predicts at some turns, and what it should have. For turn t of an episode:

    before the action   value        r[t] + γ·r[t+1] + … + γⁿ·V(turn t+n), cut off at the episode's end
                        policy       the shares of visits[t]
                        admissible   valid_actions[t]
    after actions[t]    latent       that of observations[t+1]
                        reward       r[t]
                        end          whether the environment or the token limit ended the episode here

V and the latent come from the target network, a moving average of the trained one. The turn limit is an end
for the value, since the network knows the turn. An episode that ran out of time is worth V from there on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from common.config.needs import TreeSearch
from common.world_model.encoder import Embeddings
from common.world_model.network import Network, command_logits, stacked
from common.world_model.view import Window

from .buffer import Sample


class Turns(NamedTuple):
    """Predictions or targets. Each has one row per turn; `policy` and `admissible` have a column per command.

    As predictions, all but the latent are logits.
    """

    value: Tensor
    policy: Tensor
    admissible: Tensor
    latent: Tensor
    reward: Tensor
    end: Tensor


def commands_of(samples: Sequence[Sample], known: Sequence[str]) -> list[str]:
    """The columns: the turns' valid actions, and others that the network should learn to rule out."""
    valid = (action for trajectory, turn in samples for action in trajectory.view.valid_actions[turn])
    return list(dict.fromkeys([*valid, *known]))


def hidden_states(
    network: Network, samples: Sequence[Sample], embeddings: Embeddings, history: int
) -> tuple[Tensor, Tensor]:
    """Before each turn's action, and after it."""
    windows = []
    for trajectory, turn in samples:
        texts, first_turn = trajectory.view.window(turn, history)
        windows.append(Window([*texts, trajectory.view.actions[turn]], first_turn))
    hidden, rows, last = _read(network, windows, embeddings)
    return hidden[rows, last - 1], hidden[rows, last]


def predict(
    network: Network, samples: Sequence[Sample], commands: list[str], embeddings: Embeddings, history: int
) -> Turns:
    before, after = hidden_states(network, samples, embeddings, history)
    state, transition = network.state(before), network.transition(after)
    tokens = network.action_tokens(stacked(commands, embeddings))
    policy, admissible = command_logits(state.policy, tokens), command_logits(state.admissible, tokens)
    return Turns(state.value, policy, admissible, *transition)


@torch.no_grad()
def targets(
    target: Network,
    samples: Sequence[Sample],
    commands: list[str],
    embeddings: Embeddings,
    search: TreeSearch,
) -> Turns:
    columns = {command: column for column, command in enumerate(commands)}
    visits, admissible = torch.zeros(2, len(samples), len(commands)).numpy()
    for row, (trajectory, turn) in enumerate(samples):
        valid = [columns[action] for action in trajectory.view.valid_actions[turn]]
        visits[row, valid], admissible[row, valid] = trajectory.visits[turn], 1
    return Turns(
        value=_values(target, samples, embeddings, search),
        policy=torch.from_numpy(visits / visits.sum(1, keepdims=True).clip(min=1)),
        admissible=torch.from_numpy(admissible),
        latent=target.latents(stacked(next_observations(samples), embeddings)),
        reward=torch.tensor([each.rewards[turn] for each, turn in samples], dtype=torch.float64),
        end=torch.tensor([float(each.done and turn == len(each.rewards) - 1) for each, turn in samples]),
    )


def next_observations(samples: Sequence[Sample]) -> list[str]:
    return [trajectory.view.observations[turn + 1] for trajectory, turn in samples]


def _values(target: Network, samples: Sequence[Sample], embeddings: Embeddings, search: TreeSearch) -> Tensor:
    assert search.world_model
    n, discount = search.world_model.target_turns, search.discount
    earned = [sum(discount**k * r for k, r in enumerate(each.rewards[t : t + n])) for each, t in samples]
    values = torch.tensor(earned, dtype=torch.float64)
    later, windows, discounts = [], [], []
    for row, (each, turn) in enumerate(samples):
        ahead = min(n, len(each.rewards) - turn)
        if turn + ahead < len(each.rewards) or each.out_of_time:
            later.append(row)
            windows.append(each.view.window(turn + ahead, search.history))
            discounts.append(discount**ahead)
    if later:
        hidden, rows, last = _read(target, windows, embeddings)
        values[later] += values.new_tensor(discounts) * target.mean(target.state(hidden[rows, last]).value)
    return values


def _read(network: Network, windows: list[Window], embeddings: Embeddings) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states, and the row and column of each window's last token."""
    hidden = network(network.tokens(windows, embeddings), [window.first_turn for window in windows])
    return hidden, torch.arange(len(windows)), torch.tensor([len(window.texts) - 2 for window in windows])
