"""What an episode that went through the gateway has beside its turns."""

from pydantic import BaseModel, ConfigDict

NO_PROMPT = "(no prompt)"
"""Stands for the prompt of a row that has none. An agent writes its own."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Told(_Record):
    role: str
    text: str


class Request(_Record):
    """What led to one reply."""

    follows: int | None
    """The turn whose conversation it goes on with. None if it starts another."""
    told: list[Told]
    """The messages after that turn."""
    forked: bool
    """Whether the reply begins a segment, though it is not the episode's first."""
    unread: bool = False
    """Whether the client had hung up before the reply came."""


class AgentRecord(_Record):
    requests: list[Request]
    """One for each turn."""
    has_reward: bool
    """Whether the agent gave a reward. The last turn then holds it."""
    was_stopped: bool = False
    """Whether it raised at a limit before it gave one, so that a reward of 0 stands in."""
    final_reply: str | None = None
    """What other rewards score, if not the last turn's reply."""
    received: int
    """All HTTP requests, with those that were retried or refused."""
    retried: int
    refused: int
    limit: str = ""
    """In words, the limit that the episode ran into."""
