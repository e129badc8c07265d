"""One version of the network as the model of a search: it plays on from a view, in latents alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.world_model.encoder import Embeddings
from common.world_model.network import Network, command_key, command_logits, stacked
from common.world_model.view import View

from .tree import Outcome

_MOST_ACTIONS = 32
"""Below the root, the search considers this many of the admissible commands: the policy's likeliest."""


class Imagined(NamedTuple):
    """A state of the search."""

    tokens: Tensor
    """Those of its window."""
    first_turn: int
    turns_left: int
    commands: Tensor
    """The action tokens of all commands that might become admissible."""
    actions: list[int]
    """The rows of `commands` that are admissible here."""


class Imagination:
    @torch.no_grad()
    def __init__(self, network: Network, history: int) -> None:
        self.network, self._history = network.eval(), history
        used = network.command_keys != 0
        self._known_keys = network.command_keys[used]
        self._known = network.action_tokens(network.commands[used])

    @torch.no_grad()
    def roots(self, views: Sequence[View], embeddings: Embeddings, max_turns: int) -> list[Outcome]:
        """Each view ends with the valid actions of the turn to come. The priors are the network's policy."""
        network, windows = self.network, [view.window(len(view.actions), self._history) for view in views]
        padded, states = network.tokens(windows, embeddings), []
        for view, window, tokens in zip(views, windows, padded, strict=True):
            valid = view.valid_actions[-1]
            seen = list(dict.fromkeys([*valid, *view.commands]))
            others = self._known[~torch.isin(self._known_keys, torch.tensor(list(map(command_key, seen))))]
            commands = torch.cat([network.action_tokens(stacked(seen, embeddings)), others])
            own, left = tokens[: len(window.texts) - 1], max_turns - len(view.actions)
            states.append(Imagined(own, window.first_turn, left, commands, list(range(len(valid)))))
        heads = network.state(self._read(states))
        return [
            Outcome(
                state, 0, 1, value, command_logits(policy, state.commands[state.actions]).softmax(0).tolist()
            )
            for state, value, policy in zip(
                states, network.mean(heads.value).tolist(), heads.policy, strict=True
            )
        ]

    @torch.no_grad()
    def __call__(self, moves: list[tuple[Imagined, int]]) -> list[Outcome]:
        network = self.network
        acted = [_extended(state, state.commands[state.actions[action]]) for state, action in moves]
        latents, rewards, ends = network.transition(self._read(acted))
        states = [self._observed(*pair) for pair in zip(acted, latents, strict=True)]
        values, policies, admissible = network.state(self._read(states))
        numbers = torch.stack([network.mean(rewards), (-ends).sigmoid(), network.mean(values)], 1).tolist()
        outcomes = []
        for i, (state, (reward, goes_on, value)) in enumerate(zip(states, numbers, strict=True)):
            goes_on *= state.turns_left > 0
            actions, prior = (
                _choices(state.commands, policies[i], admissible[i]) if goes_on >= 0.5 else ([], [])
            )
            outcomes.append(Outcome(state._replace(actions=actions), reward, goes_on, value, prior))
        return outcomes

    def _observed(self, state: Imagined, latent: Tensor) -> Imagined:
        """The state one turn later. Its window slides as `View.window` does."""
        state = _extended(state, latent)._replace(turns_left=state.turns_left - 1)
        if len(state.tokens) <= 1 + 2 * self._history:
            return state
        tokens = torch.cat([state.tokens[:1], state.tokens[3:]])
        return state._replace(tokens=tokens, first_turn=state.first_turn + 1)

    def _read(self, states: list[Imagined]) -> Tensor:
        """The hidden state of each one's last token."""
        tokens = pad_sequence([state.tokens for state in states], batch_first=True)
        hidden: Tensor = self.network(tokens, [state.first_turn for state in states])
        return hidden[torch.arange(len(states)), [len(state.tokens) - 1 for state in states]]


def _extended(state: Imagined, token: Tensor) -> Imagined:
    return state._replace(tokens=torch.cat([state.tokens, token[None]]))


def _choices(commands: Tensor, policy: Tensor, admissible: Tensor) -> tuple[list[int], list[float]]:
    """The rows of the commands that are predicted to be admissible, and the policy over them."""
    logits, allowed = command_logits(torch.stack([policy, admissible]), commands)
    (rows,) = (allowed > 0).nonzero(as_tuple=True)
    best = logits[rows].topk(min(len(rows), _MOST_ACTIONS))
    return rows[best.indices].tolist(), best.values.softmax(0).tolist()
