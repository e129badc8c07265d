"""Finds the assistant's text in a conversation, under a chat template that does not mark it.

Each turn is trained after the text that the model would be prompted with at that point. Turns share one
passage while each prompt continues the text before it. A template that rewrites earlier turns, such as one
that drops their reasoning, makes a new passage begin.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from learner.data.prompts import Messages, Unusable

Render = Callable[[Messages, bool], str]
"""Applies the chat template, with or without the generation prompt."""

_MARK = "7c1e5b0d9a3f"
"""The text of a stand-in message."""
_OPENS_THINKING = re.compile(r"(<think>|\[THINK\])\s*\Z")
_ENDS_THINKING = re.compile(r"</think>|\[/THINK\]")
_REASONING = ("reasoning_content", "reasoning", "thinking")


class Passage(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """Where each trained reply starts and ends, in characters."""


def passages(
    messages: Messages, trained: Iterable[int], render: Render, stops: Sequence[str]
) -> list[Passage]:
    """`trained` has the places of the assistant turns to train, and `stops` the tokens that end a reply."""
    found: list[Passage] = []
    for place in trained:
        text, start = _turn(messages[:place], messages[place], render)
        _check_calls(messages[place], text[start:])
        text = _with_stop(text, start, messages[: place + 2], place, render, stops)
        earlier = _continued(found[-1], text[:start], stops) if found else []
        found[len(found) - bool(earlier) :] = [Passage(text, [*earlier, (start, len(text))])]
    return found


def _turn(history: Messages, reply: dict[str, Any], render: Render) -> tuple[str, int]:
    """The text through this reply, and where the reply starts."""
    prompt, whole, content = render(history, True), render([*history, reply], False), reply["content"]
    if _ENDS_THINKING.search(content) and not _ENDS_THINKING.search(whole, _shared(prompt, whole)):
        # DeepSeek-R1's template drops the reasoning of the last turn too, which is what is to be learned.
        whole = render([*history, reply | {"content": _MARK}], False).replace(_MARK, content, 1)
    if whole.startswith(prompt):
        return whole, len(prompt)

    # The template writes a finished turn differently from its generation prompt. A stand-in shows where.
    header, found, _ = render([*history, {"role": "assistant", "content": _MARK}], False).partition(_MARK)
    start = _shared(header, whole)
    if not found or (history[-1]["content"].strip() in prompt) > (
        history[-1]["content"].strip() in whole[:start]
    ):
        raise Unusable("template_error", "the chat template does not show where an assistant turn begins")
    written = whole[start:]
    if opening := _OPENS_THINKING.search(prompt):
        written = written.removeprefix(opening[1]).lstrip("\n")
        follows_prompt = bool(_ENDS_THINKING.search(written))
    else:
        follows_prompt = not (_ENDS_THINKING.search(content) or any(map(reply.get, _REASONING)))
    return (prompt + written, len(prompt)) if follows_prompt and start == len(header) else (whole, start)


def _shared(first: str, second: str) -> int:
    """The length of their common beginning, without half of a tag such as `</think>`."""
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    common = first[: len(second) if first.startswith(second) else next(differences, len(first))]
    half = re.search(r"(<[^<>\s]*|\[[/A-Z_]*)\Z", common[-100:])
    return len(common) - (len(half[0]) if half else 0)


def _check_calls(reply: dict[str, Any], written: str) -> None:
    for call in reply.get("tool_calls", ()):
        if str(call.get("function", call).get("name", "")) not in written:
            raise Unusable(
                "template_error",
                "the chat template leaves a tool call out; name another in model.chat_template",
            )


def _with_stop(
    text: str, start: int, messages: Messages, place: int, render: Render, stops: Sequence[str]
) -> str:
    """The text, ending in a stop token and at most some white space."""
    if ends := [text.rindex(stop) + len(stop) for stop in stops if stop in text[start:]]:
        return text[: max(ends)] if text[max(ends) :].strip() else text  # some always open another turn
    # GLM ends a reply with the token that opens the next message. Without it, the model would never stop.
    role = "tool" if messages[place].get("tool_calls") else "user"
    asked, following = messages[: place + 1], messages[place + 1 :] or [{"role": role, "content": _MARK}]
    try:
        longer = render([*asked, following[0] | {"content": _MARK}], False).rpartition(_MARK)[0]
    except Unusable:
        longer = ""
    last = max(stops, key=longer.rfind)
    opens_next = last in longer and longer.count(last) > text.count(last)
    return text + (last if opens_next else stops[0])


def _continued(passage: Passage, prompt: str, stops: Sequence[str]) -> list[tuple[int, int]]:
    """The passage's spans if the next prompt continues it, and otherwise none."""
    if prompt.startswith(passage.text):
        return passage.spans
    # Some templates close the whole conversation with another token, which no later prompt has.
    *earlier, (start, _) = passage.spans
    end = min(passage.text.index(stop, start) + len(stop) for stop in stops if stop in passage.text[start:])
    rest = passage.text[end:]
    for stop in stops:
        rest = rest.replace(stop, "")
    return [*earlier, (start, end)] if prompt.startswith(passage.text[:end]) and not rest.strip() else []
