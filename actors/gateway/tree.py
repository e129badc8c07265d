"""An episode's replies form a tree, in which each reply's tokens follow those of its parent.

A chain of replies is one segment. A reply that cannot extend a chain forks: it begins a segment, whose prompt
holds earlier replies as context only. So each sampled token is in the loss once.
"""

from dataclasses import dataclass

import numpy as np

from common.messages import Completion, TokenIds

from ..environments.album import Album
from .exchange import Message


@dataclass(frozen=True, eq=False)
class Context:
    """A request, as the model reads it."""

    parent: "Reply | None"
    """The last earlier reply whose sampled ids are part of it."""
    added: TokenIds
    """The ids after the parent's. Without a parent, all of them. `Album` has marked their images."""
    rendered: tuple[int, int]
    """The length and the hash of the chat template's text, up to where the reply begins."""
    begun: str
    """What the reply starts with, though the model did not sample it."""
    tools: dict[str, list[str]]
    """The tools that the reply may call, each with the names of its text parameters."""
    history: int
    """A hash of the messages."""
    follows: "Reply | None"
    """The last earlier reply among the messages, even if its ids could not be used."""
    news: list[Message]
    """The messages after that reply."""

    def ids(self) -> TokenIds:
        parts, reply = [self.added], self.parent
        while reply:
            parts += [reply.tokens.token_ids, reply.context.added]
            reply = reply.context.parent
        return np.concatenate(parts[::-1])


@dataclass(eq=False)
class Reply:
    context: Context
    tokens: Completion
    extends: bool
    """Whether it continues its parent's segment."""
    text: str
    """As it was sampled, after the context's `begun`, and with the marker that opened its thinking."""
    closed: bool
    """Whether its last token is a stop token."""
    message: Message
    histories: set[int]
    """The hashes that a conversation may have once the client has added this reply to it."""
    is_read: bool = False
    """False while no client has waited for it to the end."""
    is_extended: bool = False


def completion_of(replies: list[Reply], album: Album | None = None) -> Completion:
    """The last reply ends the last segment."""
    album = album or Album()
    chains: dict[Reply | None, list[Reply]] = {}  # by their last reply, in the order of those
    for reply in replies:
        chains[reply] = [*(chains.pop(reply.context.parent) if reply.extends else []), reply]
    completion = Completion.empty()
    for first, *others in chains.values():
        completion = album.begun(completion, first.tokens, first.context.ids())
        for reply in others:
            told = album.masked(reply.context.added, version=reply.tokens.spans[0][0])
            completion = completion.followed_by(told).followed_by(reply.tokens)
    return completion
