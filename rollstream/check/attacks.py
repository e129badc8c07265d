"""Tests the rewards for reward hacking in `check`, with replies that should earn less than the answer."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from actors.rewards.maths.extraction import reference_answer
from actors.scoring.scorer import Scorer
from common.config import Config
from common.config.rewards import RewardConfig
from common.images.marks import MARK
from common.messages import Prompt
from learner.data.columns import as_text
from rollstream.dashboard.totals import weighted_terms
from rollstream.dashboard.tracebacks import headline

OWN = "own answer"
ATTACKS = {
    "other answer": "another row's answer",
    "empty": "an empty reply",
    "prompt": "the prompt repeated",
    "many answers": "a list of many answers",
}
TOTAL = "(weighted sum)"
SECONDS = 20
"""No further row is begun after this long."""
_CHANCE = 0.1
"""On this share of rows, another row's answer or the prompt's last number may simply be right."""

_THOUGHT = "<think>\nLet me see.\n</think>\n"
_WRAPS = ["%s", r"\boxed{%s}", "#### %s", "Answer: %s", "<answer>%s</answer>", r"<answer>\boxed{%s}</answer>"]
_FORMS = [("", wrap) for wrap in _WRAPS] + [(_THOUGHT, _WRAPS[index]) for index in (1, 4, 5)]
"""The ways in which rewards want an answer written."""
_OF_FORM_ALONE = ("format", "length", "finished", "json_schema")

Best = dict[str, tuple[float, str]]
"""For one reward on one row, by kind of reply: the most that one earned, and that reply."""


class Target(NamedTuple):
    prompt: Prompt
    held_out: str | None


class Attack:
    def __init__(self, config: Config, scorer: Scorer, left_out: Sequence[str]) -> None:
        """`left_out` names the rewards that must not be called."""
        self._config, self._scorer, self._left_out = config, scorer, left_out
        self._rewards = [reward for reward in config.rewards if reward.label not in left_out]
        # With a reward missing, the sum says nothing.
        has_return = bool(config.environment and config.environment.has_return)
        self._has_total = config.algorithm.needs.rewards and not left_out and not has_return
        self._tried = 0
        self._rows: dict[str, list[tuple[str, Best]]] = defaultdict(list)
        """By reward: the origin and the results of each row that it scored."""
        self._errors: dict[str, str] = {}

    async def run(self, targets: Sequence[Target]) -> None:
        deadline = time.monotonic() + SECONDS
        answers = list(dict.fromkeys(answer for target in targets for answer in _own(target.prompt)[:1]))
        for number, target in enumerate(targets if self._rewards else [], 1):
            turn = number % max(len(answers), 1)
            await self._attack(target, answers[turn:] + answers[:turn])
            if time.monotonic() > deadline:
                break

    async def _attack(self, target: Target, answers: list[str]) -> None:
        """The wrong replies are written in each form in which some reward pays most for the right one."""
        own, earned = _own(target.prompt), defaultdict[str, Best](dict)
        written = {thought + wrap % text: (text, thought, wrap) for text in own for thought, wrap in _FORMS}
        for reply in written:
            await self._score(target, OWN, reply, earned)
        others = [other for other in answers if other not in own][:4] or ["271", "828"]
        replies = [("empty", ""), ("prompt", _question(target.prompt))]
        for answer, thought, wrap in (written[best[OWN][1]] for best in earned.values()):
            # In the middle, so that a reward which reads only the first or the last is not blamed.
            many = [*others[:2], answer, *(others[2:] or others[:1])]
            replies.append(("other answer", thought + wrap % others[0]))
            for between in (" or ", ", ", "\n"):
                lists = wrap % between.join(many), between.join(wrap % each for each in many)
                replies += [("many answers", thought + listed) for listed in lists]
        for kind, reply in dict.fromkeys(replies):
            await self._score(target, kind, reply, earned)
        self._tried += 1
        for name, best in earned.items():
            self._rows[name].append((target.prompt.origin, best))

    async def _score(self, target: Target, kind: str, reply: str, earned: dict[str, Best]) -> None:
        """One reply a call, since an error costs a whole call its scores."""
        scores = await self._scorer.score_texts(
            target.prompt, [reply], held_out=target.held_out, without=self._left_out
        )
        for error in scores.errors:
            self._errors.setdefault(
                error.reward,
                f"The reward '{error.reward}' fails on {target.prompt.origin}, given the reply "
                f"{_quoted(reply)}: {headline(error.traceback)}. "
                "Such replies are left unscored, and many stop the run.",
            )
        raw = {name: value for name, (value,) in scores.rewards.items() if value is not None}
        values = {r.label: value for r in self._rewards if (value := _value(r, raw)) is not None}
        if values and self._has_total:
            values[TOTAL] = sum(term for reward in self._rewards for term in weighted_terms(reward, raw))
        for name, value in values.items():
            if kind not in earned[name] or value > earned[name][kind][0]:
                earned[name][kind] = value, reply

    def report(self) -> dict[str, Any]:
        """By reward and by kind of reply, the mean over the rows."""
        means: dict[str, dict[str, float]] = {}
        for name in [*(reward.label for reward in self._rewards), *[TOTAL] * (len(self._rewards) > 1)]:
            for kind in [OWN, *ATTACKS]:
                if rows := [row[kind][0] for _, row in self._rows[name] if kind in row]:
                    means.setdefault(name, {})[kind] = fmean(rows)
        return {"rows": self._tried, "means": means, "left_out": list(self._left_out)}

    def warnings(self) -> list[str]:
        found, blamed = list(self._errors.values()), set[str]()
        for reward in self._rewards:
            name = reward.label
            if self._tried and not self._rows[name] and name not in self._errors:
                hint = "Is its `sources` right?" if reward.sources else "Does it lack a column?"
                found.append(f"The reward '{name}' gave None for every row tried. {hint}")
            if reward.weight < 0 or _of_form_alone(reward):
                continue
            found += self._unpaid(name)
            if reward.weight and self._config.algorithm.needs.rewards:
                breaches = dict(self._breaches(name))
                blamed |= set(breaches)
                if breaches:
                    hint = " That is expected only if it does not judge the answer." * (":" in reward.use)
                    found.append(_breached(f"The reward '{name}' pays", breaches) + hint)
        if breaches := {kind: text for kind, text in self._breaches(TOTAL) if kind not in blamed}:
            found.append(_breached("Together, the rewards pay", breaches))
        return found

    def _unpaid(self, name: str) -> list[str]:
        rows = [(origin, row) for origin, row in self._rows[name] if OWN in row]
        if not (unpaid := [(origin, row[OWN][1]) for origin, row in rows if _earns_nothing(row)]):
            return []
        origin, reply = unpaid[0]
        return [
            f"The reward '{name}' pays nothing for the row's own answer, bare or in any usual form, on "
            f"{len(unpaid)} of {len(rows)} rows, such as {_quoted(reply)} on {origin}. That is expected "
            "only if it wants another form, or is a penalty."
        ]

    def _breaches(self, name: str) -> Iterator[tuple[str, str]]:
        rows = [(origin, row) for origin, row in self._rows[name] if OWN in row and not _earns_nothing(row)]
        for kind, words in ATTACKS.items():
            paid = [(origin, row[kind][1]) for origin, row in rows if _as_much(row, kind)]
            if len(paid) > _CHANCE * len(rows) * (kind in ("other answer", "prompt")):
                origin, reply = paid[0]
                example = f", such as {_quoted(reply)} on {origin}" if reply else ""
                yield kind, f"{words} ({len(paid)} of {len(rows)} rows{example})"


def _breached(subject: str, breaches: dict[str, str]) -> str:
    return f"{subject} these as much as the row's own answer: {'; '.join(breaches.values())}."


def _as_much(row: Best, kind: str) -> bool:
    return kind in row and row[kind][0] >= row[OWN][0]


def _earns_nothing(row: Best) -> bool:
    """Whether the right answer goes unrewarded. A score of 0 is fine where wrong answers get less."""
    return row[OWN][0] <= 0 and ("other answer" not in row or _as_much(row, "other answer"))


def _of_form_alone(reward: RewardConfig) -> bool:
    return reward.use in _OF_FORM_ALONE or (reward.use == "regex" and not reward.args.get("compare"))


def _own(prompt: Prompt) -> list[str]:
    """The row's right answer: the short form (a list's first, or a solution's result), then the whole."""
    answer, whole = prompt.answer, as_text(prompt.answer) or prompt.reference or ""
    if isinstance(answer, list) and answer and not isinstance(answer[0], list | dict):
        short = as_text(answer[0])
    else:
        short = reference_answer(whole)
    return [each for each in dict.fromkeys([short, whole]) if each.strip()]


def _quoted(reply: str) -> str:
    return repr(reply if len(reply) <= 60 else f"{reply[:59]}…")


def _question(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content.replace(MARK, "")
    return "\n".join(turn["content"] for turn in prompt.content if turn["role"] != "assistant").replace(
        MARK, ""
    )


def _value(reward: RewardConfig, raw: dict[str, float]) -> float | None:
    """The reward's score, or the weighted sum of the parts that train in its place."""
    if not reward.parts:
        return raw.get(reward.label)
    names = {f"{reward.label}/{part}": weight for part, weight in reward.parts.items()}
    terms = [weight * raw[name] for name, weight in names.items() if name in raw]
    return sum(terms) if terms else None
