"""The user's agent, as `actors/environments/child.py` loads it and its forks play it.

It may run in another virtual environment, so it imports nothing but Python's own library.
"""

import asyncio
import contextlib
import gc
import importlib
import inspect
import os
import reprlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import verifiers_env
from common.errors import InputError
from common.user_code import find_function, import_code

from ..environments.wrappers import arguments_for
from ..user_code.faults import BadCall, shorten
from .command import as_function
from .outcome import Reward, reward_of
from .reloading import KEYS, forget, holding_a_key

_LONGEST_TEXT = 2_000_000
_LAZY_IMPORTS = {
    "openai": ("openai.resources.chat", "openai.resources.responses", "openai.lib.streaming.chat"),
    "anthropic": ("anthropic.resources.messages",),
    "httpx": ("httpcore", "anyio._backends._asyncio"),
    "httpx2": ("httpcore2", "anyio._backends._asyncio"),
}
"""What clients import at their first request. Imported before the fork, it is shared by all episodes."""


class AgentRunner:
    def __init__(self, spec: dict[str, Any], seeding: Callable[[int], None]) -> None:
        self._spec, self._seeding = spec, seeding
        _point_clients_at(spec["url"])
        _use_key("sk-rollstream-outside-any-episode")
        with holding_a_key(spec["agent"] or "") as self._stale:
            self._function = self._load()
        for name in (
            name for client, names in _LAZY_IMPORTS.items() if client in sys.modules for name in names
        ):
            with contextlib.suppress(ImportError):  # another version of the client
                importlib.import_module(name)
        gc.freeze()  # or each fork's collector would touch, and so copy, every page

    def play(self, row: dict[str, Any], seed: int, key: str) -> tuple[Reward | None, str | None]:
        """The agent's reward, or else its final reply, or neither."""
        _use_key(key)
        if self._stale:
            forget(self._stale)
            self._function = self._load()
        self._seeding(seed)
        offered = {"seed": seed, **row, **self._args}
        result = self._function(**arguments_for(self._function, offered, "the agent"))
        if inspect.isawaitable(result):
            result = asyncio.run(_awaited(result))
        if result is None or isinstance(result, str):
            return None, result and shorten(result, _LONGEST_TEXT)
        try:
            return reward_of(result), None
        except ValueError as error:
            raise BadCall(
                f"the agent returned {reprlib.repr(result)}: {error}. It must return a reward (a number, or "
                "a dict of numbers), its final reply as text, or nothing"
            ) from None

    def close(self) -> None:
        """Nothing is left to do, since each fork plays one episode."""

    @property
    def _args(self) -> dict[str, Any]:
        return dict(self._spec["args"] if self._spec["agent"] else {})

    def _load(self) -> Callable[..., Any]:
        spec = self._spec
        if spec["command"]:
            return as_function(spec["command"])
        if spec["verifiers"]:
            try:
                return partial(
                    verifiers_env.play, verifiers_env.load(spec["verifiers"], spec["args"], Path.cwd())
                )
            except ValueError as error:
                raise InputError(str(error)) from None
        use = spec["agent"]
        function: Callable[..., Any] = find_function(
            import_code(use.rpartition(":")[0], spec["folder"])[0], use
        )
        try:
            inspect.signature(function).bind_partial(**self._args)
        except TypeError as error:
            raise InputError(f"environment.args do not fit {use}: {error}") from None
        return function


async def _awaited(result: Any) -> Any:
    return await result


def _point_clients_at(url: str) -> None:
    os.environ.update(dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"))
    os.environ.update(dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), url))
    os.environ.pop("ANTHROPIC_AUTH_TOKEN", None)
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # or that library would upload every episode to OpenAI
    # A proxy cannot reach this machine's loopback. Programs differ in the spelling that they read.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if direct != "*":
        os.environ.update(
            dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, [direct, "127.0.0.1"])))
        )


def _use_key(key: str) -> None:
    os.environ.update(dict.fromkeys(KEYS, key))
