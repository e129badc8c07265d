"""Wrappers around a user's environment and tools, which check what these return."""

import asyncio
import functools
import inspect
import json
import math
import reprlib
import types
from collections.abc import Callable, Mapping
from typing import Any, cast

from actors.user_code.faults import BadCall, shorten
from common.errors import InputError
from common.images.marks import cleaned
from common.user_code import keywords_of

from .shown import as_text, has_pictures, is_content, is_shown

_LONGEST_TEXT = 2_000_000  # in characters: more than any context holds

Observation = str | list[dict[str, Any]]
"""What `reset` gives: text that is added to the row's prompt, or messages that take its place."""


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _awaited(value: Any) -> Any:
    """Await the value if it is awaitable. No loop runs otherwise, so a plain function may start its own."""
    return _loop().run_until_complete(value) if inspect.isawaitable(value) else value


class CheckedEnvironment:
    """An instance of the user's class. It is also the search's `Model`."""

    def __init__(self, environment: Any) -> None:
        self.instance = environment

    def reset(self, row: dict[str, Any]) -> Observation:
        first = _awaited(self.instance.reset(**arguments_for(self.instance.reset, row, "reset")))
        is_chat = isinstance(first, list | tuple) and not is_shown(first)
        return _messages(first) if is_chat else _observation(first, "reset")

    def step(self, action: str) -> tuple[str, float, dict[str, float], bool]:
        """The observation, the reward, its parts, and whether the episode is over."""
        result = _awaited(self.instance.step(action))
        if not (isinstance(result, tuple | list) and len(result) == 3):
            raise BadCall(f"step returned {reprlib.repr(result)}, not (observation, reward, done)")
        observation, reward, done = result
        parts = {str(k): _reward(v) for k, v in reward.items()} if isinstance(reward, Mapping) else {}
        total = _reward(sum(parts.values()) if isinstance(reward, Mapping) else reward)
        return _observation(observation, "step"), total, parts, bool(done)

    def advance(self, action: str) -> tuple[float, bool]:
        _, reward, _, done = self.step(action)
        return reward, done

    def valid_actions(self) -> list[str]:
        actions = _awaited(self.instance.valid_actions())
        if not (isinstance(actions, list | tuple | set) and all(isinstance(a, str) for a in actions)):
            raise BadCall(f"valid_actions returned {reprlib.repr(actions)}, not a list of texts")
        return list(dict.fromkeys(map(str, actions)))

    def clone(self) -> "CheckedEnvironment":
        clone = _awaited(self.instance.clone())
        if clone is None or clone is self.instance:
            raise BadCall("clone must return a new environment, such as copy.deepcopy(self)")
        return CheckedEnvironment(clone)

    def close(self) -> None:
        if hasattr(self.instance, "close"):
            _awaited(self.instance.close())


def arguments_for(function: Callable[..., Any], row: dict[str, Any], label: str) -> dict[str, Any]:
    """The columns that the function's signature names. `label` names it in an error."""
    named, required, takes_any = keywords_of(function)
    if missing := [name for name in required if name not in row]:
        raise BadCall(f"{label} needs '{missing[0]}', and the row has only {', '.join(row)}")
    return row if takes_any else {name: value for name, value in row.items() if name in named}


def _observation(value: Any, method: str) -> str:
    if not (value is None or isinstance(value, str) or is_shown(value)):
        raise BadCall(
            f"{method} gave {reprlib.repr(value)} as the observation, which must be text, an image, or a "
            "list of texts and images"
        )
    return as_text(value, _LONGEST_TEXT)


def _messages(value: Any) -> list[dict[str, Any]]:
    def is_message(each: Any) -> bool:
        if not (isinstance(each, Mapping) and isinstance(each.get("role"), str)):
            return False
        return is_content(each.get("content")) or bool(each.get("tool_calls") and not each.get("content"))

    if not (value and all(map(is_message, value))):
        raise BadCall(
            f"reset gave {reprlib.repr(value)} as the observation, which must be text, or messages that each "
            "have a role and a text as content"
        )
    if value[-1]["role"] == "assistant":
        raise BadCall("the last of reset's messages is the assistant's, so the model has nothing to answer")
    messages = [{**each, "content": as_text(each.get("content"), _LONGEST_TEXT)} for each in value]
    return list(json.loads(json.dumps(messages, default=str)))


def _reward(value: Any) -> float:
    if not (hasattr(value, "__float__") and math.isfinite(value)):
        raise BadCall(f"step gave {reprlib.repr(value)} as a reward, which must be a finite number")
    return float(value)


class Tool:
    """A typed function or method. Arguments are checked against its signature before it runs."""

    def __init__(self, function: Callable[..., Any], is_method: bool = False) -> None:
        import pydantic

        self._method = function if is_method else None
        function = types.MethodType(function, object()) if is_method else function
        self.name: str = getattr(function, "__name__", "")
        if not (self.name and function.__doc__) or inspect.isclass(function):
            raise InputError("a tool is a function with a docstring, which tells the model what it does")
        for p in inspect.signature(function).parameters.values():
            if p.annotation is p.empty or p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                raise InputError(
                    f"its parameter '{p.name}' must have a type hint, and take one value by name"
                )
        self._checked = pydantic.validate_call
        self._function = self._checked(function)
        self._refusal = pydantic.ValidationError
        self.about = {
            "name": self.name,
            "docstring": inspect.getdoc(function),
            "parameters": pydantic.TypeAdapter(cast(Any, function)).json_schema(),
        }

    def call(self, arguments: str, instance: Any = None, *, images: bool = False) -> tuple[str, bool]:
        """What the model is told, and whether the call failed. The arguments are a JSON object.

        In a run with `images`, a result in the form of a message's parts is no longer written as JSON.
        """
        function = self._checked(types.MethodType(self._method, instance)) if self._method else self._function
        try:
            result = _awaited(function(**json.loads(arguments)))
            if is_shown(result) and (images or has_pictures(result)):
                return as_text(result, _LONGEST_TEXT), False
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except self._refusal as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            return cleaned(shorten(f"Error: {'; '.join(faults)}")), True
        except Exception as error:
            return cleaned(shorten(f"Error: {type(error).__name__}: {error}")), True
        return as_text(text, _LONGEST_TEXT), False
