"""Tree search in clones, with the model's prior at the root and a uniform one below (arXiv:2605.12289)."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self


class Model(Protocol):
    """The dynamics that the search simulates. Here they are clones of the real environment."""

    def valid_actions(self) -> list[str]: ...
    def advance(self, action: str) -> tuple[float, bool]:
        """The reward, and whether the episode is over."""

    def clone(self) -> Self: ...
    def close(self) -> None: ...


def prior_of(scores: Sequence[float], temperature: float) -> list[float]:
    """softmax(scores / temperature), greedy at 0. A score that is not finite gets 0, unless all are so."""
    best = max(filter(math.isfinite, scores), default=None)
    if best is None:
        return [1 / len(scores)] * len(scores)
    weights = [
        math.exp((score - best) / temperature) if temperature and math.isfinite(score) else score == best
        for score in scores
    ]
    return [weight / sum(weights) for weight in weights]


def selection_scores(values: Sequence[float], prior: Sequence[float], visits: Sequence[int]) -> list[float]:
    """MuZero's pUCT rule (arXiv:1911.08265), for values that are scaled to [0, 1]."""
    total = sum(visits)
    exploration = math.sqrt(total) * (1.25 + math.log((total + 19653) / 19652))
    return [q + p * exploration / (1 + n) for q, p, n in zip(values, prior, visits, strict=True)]


@dataclass
class _Node:
    """A sequence of actions. It stores no environment state, so the environment may be stochastic."""

    visits: int = 0
    returns: float = 0.0
    children: dict[str, "_Node"] = field(default_factory=dict)

    @property
    def value(self) -> float:
        return self.returns / self.visits

    def below(self) -> Iterator["_Node"]:
        for child in self.children.values():
            yield child
            yield from child.below()


@dataclass(frozen=True)
class Search:
    simulations: int
    rollout_depth: int
    discount: float
    horizon: int
    """Turns that the episode has left. A reward beyond them could not be collected."""
    rng: random.Random

    def visits(self, model: Model, prior: Mapping[str, float]) -> list[int]:
        """How often each action of the prior was tried. Only clones of the model take steps."""
        root = _Node()
        for _ in range(self.simulations):
            clone = model.clone()
            self._simulate(clone, root, prior)
            clone.close()
        return [root.children.get(action, _Node()).visits for action in prior]

    def _simulate(self, model: Model, root: _Node, prior: Mapping[str, float]) -> None:
        values = [node.value for node in root.below()]
        bounds = min(values, default=0.0), max(values, default=0.0)
        node, path, ahead = root, list[tuple[_Node, float]](), 0.0
        while prior:
            action = self._select(node, prior, *bounds)
            node = node.children.setdefault(action, _Node())
            reward, done = model.advance(action)
            path.append((node, reward))
            if done or len(path) == self.horizon:
                break
            if not node.visits:
                ahead = self._roll_out(model, min(self.rollout_depth, self.horizon - len(path)))
                break
            actions = model.valid_actions()
            prior = {action: 1 / len(actions) for action in actions}
        for node, reward in reversed(path):
            ahead = reward + self.discount * ahead
            node.visits += 1
            node.returns += ahead

    def _select(self, node: _Node, prior: Mapping[str, float], low: float, high: float) -> str:
        children = [node.children.get(action, _Node()) for action in prior]
        values = [(c.value - low) / (high - low) if c.visits and high > low else 0.0 for c in children]
        scores = selection_scores(values, list(prior.values()), [child.visits for child in children])
        # Ties go to the larger prior, and then at random: the order of the actions must not act as a prior.
        return max(zip(scores, prior.values(), [self.rng.random() for _ in prior], prior, strict=True))[-1]

    def _roll_out(self, model: Model, depth: int) -> float:
        total = 0.0
        for turn in range(depth):
            if not (actions := model.valid_actions()):
                break
            reward, done = model.advance(self.rng.choice(actions))
            total += self.discount**turn * reward
            if done:
                break
        return total
