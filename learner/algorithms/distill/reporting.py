"""Distillation on the dashboard, in the results, and in `rollstream check`."""

from typing import Any

from common.config import Config
from common.excerpt import excerpt
from common.messages import Prompt

from ..reporting import Chart, CheckSection, Reporting

_SHOWN_CHARACTERS = 3000


def _check(config: Config, tokenizer: Any, prompts: list[Prompt]) -> CheckSection:
    lines = [
        f"{teacher.name}, whose vocabulary is the student's" if teacher.name else "the student itself"
        for teacher in config.all_teachers
    ]
    hints = ((p.origin, p.teaching.hinted) for p in prompts if p.teaching and p.teaching.hinted is not None)
    lines, text = list(dict.fromkeys(lines)), None
    if first := next(hints, None):
        text = tokenizer.decode(first[1].tolist(), clean_up_tokenization_spaces=False)
        lines.append(f"for {first[0]}, the teacher reads:")
        lines += [f"| {line}" for line in excerpt(text, _SHOWN_CHARACTERS).split("\n")]
    if config.rewards and not config.algorithm.needs.rewards:
        lines.append("rewards are only reported; an algorithm of rewards with this teacher trains on both")
    facts = {"teachers": [teacher.name for teacher in config.teachers.values()], "hinted_prompt": text}
    return CheckSection("Teachers", lines, facts, [])


_KL = {"distill/kl": "training", "eval/(.+)/distill/kl": r"\1"}
REPORTING = Reporting(
    objective="distill/kl",
    objective_title="KL to the teacher",
    minimises=True,
    held_out=["distill/kl"],
    charts=[Chart("Learning", "KL to the teacher", "Nats per token, on the student's samples.", _KL)],
    check=_check,
)
