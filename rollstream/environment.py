"""What users write to make a game or a task of several turns."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from typing import Any

_First = str | list[dict[str, Any]] | None
_Step = tuple[str, float | Mapping[str, float], bool]


class Environment(ABC):
    """One episode's world. Each episode gets a new instance, made with `environment.args`.

    Any method may be `async`. Three more are optional:

    - `close()` is called when the episode is over.
    - `valid_actions()` gives the texts that `step` accepts now. A tree search needs it.
    - `clone()` gives a copy whose steps leave this one as it is. A tree search needs it too, unless it
      has a world model.

    A method with type hints and a docstring is a tool if `environment.tools` has its name.
    """

    @abstractmethod
    def reset(self, *args: Any, **row: Any) -> _First | Awaitable[_First]:
        """Begin, and return the first observation, if there is one.

        Text is added to the row's prompt. A list of chat messages takes the prompt's place.

        It gets what its signature names: the row's columns, `prompt`, `answer`, and a `seed` that all
        episodes of a group share.
        """

    @abstractmethod
    def step(self, action: str) -> _Step | Awaitable[_Step]:
        """Take the model's reply. Return the observation, the reward, and whether the episode is over.

        The reward is a number, or a dict of named numbers that add up to it.
        """
