"""Settings of episodes: the environment, the tools or the agent, and their limits."""

import sys
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationInfo, model_validator

from ..errors import InputError
from .data import DataConfig
from .fields import Function, Location, Options, OwnFunction, Section

REWARD = "environment"
"""The built-in reward that gives an episode's return."""

_AGENTS = ("agent", "command", "verifiers")
_SHAPING_THE_CHAT = ("system_prompt", "chat", "tools", "chat_template_options")


class EnvironmentConfig(Section):
    use: Function | None = None
    """`file.py:Class`, `package.module:Class`, `textworld` or `openenv`. Leave it out for tools alone."""
    agent: OwnFunction | None = None
    """A function that plays an episode with an OpenAI or Anthropic client, as `file.py:function`."""
    command: list[str] = Field(default_factory=list)
    """A program that does the same, with its arguments. It reads the row as JSON on its standard input."""
    verifiers: str | None = Field(None, min_length=1)
    """The name of a `verifiers` environment. Its tasks are the training data, unless `data.train` is set."""
    venv: Location | None = None
    """The virtual environment in which `agent` or `verifiers` runs. Default: Rollstream's own."""
    args: Options = Field(default_factory=dict)
    """Keyword arguments for `use` or `agent`, or the settings of a `verifiers` environment."""
    tools: list[Function] = Field(default_factory=list)
    """What the model may call: `file.py:function`, `package.module:function`, or a method of `use`."""
    max_turns: int = Field(10, ge=1)
    """The most replies of the model in one episode."""
    max_turn_tokens: int | None = Field(None, ge=1)
    """The longest reply, in tokens. Default: what the episode has left of `sampling.max_new_tokens`."""
    call_timeout_s: float = Field(60, gt=0, le=86_400)
    """A `reset`, `step`, tool call or agent's pause that takes longer is killed, and its episode fails."""
    episode_timeout_s: float = Field(1800, gt=0)
    """After this long an episode takes no further turn, and keeps what it has earned."""
    max_episodes: int | None = Field(None, ge=1)
    """Concurrent episodes per generator, a process each. Default: twice what its engine samples at once."""
    folder: Location | None = None
    """The environment's working folder, also used for its imports. Default: the config's folder."""

    @model_validator(mode="before")
    @classmethod
    def _default_folder(cls, values: Any, info: ValidationInfo) -> Any:
        base = (info.context or {}).get("base")
        return {"folder": str(base), **values} if base and isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = [name for name in _AGENTS if getattr(self, name)]
        if not (self.use or self.tools or kinds):
            raise ValueError(
                "name an environment in `use`, functions in `tools`, or an `agent`, `command` or `verifiers`"
            )
        if kinds and (others := [*kinds[1:], *(name for name in ("use", "tools") if getattr(self, name))]):
            raise ValueError(f"`{kinds[0]}` plays whole episodes by itself, so remove `{others[0]}`")
        if self.args and not (self.use or self.agent or self.verifiers):
            raise ValueError(
                "args are for the class in `use`, or for `agent` or `verifiers`, and there is none"
            )
        if self.venv and not (self.agent or self.verifiers):
            raise ValueError("venv is for `agent` or `verifiers`; a command names its own program")
        names = [tool.rpartition(":")[2].rpartition(".")[2] for tool in self.tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two tools are called '{twice[0]}'; rename one")
        return self

    @property
    def agent_words(self) -> list[str]:
        """What plays the episodes through the gateway. Empty in a run with a class or tools."""
        return [name] if (name := self.agent or self.verifiers) else self.command

    @property
    def agent_name(self) -> str:
        return " ".join(self.agent_words)

    @property
    def has_return(self) -> bool:
        return bool(self.use or self.agent_name)

    @property
    def python(self) -> str:
        """The program that runs the user's code. Raises `InputError` if this machine lacks it."""
        if self.venv and not Path(self.venv, "bin", "python").is_file():
            raise InputError(f"environment.venv: {self.venv} is no virtual environment; it has no bin/python")
        return str(Path(self.venv, "bin", "python")) if self.venv else sys.executable


def with_implied_settings(values: Any) -> Any:
    """Add the return to the rewards, and a `verifiers` environment's tasks to the data.

    Users list the return themselves only to give it a weight, parts or a gate.
    """
    environment = values.get("environment") if isinstance(values, dict) else None
    if not (isinstance(environment, dict) and any(map(environment.get, ("use", *_AGENTS)))):
        return values
    data, rewards = values.get("data", {}), values.get("rewards", [])
    if environment.get("verifiers") and isinstance(data, dict) and "train" not in data:
        values = {**values, "data": {**data, "train": {"verifiers": {}}}}
    if not isinstance(rewards, list) or any(isinstance(r, dict) and r.get("use") == REWARD for r in rewards):
        return values
    return {**values, "rewards": [{"use": REWARD}, *rewards]}


def check_environment(
    environment: EnvironmentConfig | None, data: DataConfig, algorithm: str, rewards: list[str]
) -> None:
    """Raise `ValueError` for settings that episodes would ignore, or that need episodes."""
    if REWARD in rewards and not (environment and environment.has_return):
        raise ValueError(f"the reward '{REWARD}' needs an environment: set environment.use")
    if algorithm == "priorzero" and not (environment and environment.use):
        raise ValueError("priorzero searches in an environment: set environment.use")
    played = [source for source in data.train if not (source.supervised or algorithm == "sft")]
    sources = [*played, *data.eval.values()]
    plays_tasks = bool(environment and environment.verifiers)
    if any((source.verifiers is not None) != plays_tasks for source in sources):
        raise ValueError(
            "a `verifiers` environment plays only its own tasks, and only it can play them: set "
            "environment.verifiers, and give each source as in {verifiers: {limit: 100}}"
        )
    if environment is None:
        return
    if environment.agent_name and (own := [key for key in ("system_prompt", "tools") if getattr(data, key)]):
        raise ValueError(f"data.{own[0]} would have no effect: an agent sends its own")
    if algorithm == "jepo":
        raise ValueError("JEPO scores one chain of thought, so it cannot train on episodes: use grpo or gdpo")
    if algorithm == "priorzero" and (environment.tools or environment.max_turn_tokens):
        raise ValueError(
            "under priorzero the model picks among valid actions and writes no replies: "
            "remove environment.tools and environment.max_turn_tokens"
        )
    for source in sources:
        for key in _SHAPING_THE_CHAT:
            if getattr(source, key) is not None:
                raise ValueError(f"all episodes share one chat format: move a source's {key} to data.{key}")
