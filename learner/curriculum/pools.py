"""The curriculum's state: a byte for each row, and a bounded queue of rows to repeat.

Events carry the new values and not the groups' rewards, so a replay does not depend on the rules.
"""

from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

import zstandard
from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator

from common.config import Config
from common.messages import Message, Prompt

MAX_QUEUED = 10_000
"""Rows that wait for a repeat, in each part. The oldest gives way, and stays active."""


class Mark(IntEnum):
    """Journals hold these numbers."""

    NEW = 0
    ACTIVE = 1
    FADING = 2
    """Active, but its last group had no signal. A second such group retires it."""
    EASY = 3
    HARD = 4

    @property
    def pool(self) -> str:
        return "active" if self is Mark.FADING else self.name.lower()


class RunningMean(Message):
    """A weighted mean in which older values fade."""

    total: float = 0
    weight: float = 0

    def plus(self, value: float, weight: float = 1, keep: float = 1) -> "RunningMean":
        return RunningMean(total=keep * self.total + weight * value, weight=keep * self.weight + weight)

    @property
    def value(self) -> float | None:
        return self.total / self.weight if self.weight else None


class Tally(Message):
    """Of one part of the data. The means leave out repeats."""

    sizes: dict[str, int] = Field(default_factory=dict)
    """Rows by pool, but for the new ones."""
    signal: RunningMean = RunningMean()
    """The share of groups with signal."""
    reward: RunningMean = RunningMean()
    """The reward of all rows that the pass came by. One that it left out counts as its pool's mean."""
    retired: dict[str, RunningMean] = Field(default_factory=dict)
    """By pool, the reward of the retired rows that were tried again."""


class Move(Message):
    row: int
    part: int
    mark: int
    repeat: int
    """The number of the repeat for which the row is queued. At 0 it leaves the queue."""


class PoolChange(Message):
    """What one step does to the pools."""

    moves: list[Move]
    tallies: dict[int, Tally]


def _unpack(marks: Any) -> bytearray:
    return marks if isinstance(marks, bytearray) else bytearray(zstandard.decompress(marks))


def _pack(marks: bytearray) -> bytes:
    return zstandard.compress(marks, level=1)


class Pools(Message):
    model_config = ConfigDict(frozen=False)

    marks: Annotated[bytearray, PlainValidator(_unpack), PlainSerializer(_pack)] = Field(
        default_factory=bytearray, repr=False
    )
    """Each row's `Mark`. Rows past the end are new."""
    queues: dict[int, dict[int, tuple[int, int]]] = Field(default_factory=dict)
    """By part, the rows to repeat, oldest first: with the repeat's number and the step that queued it."""
    tallies: dict[int, Tally] = Field(default_factory=dict)

    def mark(self, row: int) -> Mark:
        return Mark(self.marks[row]) if row < len(self.marks) else Mark.NEW

    def note_issued(self, prompts: Iterable[Prompt]) -> None:
        for draw in (prompt.draw for prompt in prompts if prompt.draw):
            self.queues.get(draw.part, {}).pop(draw.row, None)

    def apply(self, change: PoolChange, step: int) -> None:
        for move in change.moves:
            self.marks.extend(bytes(max(0, move.row + 1 - len(self.marks))))
            self.marks[move.row] = move.mark
            queue = self.queues.setdefault(move.part, {})
            queue.pop(move.row, None)
            if move.repeat:
                queue[move.row] = move.repeat, step
            if len(queue) > MAX_QUEUED:
                del queue[next(iter(queue))]
        self.tallies |= change.tallies

    def reconfigured(self, old: Config, new: Config) -> "Pools":
        """What still holds under the new settings."""
        if _grounds(old) != _grounds(new):
            return Pools()
        limits = [(each.data.curriculum, each.data.max_prompt_tokens) for each in (old, new)]
        return self if limits[0] == limits[1] else self.model_copy(update={"queues": {}})


def _grounds(config: Config) -> object:
    """The settings that decide which groups have signal."""
    if (curriculum := config.data.curriculum) is None:
        return None
    # Code counts by its file's name, so that a project can be moved.
    rewards = [(Path(r.use).name, r.args, r.gate, r.sources) for r in config.rewards]
    environment = config.environment
    episodes = environment and (environment.args, environment.max_turns, environment.max_turn_tokens)
    return curriculum.reward, curriculum.min_spread, rewards, config.reward_weights, config.sampling, episodes
