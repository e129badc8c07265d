"""Each held-out prompt's pass rate, for `rollstream eval --pass-rates`."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from common.images.marks import with_tags
from common.messages import Prompt, Scored
from learner.algorithms.base import Algorithm
from learner.evaluation.scores import right_and_scored


def pass_rate_records(
    prompts: dict[str, list[Prompt]], groups: dict[str, list[Scored]], algorithm: Algorithm
) -> Iterator[dict[str, Any]]:
    """Set by set, in the order of the rows. A prompt that failed or has no score is listed with nulls."""
    by_prompt = {(name, _key(each.group.task.prompt)): each for name in prompts for each in groups[name]}
    for name, prompt in ((name, prompt) for name, rows in prompts.items() for prompt in rows):
        scored = by_prompt.get((name, _key(prompt)))
        right, count = right_and_scored(scored, algorithm.config) if scored else (0, 0)
        totals = [each for each in algorithm.total_rewards(scored) if each is not None] if scored else []
        yield {
            "set": name,
            "origin": prompt.origin,
            "pass_rate": right / count if count else None,
            "right": right,
            "scored": count,
            "reward": fmean(totals) if totals else None,
            "prompt": with_tags(prompt.content),
            "answer": prompt.answer,
        }


def _key(prompt: Prompt) -> tuple[str, bytes]:
    """Files in two folders may share a name, so an origin alone may stand for two rows."""
    return prompt.origin, prompt.identity(of_episode=True)
