"""The replay buffer: the run's latest episodes as text, and the embedding of each text in them."""

import heapq
import json
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.world_model.encoder import Embeddings
from common.world_model.network import stacked
from common.world_model.view import View

_TEXTS_PER_TURN = 5
"""An embedding takes about 2 KB, and a browser may have a hundred new actions at each turn."""


class Trajectory(NamedTuple):
    """One episode. `rewards[t]` was paid for `view.actions[t]`, which the search chose with `visits[t]`."""

    view: View
    rewards: list[float]
    visits: list[list[int]]
    """All 0 at a turn without a search, as in an evaluation."""
    done: bool
    """Whether the environment ended it, or the token limit. The same actions would end it there again."""
    out_of_time: bool = False
    """Whether the clock cut it short, which says nothing about what its last state is worth."""


Sample = tuple[Trajectory, int]
"""An episode, and one of its turns."""


class ReplayBuffer:
    """Its content alone decides what it returns, and not the order of earlier calls, so a replay is exact."""

    def __init__(self) -> None:
        self.trajectories: deque[Trajectory] = deque()
        self.embeddings: dict[str, NDArray[np.float32]] = {}
        """They are saved too: encoded again in another batch, a text would be rounded differently."""
        self.turns = 0
        self._users: Counter[str] = Counter()
        self._commands: Counter[str] = Counter()

    def add(self, trajectories: Iterable[Trajectory], embeddings: Embeddings) -> None:
        for trajectory in trajectories:
            self.trajectories.append(trajectory)
            self.turns += len(trajectory.rewards)
            self._users.update(texts := trajectory.view.texts)
            self._commands.update(trajectory.view.commands)
            self.embeddings |= {text: embeddings[text] for text in texts}

    def trim(self, turns: int) -> None:
        """Drop the oldest episodes beyond this many turns, or their share of texts. The newest stays."""
        texts = _TEXTS_PER_TURN * turns
        while (self.turns > turns or len(self.embeddings) > texts) and len(self.trajectories) > 1:
            trajectory = self.trajectories.popleft()
            self.turns -= len(trajectory.rewards)
            _count_down(self._commands, trajectory.view.commands)
            for text in _count_down(self._users, trajectory.view.texts):
                del self.embeddings[text]

    def sample(self, count: int, rng: np.random.Generator) -> list[Sample]:
        """Turns, drawn evenly and with replacement."""
        trajectories = list(self.trajectories)
        starts = np.cumsum([0, *(len(each.rewards) for each in trajectories)])
        turns = rng.integers(self.turns, size=count)
        owners = starts.searchsorted(turns, side="right") - 1
        return [(trajectories[i], int(turn - starts[i])) for i, turn in zip(owners, turns, strict=True)]

    def commonest_commands(self, count: int) -> list[str]:
        return heapq.nsmallest(count, self._commands, key=lambda text: (-self._commands[text], text))

    def to_tensors(self) -> dict[str, Tensor]:
        episodes = json.dumps(list(self.trajectories)).encode()
        return {
            "episodes": torch.frombuffer(bytearray(episodes), dtype=torch.uint8),
            "embeddings": stacked(sorted(self.embeddings), self.embeddings),
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        episodes = json.loads(tensors["episodes"].numpy().tobytes())
        trajectories = [Trajectory(View(*view), *others) for view, *others in episodes]
        texts = sorted({text for each in trajectories for text in each.view.texts})
        rows = (row.copy() for row in tensors["embeddings"].numpy())  # so that each can be freed
        buffer = cls()
        buffer.add(trajectories, dict(zip(texts, rows, strict=True)))
        return buffer


def _count_down(counts: Counter[str], texts: Sequence[str]) -> list[str]:
    """Returns the texts whose count has reached 0, and forgets them."""
    counts.subtract(texts)
    gone = [text for text in texts if not counts[text]]
    for text in gone:
        del counts[text]
    return gone
