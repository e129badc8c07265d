"""The jobs that both sides run. Each is a Rollstream config, from which TRL's side takes its settings too."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from actors.rewards import make
from actors.scoring.sample import Sample
from benchmarks.quick_start import QUICK_START
from rollstream import Config, load_config

_FEW_SHOT_TOKENS = 400
_MATH = make("math", {})
_MATH.load()  # before any clock starts


def read_rows(path: Path | str | None) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(str(path)).read_text().splitlines()]


def quick_start(*overrides: str) -> Config:
    return load_config(QUICK_START, "data.eval={}", *overrides)


def gsm8k(file: Path, folder: Path, *overrides: str) -> Config:
    """Each question follows worked examples of its own, so that only a group's completions share a prompt."""
    tokenizer = AutoTokenizer.from_pretrained(quick_start().model.name)
    rows, prompts = iter(read_rows(file)), []
    for row in rows:
        prompt = f"Question: {row['question']}\nAnswer:"
        while (length := len(chat_ids(tokenizer, prompt))) < _FEW_SHOT_TOKENS - 40 and (
            shot := next(rows, None)
        ):
            prompt = f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n{prompt}"
        if abs(length - _FEW_SHOT_TOKENS) <= 40:
            prompts.append({"prompt": prompt, "answer": row["answer"].rpartition("####")[2].strip()})
    data = folder / "few_shot.jsonl"
    data.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
    sizes = ("sampling.max_new_tokens=64", "learner.groups_per_step=2", "learner.learning_rate=1e-6")
    return quick_start(f"data.train={data}", *sizes, *overrides)


def as_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def chat_ids(tokenizer: Any, prompt: str) -> list[int]:
    return list(tokenizer.apply_chat_template(as_chat(prompt), add_generation_prompt=True)["input_ids"])


def is_right(text: str, answer: str) -> float:
    return float(bool(_MATH.score(Sample(text, answer=answer))))
