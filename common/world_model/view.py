"""What a player has seen of an episode. The world model gets nothing else: no answer and no other column."""

from typing import NamedTuple, Self

from ..messages import Prompt, Turn


class Window(NamedTuple):
    """The part of a view from which the network predicts one turn."""

    texts: list[str]
    """The prompt, the first observation, and each recent action with the observation that followed it."""
    first_turn: int
    """The turn of the first of those actions."""


class View(NamedTuple):
    """At turn t the player reads `observations[t]`, and takes `actions[t]` out of `valid_actions[t]`."""

    prompt: str
    observations: list[str]
    """One more than there are actions."""
    valid_actions: list[list[str]]
    actions: list[str]

    @classmethod
    def of(cls, prompt: Prompt, first_observation: str, turns: list[Turn]) -> Self:
        return cls(
            _text(prompt),
            [first_observation, *(turn.observation for turn in turns)],
            [turn.valid_actions for turn in turns],
            [turn.reply for turn in turns],
        )

    def window(self, turn: int, history: int) -> Window:
        """What is known before the action of this turn."""
        first = max(0, turn - history)
        recent = [text for t in range(first, turn) for text in (self.actions[t], self.observations[t + 1])]
        return Window([self.prompt, self.observations[0], *recent], first)

    @property
    def commands(self) -> list[str]:
        """Every action that has been valid, once."""
        return list(dict.fromkeys(action for actions in self.valid_actions for action in actions))

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys([self.prompt, *self.observations, *self.commands]))


def _text(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    return "\n".join(str(message.get("content") or "") for message in prompt.content)
