"""Finding groups in `samples.jsonl`, newest first."""

import json
import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from common.logs import printable
from learner.storage.jsonl import lines_backwards, records, step_of
from rollstream.dashboard.totals import with_totals

Group = dict[str, Any]

_FILES = ("samples.jsonl", "samples.1.jsonl")
_SNIPPET = 160
_PAGE = 40


class Place(BaseModel):
    step: int
    task_id: str


class Filter(BaseModel):
    """A group passes if one and the same completion meets the conditions on reward and text."""

    first: int = 0
    last: int | None = None
    reward: str = ""
    """The reward that the bounds apply to. Without one, they apply to the advantage."""
    total: bool = False
    """Whether they apply to the total reward instead."""
    at_least: float = -math.inf
    at_most: float = math.inf
    text: str = ""
    limit: int = Field(_PAGE, ge=1, le=2000)

    def passing(self, group: Group) -> list[bool]:
        in_prompt = not self.text or self._is_in(_prompt_texts(group))
        unbounded = (self.at_least, self.at_most) == (-math.inf, math.inf)
        return [
            (unbounded or (value is not None and self.at_least <= value <= self.at_most))
            and (in_prompt or self._is_in(_completion_texts(group, index)))
            for index, value in enumerate(self._values(group))
        ]

    def _values(self, group: Group) -> Any:
        if self.total:
            return group["total_rewards"]
        if self.reward:
            return group["rewards"].get(self.reward, [None] * len(group["completions"]))
        return group["advantages"]

    def _is_in(self, values: Iterator[Any]) -> bool:
        """Search the values as the page shows them, so that whatever can be read there can be found."""
        wanted = self.text.casefold()
        return any(wanted in _shown(value).casefold() for value in values if value is not None)


def _prompt_texts(group: Group) -> Iterator[Any]:
    yield from (message["content"] for message in _messages(group))
    yield from (group["answer"], group.get("reference"))


def _completion_texts(group: Group, index: int) -> Iterator[Any]:
    yield group["completions"][index]
    extras = group.get("extras", {}).values()
    yield from (values[index] for values in extras if len(values) == len(group["completions"]))
    if "episodes" in group:
        episode = group["episodes"][index]
        yield from (episode["observation"], episode["error"], episode.get("final_reply"))
        for turn in episode["turns"]:
            yield turn["observation"]
            yield from (message["text"] for message in turn.get("told", []))
            yield from (each["action"] for each in turn.get("search", []))


def read_samples(folder: Path, first: int = 0, last: int | None = None) -> Iterator[Group]:
    for name in _FILES:
        for _, line in lines_backwards(folder / name):
            if (step := step_of(line)) is not None and (last is None or step <= last):
                if step < first:
                    return
                yield from records([line])


def list_groups(folder: Path, wanted: Filter, around: Place | None = None) -> dict[str, Any]:
    """The newest groups that pass; or those from `around` on, after a page of newer ones."""
    newer: deque[Group] = deque(maxlen=_PAGE + 1)
    older: list[Group] = []
    for group in with_totals(folder, read_samples(folder, wanted.first, wanted.last)):
        linked = around and (group["step"], group["task_id"]) == (around.step, around.task_id)
        if linked or any(wanted.passing(group)):
            reached = around is None or linked or older or group["step"] < around.step
            (older if reached else newer).append(group)
            if len(older) > wanted.limit:
                break
    return {
        "groups": list(map(_row, [*list(newer)[-_PAGE:], *older[: wanted.limit]])),
        "more": len(older) > wanted.limit,
        "newer": len(newer) > _PAGE,
    }


def _row(group: Group) -> dict[str, Any]:
    """A group's entry in the list. It leaves out the completions, which can be long."""
    scored = {name: [v for v in values if v is not None] for name, values in group["rewards"].items()}
    return {
        "step": group["step"],
        "task_id": group["task_id"],
        "prompt": [m for m in _messages(group) if m["role"] != "assistant"][-1]["content"][:_SNIPPET],
        "means": {name: sum(values) / len(values) if values else None for name, values in scored.items()},
        "advantages": group["advantages"],
    }


def one_group(folder: Path, step: int, task_id: str, wanted: Filter) -> Group | None:
    for group in with_totals(folder, read_samples(folder, step, step)):
        if group["task_id"] == task_id:
            extras = {name: list(map(_shown, values)) for name, values in group.get("extras", {}).items()}
            return group | {
                "prompt": _messages(group),
                "answer": None if group["answer"] is None else _shown(group["answer"]),
                "reference": _all_shown(group.get("reference")),
                "completions": list(map(_shown, group["completions"])),
                "extras": extras,
                "episodes": _all_shown(group.get("episodes")),
                "passing": wanted.passing(group),
            }
    return None


def _shown(value: Any) -> str:
    """A value as text, since a browser would round a long integer. Invisible characters are escaped."""
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _all_shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {_shown(key): _all_shown(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_all_shown, value))
    return _shown(value) if isinstance(value, str) else value


def _messages(group: Group) -> list[dict[str, str]]:
    if isinstance(prompt := group["prompt"], str):
        return [{"role": "prompt", "content": _shown(prompt)}]
    return [
        {"role": _shown(each.get("role")), "content": _shown(each.get("content") or each)} for each in prompt
    ]
