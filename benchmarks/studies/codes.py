"""A task in which four prompts in five are always or never solved. The reward is 1 for the exact answer.

A prompt is a letter and four digits, as in `b4071=`, and the answer is four digits.

- `a`, two in five: copy the digits. The model has been taught this.
- `b`, one in five: replace each digit by a table of its place. For each of the 40 entries the model has been
  taught the right digit with a chance between 0.4 and 0.9, and otherwise one wrong digit.
- `c`, two in five: the answer is random.
"""

import json
import random
import string
from pathlib import Path
from typing import TYPE_CHECKING

from .digits import reward
from .harness import Settings

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

Rows = list[dict[str, str]]

_PLACES, _KINDS, _HELD_OUT = 4, "aabcc", 1000
_dice = random.Random(0)
_TABLES = [
    {digit: (*_dice.sample(string.digits, 2), _dice.uniform(0.4, 0.9)) for digit in string.digits}
    for _ in range(_PLACES)
]
"""By place and digit: the right digit, the wrong one, and the chance of the right one."""
_NUMBERS = [f"{number:04d}" for number in _dice.sample(range(10**_PLACES), 10**_PLACES)]


def _reply(kind: str, number: str, dice: random.Random, right: bool) -> str:
    if kind == "b":
        entries = [table[digit] for table, digit in zip(_TABLES, number, strict=True)]
        return "".join(good if right or dice.random() < chance else bad for good, bad, chance in entries)
    return number if kind == "a" else "".join(dice.choices(string.digits, k=_PLACES))


def _rows(numbers: list[str]) -> Rows:
    dice, kinds = random.Random(numbers[0]), _KINDS * (len(numbers) // len(_KINDS))
    pairs = zip(kinds, numbers, strict=True)
    return [{"prompt": f"{kind}{n}=", "answer": _reply(kind, n, dice, right=True)} for kind, n in pairs]


def held_out_rows() -> Rows:
    return _rows(_NUMBERS[:_HELD_OUT])


def training_rows(count: int) -> Rows:
    return _rows(_NUMBERS[_HELD_OUT:][:count])


def code_task(results: Path, rows: int) -> Settings:
    """The settings that all runs share."""
    folder = results / "code-task"
    folder.mkdir(exist_ok=True)
    train, model = folder / f"train-{rows}.jsonl", folder / "model"
    train.write_text("".join(json.dumps(row) + "\n" for row in training_rows(rows)))
    if not model.exists():
        _teach(model)
    return {
        "run": {"samples_per_step": 0},
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": str(train)},
        "sampling": {"group_size": 8, "max_new_tokens": _PLACES + 1},
        "rewards": [reward("exact")],
        "algorithm": {"max_staleness": 1},
        "learner": {"groups_per_step": 8},
    }


def solutions(model: Path, rows: Rows) -> "Tensor":
    """The tokens of each row's prompt and right reply."""
    # Imported here, because every forked role imports the study's module again.
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [row["prompt"] + row["answer"] for row in rows]
    return torch.tensor([[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts).input_ids])


def pass_rates(model: "PreTrainedModel", ids: "Tensor") -> "Tensor":
    """Each row's exact chance of being solved at temperature 1: the probability of its right reply."""
    import torch

    with torch.no_grad():
        return _logps(model, ids).exp()


def _logps(model: "PreTrainedModel", ids: "Tensor") -> "Tensor":
    logps: Tensor = model(ids[:, :-1], logits_to_keep=_PLACES + 1).logits.log_softmax(-1)
    return logps.gather(-1, ids[:, -_PLACES - 1 :, None]).sum((1, 2))


def _teach(folder: Path, steps: int = 1000) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    from tests.support.models import make_tiny_model

    draft = make_tiny_model(folder.with_suffix(".draft"), chat=False, alphabet=f"{string.digits}abc=")
    model, dice = AutoModelForCausalLM.from_pretrained(draft), random.Random(0)
    pairs = zip(
        dice.choices("abbc", k=32 * steps), dice.choices(_NUMBERS[_HELD_OUT:], k=32 * steps), strict=True
    )
    rows = [{"prompt": f"{kind}{n}=", "answer": _reply(kind, n, dice, right=False)} for kind, n in pairs]
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    # Without the higher weight, the noise in the other replies leaves a mistake in one copy of fifty.
    weights = torch.tensor([10.0 if row["prompt"][0] == "a" else 1.0 for row in rows])
    for ids, weight in zip(solutions(draft, rows).split(32), weights.split(32), strict=True):
        (-weight * _logps(model, ids)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(draft)
    draft.rename(folder)
