"""An environment on an OpenEnv server. Each episode is one session of its WebSocket protocol."""

import contextlib
import json
import re
from typing import Any

from common.errors import InputError, needs_extra

try:
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.client import ClientConnection, connect
except ImportError:
    raise InputError(f"openenv {needs_extra('openenv')}") from None


class _Refused(Exception):
    """The server found the message invalid."""


class OpenEnv:
    _session: ClientConnection | None = None

    def __init__(
        self,
        url: str,
        action_field: str | None = None,
        observation_field: str | None = None,
        valid_actions: list[Any] | str | None = None,
    ) -> None:
        """Without `action_field`, a reply is the whole action in JSON. The same goes for observations.

        `valid_actions`, for a tree search, is a fixed list or the field of the observation that has one.
        """
        self._valid_actions, self._observation = valid_actions, dict[str, Any]()
        self._url = re.sub(r"^http", "ws", url).rstrip("/").removesuffix("/ws") + "/ws"
        self._action_field, self._observation_field = action_field, observation_field

    def reset(self, seed: int, options: dict[str, Any] | None = None) -> str:
        """A row's `options` go to the server's `reset`. Its other columns stay here."""
        self._session = connect(self._url, max_size=2**26)
        return self._text(self._ask("reset", {"seed": seed, **(options or {})}))

    def step(self, action: str) -> tuple[str, float, bool]:
        try:
            data = {self._action_field: action} if self._action_field else json.loads(action)
        except (ValueError, RecursionError):
            data = None
        if not isinstance(data, dict):
            return "Error: reply with one JSON object.", 0.0, False
        try:
            result = self._ask("step", data)
        except _Refused as error:  # the model's fault, so it may try again
            return f"Error: {error}", 0.0, False
        return self._text(result), result.get("reward") or 0.0, result.get("done", False)

    def valid_actions(self) -> list[str]:
        given = self._valid_actions
        actions = self._observation.get(given) if isinstance(given, str) else given
        if not isinstance(actions, list):
            raise InputError(
                "a tree search needs environment.args.valid_actions: a list, or a field of the observation "
                f"that holds one. It is {given!r}, and the observation has {', '.join(self._observation)}"
            )
        return [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in actions]

    def close(self) -> None:
        """Waits for the server to hang up, by when it has room for the next session."""
        if self._session:
            with contextlib.suppress(ConnectionClosed, TimeoutError), self._session:
                self._session.send(json.dumps({"type": "close"}))
                self._session.recv(timeout=5)

    def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        assert self._session
        with contextlib.suppress(ConnectionClosed):  # a full server says so, and hangs up
            self._session.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(self._session.recv())
        result: dict[str, Any] = answer["data"]
        if answer["type"] != "error":
            self._observation = result["observation"]
            return result
        if result.get("code") == "VALIDATION_ERROR":
            faults = [
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in result.get("errors", [])
            ]
            raise _Refused("; ".join(faults) or result["message"])
        hint = " Lower environment.max_episodes." if result.get("code") == "CAPACITY_REACHED" else ""
        raise RuntimeError(f"the OpenEnv server answers: {result.get('message')}{hint}")

    def _text(self, result: dict[str, Any]) -> str:
        shown = {name: value for name, value in result["observation"].items() if name != "metadata"}
        if (field := self._observation_field) and field not in shown:
            raise KeyError(f"observation_field is '{field}', and the observation has {', '.join(shown)}")
        value = shown[field] if field else shown
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
