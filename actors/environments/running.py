"""The state of an episode in progress, shared by `conversation.py`, `planner.py` and the gateway."""

import time
from dataclasses import dataclass, field
from typing import Any

from actors.user_code.faults import shorten
from common.agent_record import AgentRecord
from common.config.environment import EnvironmentConfig
from common.images.marks import with_tags
from common.messages import Completion, Ending, Episode, Task, TokenIds, Turn

from .album import Album
from .pool import EpisodeFailed, EpisodeProcess

KEPT_CHARACTERS = 20_000


class Interrupted(Exception):
    """The generator is leaving."""


@dataclass
class RunningEpisode:
    task: Task
    settings: EnvironmentConfig
    prompt_limit: int
    album: Album = field(default_factory=Album)
    observation: str = ""
    """The environment's first observation."""
    tokens: Completion = field(default_factory=Completion.empty)
    turns: list[Turn] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    agent: AgentRecord | None = None
    opening: str = ""
    """The messages that `reset` gave in place of the row's prompt, as text for the dashboard."""
    began: float = field(default_factory=time.monotonic)

    @property
    def room(self) -> int:
        return self.task.max_new_tokens - self.tokens.length

    @property
    def first_observation(self) -> str:
        """As the learner will get it."""
        return shorten(with_tags(self.opening or self.observation), KEPT_CHARACTERS)

    def check_length(self, prompt: TokenIds) -> TokenIds:
        if len(prompt) > self.prompt_limit:
            raise EpisodeFailed(
                f"with its observation and any tools, the prompt has {len(prompt):,} tokens, over the limit "
                f"of {self.prompt_limit:,}; raise data.max_prompt_tokens"
            )
        return prompt

    def append(self, tokens: Completion, prompt: TokenIds | None = None) -> None:
        """With a `prompt`, the tokens begin a new segment."""
        if tokens.finish_reason == "abort":
            raise Interrupted
        self.tokens = (
            self.tokens.followed_by(tokens)
            if prompt is None
            else self.album.begun(self.tokens, tokens, prompt)
        )

    def append_masked(self, ids: TokenIds, prompt: TokenIds | None = None) -> None:
        """Add tokens that the model did not sample. They take the last version, so staleness is unchanged."""
        version = self.tokens.spans[-1][0] if self.tokens.spans else self.task.version
        self.append(self.album.masked(ids, version), prompt)

    def record(self, reply: str, observation: str, **others: Any) -> None:
        kept = shorten(with_tags(observation), KEPT_CHARACTERS)
        self.turns.append(Turn(reply=reply, observation=kept, **others))

    async def step(self, process: EpisodeProcess, reply: str, action: str, **others: Any) -> tuple[str, bool]:
        """The observation, and whether the episode is over."""
        try:
            observation, reward, parts, done = await process.call("step", action)
        except EpisodeFailed:
            self.record(reply, "")
            raise
        self.record(reply, observation, reward=reward, parts=parts, **others)
        return observation, done

    def limit_reached(self) -> Ending | None:
        if len(self.turns) >= self.settings.max_turns:
            return "turn_limit"
        return "time_limit" if time.monotonic() - self.began > self.settings.episode_timeout_s else None

    def completion(self, ending: Ending, error: str = "") -> Completion:
        failed = ending == "failed"
        episode = Episode(
            observation=self.first_observation,
            turns=[turn.model_copy(update={"decision": None}) if failed else turn for turn in self.turns],
            ending=ending,
            error=error,
            messages=[] if failed else self.messages,
            agent=self.agent,
        )
        reason = "length" if ending.endswith("limit") else "stop"
        tokens = Completion.empty() if failed else self.tokens
        return tokens.model_copy(update={"finish_reason": reason, "episode": episode})
