"""Two tasks in which four prompts in five are always or never solved.

A prompt is a letter and four digits, as in `b4071=`, and the reply is four digits. Two in five begin with `a`
and ask for a copy, which the model has been taught. Two in five begin with `c`, and their answers cannot be
known. Those with `b` can be learned:

- `shift`: raise each digit by 1. As in `digits.py`, the model has been taught to shift each by one of four
  amounts at random, and the reward is the share of right digits.
- `tables`: replace each digit by a table of its place. For each of the 40 entries the model has been taught
  the right digit with a chance from 0.4 to 0.9, and otherwise one wrong digit. Only the whole answer is paid.
"""

import json
import random
import string
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .digits import reward
from .harness import Settings

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

Name = Literal["shift", "tables"]
Rows = list[dict[str, str]]

_PLACES, _KINDS, _HELD_OUT = 4, "aabcc", 1000
_dice = random.Random(0)
_TABLES = [
    {digit: (*_dice.sample(string.digits, 2), _dice.uniform(0.4, 0.9)) for digit in string.digits}
    for _ in range(_PLACES)
]
"""By place and digit: the right digit, the wrong one, and the chance of the right one."""
_NUMBERS = [f"{number:04d}" for number in _dice.sample(range(10**_PLACES), 10**_PLACES)]


def _row(name: Name, kind: str, number: str, dice: random.Random, right: bool = True) -> dict[str, str]:
    """With the right answer, or with a reply that the model is taught."""
    if kind == "a":
        reply = number
    elif kind == "c":  # a guess of digits would earn a share of the reward of `shift`
        reply = "".join(dice.choices("xyz" if right and name == "shift" else string.digits, k=_PLACES))
    elif name == "shift":
        reply = "".join(str((int(n) + (1 if right else dice.choice((-1, 0, 1, 2)))) % 10) for n in number)
    else:
        entries = [table[digit] for table, digit in zip(_TABLES, number, strict=True)]
        reply = "".join(good if right or dice.random() < chance else bad for good, bad, chance in entries)
    return {"prompt": f"{kind}{number}=", "answer": reply}


def _rows(name: Name, numbers: list[str]) -> Rows:
    dice, kinds = random.Random(numbers[0]), _KINDS * (len(numbers) // len(_KINDS))
    return [_row(name, *pair, dice) for pair in zip(kinds, numbers, strict=True)]


def held_out_rows(name: Name) -> Rows:
    return _rows(name, _NUMBERS[:_HELD_OUT])


def training_rows(name: Name, count: int) -> Rows:
    return _rows(name, _NUMBERS[_HELD_OUT:][:count])


def code_task(results: Path, name: Name, rows: int) -> Settings:
    """The settings that all runs share."""
    folder = results / f"code-task-{name}"
    folder.mkdir(exist_ok=True)
    train, model = folder / f"train-{rows}.jsonl", folder / "model"
    train.write_text("".join(json.dumps(row) + "\n" for row in training_rows(name, rows)))
    if not model.exists():
        _teach(model, name)
    return {
        "run": {"samples_per_step": 0},
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": str(train)},
        "sampling": {"group_size": 8, "max_new_tokens": _PLACES + 1},
        "rewards": [reward("chain_digits" if name == "shift" else "exact")],
        "algorithm": {"max_staleness": 1},
    }


def solutions(model: Path, rows: Rows) -> "Tensor":
    """The tokens of each row's prompt and answer. A letter that the model cannot write becomes `<s>`."""
    # Imported here, because every forked role imports the study's module again.
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids, start, end = tokenizer.get_vocab(), tokenizer.bos_token_id, tokenizer.eos_token_id
    texts = [row["prompt"] + row["answer"] for row in rows]
    return torch.tensor([[start, *(ids.get(letter, start) for letter in text), end] for text in texts])


def expected_rewards(name: Name, model: "PreTrainedModel", ids: "Tensor") -> "Tensor":
    """Of each row, at temperature 1.

    For `tables` it is exact: the probability of the one right reply. For `shift` it is the mean probability
    of the right digit along a sampled reply, which is unbiased and has little noise.
    """
    import torch

    with torch.no_grad():
        if name == "tables":
            return _logps(model, ids).exp()
        dice, newest, cache = torch.Generator().manual_seed(0), ids[:, : -_PLACES - 1], None
        total, writing = torch.zeros(len(ids)), torch.ones(len(ids))
        for right in ids[:, -_PLACES - 1 : -1].T:
            output = model(newest, past_key_values=cache, logits_to_keep=1)
            cache, chances = output.past_key_values, output.logits[:, -1].softmax(-1)
            total += writing * chances[range(len(ids)), right] * (right != ids[:, 0])
            newest = torch.multinomial(chances, 1, generator=dice)
            writing *= newest[:, 0] != ids[:, -1]
        return total / _PLACES


def _logps(model: "PreTrainedModel", ids: "Tensor") -> "Tensor":
    logps: Tensor = model(ids[:, :-1], logits_to_keep=_PLACES + 1).logits.log_softmax(-1)
    return logps.gather(-1, ids[:, -_PLACES - 1 :, None]).sum((1, 2))


def _teach(folder: Path, name: Name, steps: int = 1000) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    from tests.support.models import make_tiny_model

    draft = make_tiny_model(folder.with_suffix(".draft"), chat=False, alphabet=f"{string.digits}abc=")
    model, dice = AutoModelForCausalLM.from_pretrained(draft), random.Random(0)
    kinds, numbers = (dice.choices(each, k=32 * steps) for each in ("abbc", _NUMBERS[_HELD_OUT:]))
    rows = [_row(name, *pair, dice, right=False) for pair in zip(kinds, numbers, strict=True)]
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    # Without the higher weight, the noise in the other replies leaves a mistake in one copy of fifty.
    weights = torch.tensor([10.0 if kind == "a" else 1.0 for kind in kinds])
    for ids, weight in zip(solutions(draft, rows).split(32), weights.split(32), strict=True):
        (-weight * _logps(model, ids)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(draft)
    draft.rename(folder)
