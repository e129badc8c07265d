"""MuZero's tree search (arXiv:1911.08265), for many trees in lockstep, so that each round is one batch."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..environments.search import selection_scores


class Outcome(NamedTuple):
    """What a model expects of an action."""

    state: Any
    reward: float
    goes_on: float
    """The probability that the episode has another turn."""
    value: float
    """The return from the next turn on, if there is one."""
    prior: list[float]
    """Over the actions of that turn. The search goes no deeper if it is empty."""


Model = Callable[[list[tuple[Any, int]]], list[Outcome]]
"""Takes pairs of a state and the index of one of its actions."""


@dataclass
class _Node:
    outcome: Outcome
    visits: int = 0
    returns: float = 0.0
    """Summed over the visits. They include the reward of the action that leads here."""
    children: dict[int, "_Node"] = field(default_factory=dict)


class Tree:
    def __init__(self, root: Outcome, discount: float, least_range: float, rng: random.Random) -> None:
        """Values are scaled to [0, 1], but by at least `least_range`, or noise would overrule the prior."""
        self._root, self._discount, self._least_range, self._rng = _Node(root), discount, least_range, rng
        self._low, self._high = math.inf, -math.inf
        self._path: list[_Node] = []
        self._action = 0

    @property
    def visits(self) -> list[int]:
        return _visits(self._root)

    def descend(self) -> tuple[Any, int] | None:
        """Go down to an action that has not been tried. None if the way ends at a node without actions."""
        self._path = [self._root]
        while (node := self._path[-1]).outcome.prior:
            self._action = self._select(node)
            if self._action not in node.children:
                return node.outcome.state, self._action
            self._path.append(node.children[self._action])
        return None

    def back_up(self, outcome: Outcome | None) -> None:
        """Finish the simulation, with the outcome of the action that `descend` returned."""
        if outcome:
            self._path.append(self._path[-1].children.setdefault(self._action, _Node(outcome)))
        ahead = self._path[-1].outcome.value
        for node in reversed(self._path[1:]):
            ahead = node.outcome.reward + self._discount * node.outcome.goes_on * ahead
            node.visits += 1
            node.returns += ahead
            mean = node.returns / node.visits
            self._low, self._high = min(self._low, mean), max(self._high, mean)

    def _select(self, node: _Node) -> int:
        prior, visits, span = (
            node.outcome.prior,
            _visits(node),
            max(self._high - self._low, self._least_range),
        )
        tried = {i: (child.returns / child.visits - self._low) / span for i, child in node.children.items()}
        # An untried action counts as an average one. At 0, a few simulations would never get to it.
        average = sum(tried.values()) / max(len(tried), 1)
        scores = selection_scores([tried.get(i, average) for i in range(len(prior))], prior, visits)
        # Ties go to the larger prior, and then at random: the order of the actions must not act as a prior.
        return max(range(len(prior)), key=lambda i: (scores[i], prior[i], self._rng.random()))


def _visits(node: _Node) -> list[int]:
    return [node.children[i].visits if i in node.children else 0 for i in range(len(node.outcome.prior))]


def simulate(trees: Sequence[Tree], model: Model, simulations: int) -> None:
    for _ in range(simulations):
        moves = [tree.descend() for tree in trees]
        outcomes = iter(model(wanted) if (wanted := [move for move in moves if move]) else ())
        for tree, move in zip(trees, moves, strict=True):
            tree.back_up(next(outcomes) if move else None)
