"""Finding groups in `samples.jsonl`, newest first."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field

from common.logs import printable
from learner.lines import lines_backwards, records, step_of

Group = dict[str, Any]

_FILES = ("samples.jsonl", "samples.1.jsonl")
_SNIPPET = 160


class Filter(BaseModel):
    """A group passes if one and the same completion meets the conditions on reward and text."""

    first: int = 0
    last: int | None = None
    reward: str = ""
    """The reward that the bounds apply to. Without one, they apply to the advantage."""
    at_least: float = -math.inf
    at_most: float = math.inf
    text: str = ""
    limit: int = Field(40, ge=1, le=2000)

    def passing(self, group: Group) -> list[bool]:
        text, size = self.text.casefold(), len(group["completions"])
        in_prompt = text in _prompt_text(group).casefold()
        values = group["rewards"].get(self.reward, [None] * size) if self.reward else group["advantages"]
        unbounded = (self.at_least, self.at_most) == (-math.inf, math.inf)
        return [
            (unbounded or (value is not None and self.at_least <= value <= self.at_most))
            and (in_prompt or text in completion.casefold())
            for completion, value in zip(group["completions"], values, strict=False)
        ]


def read_samples(folder: Path, first: int = 0, last: int | None = None) -> Iterator[Group]:
    for name in _FILES:
        for _, line in lines_backwards(folder / name):
            if (step := step_of(line)) is not None and (last is None or step <= last):
                if step < first:
                    return
                yield from records([line])


def list_groups(folder: Path, wanted: Filter) -> dict[str, Any]:
    """Only what the list shows: completions can be long."""
    found: list[dict[str, Any]] = []
    for group in read_samples(folder, wanted.first, wanted.last):
        if any(wanted.passing(group)):
            if len(found) == wanted.limit:
                return {"groups": found, "more": True}
            scored = {name: [v for v in values if v is not None] for name, values in group["rewards"].items()}
            found.append(
                {
                    "step": group["step"],
                    "task_id": group["task_id"],
                    "prompt": _messages(group)[-1]["content"][:_SNIPPET],
                    "means": {name: fmean(values) if values else None for name, values in scored.items()},
                    "advantages": group["advantages"],
                }
            )
    return {"groups": found, "more": False}


def one_group(folder: Path, step: int, task_id: str, wanted: Filter) -> Group | None:
    for group in read_samples(folder, step, step):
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


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shown(value: Any) -> str:
    """As text, since a browser would round a long integer, and with nothing in it left invisible."""
    return printable(_plain(value))


def _all_shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {_shown(key): _all_shown(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_all_shown, value))
    return _shown(value) if isinstance(value, str) else value


def _prompt_text(group: Group) -> str:
    prompt = group["prompt"]
    return prompt if isinstance(prompt, str) else "\n".join(_plain(each.get("content")) for each in prompt)


def _messages(group: Group) -> list[dict[str, str]]:
    if isinstance(prompt := group["prompt"], str):
        return [{"role": "prompt", "content": _shown(prompt)}]
    return [
        {"role": _shown(each.get("role")), "content": _shown(each.get("content") or each)} for each in prompt
    ]
