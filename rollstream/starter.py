"""`rollstream init`: the arithmetic quick start, as a project to make one's own."""

import json
import random
import shlex
from pathlib import Path

from common.errors import InputError
from common.logs import printable

LARGEST = 20
HELD_OUT = 100

CONFIG = """\
# Teach a small model to add and subtract:  rollstream run config.yaml
# Paths are relative to this file. Any setting can follow on the command line, as in learner.steps=10.
run:
  dir: runs/arithmetic

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder

data:
  train: train.jsonl
  eval: test.jsonl  # held out, and scored before and after training
  prompt_column: prompt
  answer_column: answer

rewards:
  - use: math  # the answer is right
  - use: my_rewards.py:brief

sampling:
  group_size: 8
  max_new_tokens: 24

algorithm:
  name: gdpo  # normalises each reward by itself, so that neither drowns the other

learner:
  steps: 40
  groups_per_step: 4
  learning_rate: 1.0e-5
  checkpoint_every: 20

generator:
  engine: auto  # vLLM where it is installed, otherwise transformers
"""

REWARDS = '''\
"""Your reward functions. List each under `rewards` in config.yaml, then try it with `rollstream check`."""


def brief(completion_ids, **columns):
    """1 for a completion of under 24 tokens, and 0 for one that rambles on.

    A reward function takes the lists that it names, with one item per completion: `prompts`, `completions`,
    `completion_ids`, and every other column of the data, such as `answer`. It returns one number per
    completion, or None where it does not apply.
    """
    return [float(len(ids) < 24) for ids in completion_ids]
'''


def arithmetic_files() -> dict[str, str]:
    """The text of the training and held-out files, by name. They share no problem, in either order."""
    chance = random.Random(0)
    problems = [(a, sign, b) for a in range(LARGEST + 1) for b in range(a + 1) for sign in "+-"]
    chance.shuffle(problems)
    held_out = [chance.choice(_wordings(*problem)) for problem in problems[:HELD_OUT]]
    train = [row for problem in problems[HELD_OUT:] for row in _wordings(*problem)]
    chance.shuffle(train)
    return {"train.jsonl": "".join(train), "test.jsonl": "".join(held_out)}


def _wordings(a: int, sign: str, b: int) -> list[str]:
    answer = str(a + b if sign == "+" else a - b)
    orders = [(a, b), (b, a)] if sign == "+" and a != b else [(a, b)]
    return [json.dumps({"prompt": f"What is {x} {sign} {y}?", "answer": answer}) + "\n" for x, y in orders]


def init(folder: Path) -> None:
    """Write the project into a new or empty folder. Hidden files, such as `.git`, may be there."""
    files = {"config.yaml": CONFIG, "my_rewards.py": REWARDS, **arithmetic_files()}
    try:
        if folder.is_file():
            raise InputError(f"{folder} is a file. Name a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if held := sorted(path.name for path in folder.iterdir() if not path.name.startswith(".")):
            raise InputError(
                f"{folder.absolute()} already holds {held[0]}. Name a new or empty folder, "
                "as in `rollstream init my-project`."
            )
        for name, text in files.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
    config = shlex.quote(str(folder / "config.yaml"))
    print(
        printable(f"Wrote {', '.join(files)}.\nNext: rollstream check {config}, then rollstream run {config}")
    )
