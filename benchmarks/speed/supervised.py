"""Supervised training against TRL's SFTTrainer with packing, in turns, on the same cores.

    python -m benchmarks.speed.supervised GSM8K.jsonl

Both sides train the same conversations for one epoch, in the same number of updates. The figure is the
conversations' tokens per second, over all steps but the first.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.speed.machine import describe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACK_TOKENS = 512


def write_conversations(source: Path, file: Path, count: int) -> None:
    rows = map(json.loads, source.read_text().splitlines()[:count])
    turns = ([("user", row["question"]), ("assistant", row["answer"])] for row in rows)
    chats = ({"messages": [{"role": role, "content": text} for role, text in each]} for each in turns)
    file.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def train_with_trl(file: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Its fastest settings on a CPU: no recomputation, the fused optimiser, and our allocator's setting."""
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from common.allocator import keep_freed_memory
    from common.config.model import ModelConfig
    from learner.policy.loading import choose_dtype

    steps = []

    class Record(TrainerCallback):
        def on_log(self, *_: Any, logs: Any, **__: Any) -> None:
            if "loss" in logs:
                steps.append((time.time(), time.process_time(), logs["num_tokens"]))

    keep_freed_memory()
    settings = {
        "output_dir": str(file.parent / "trl"),
        "packing": True,
        "max_length": PACK_TOKENS,
        "per_device_train_batch_size": 2,
        "assistant_only_loss": True,
        "num_train_epochs": 1,
        "optim": "adamw_torch_fused",
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": choose_dtype(ModelConfig(name=MODEL), torch.device("cpu")) == "bfloat16",
        "use_cpu": True,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | options
    rows = Dataset.from_list(list(map(json.loads, file.read_text().splitlines())))
    SFTTrainer(MODEL, SFTConfig(**settings), train_dataset=rows, callbacks=[Record()]).train()
    seconds, cpu_seconds, tokens = (last - first for first, last in zip(steps[0], steps[-1], strict=True))
    return {"steps": len(steps), "tokens": tokens, "seconds": seconds, "cpu_seconds": cpu_seconds}


def run_trl(file: Path, options: str) -> dict[str, Any]:
    command = [sys.executable, "-m", __spec__.name, str(file), "--peer", "--trl", options]
    return dict(json.loads(subprocess.check_output(command, text=True).splitlines()[-1]))


def run_ours(file: Path, folder: Path, examples: int) -> dict[str, Any]:
    from tokenizers import Tokenizer

    learner = {"groups_per_step": examples, "learning_rate": 2e-5}
    config = {"model": MODEL, "data": {"train": str(file), "shuffle": False}, "learner": learner}
    (path := folder.with_suffix(".json")).write_text(json.dumps(config | {"algorithm": {"name": "sft"}}))
    command = [sys.executable, "-m", "rollstream", "run", str(path), f"run.dir={folder}"]
    subprocess.run(command, check=True, capture_output=True)
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    rows = file.read_text().splitlines()
    assert lines[-1]["ledger/trained"] == len(rows), "a row was skipped"
    # Counted as TRL counts them, although a system prompt that examples share is computed once.
    tokenizer = Tokenizer.from_file(str(folder / "model" / "tokenizer.json"))
    chats = [json.loads(row)["messages"] for row in rows[examples:]]
    tokens = sum(len(tokenizer.encode(_rendered(folder / "model", chat)).ids) for chat in chats)
    computed = sum(line["perf/tokens"] for line in lines[1:])
    seconds = lines[-1]["time"] - lines[0]["time"]
    return {"steps": len(lines), "tokens": tokens, "computed_tokens": computed, "seconds": seconds}


def _rendered(model: Path, messages: list[dict[str, str]]) -> str:
    from jinja2 import Template

    return Template((model / "chat_template.jinja").read_text()).render(messages=messages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with a question and an answer, such as GSM8K's")
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--trl", default="{}", help="other settings of SFTConfig, as JSON")
    parser.add_argument("--peer", action="store_true", help="run TRL alone, on a file of conversations")
    arguments = parser.parse_args()
    if arguments.peer:
        print(json.dumps(train_with_trl(arguments.data, json.loads(arguments.trl))))
        return
    print(describe(), flush=True)
    rates: dict[str, list[float]] = {"TRL": [], "Rollstream": []}
    with tempfile.TemporaryDirectory(prefix="rollstream-sft-") as scratch:
        write_conversations(arguments.data, file := Path(scratch, "chats.jsonl"), arguments.rows)
        for number in range(arguments.rounds):
            theirs = run_trl(file, arguments.trl)
            ours = run_ours(file, Path(scratch, f"run-{number}"), -(-arguments.rows // theirs["steps"]))
            for side, found in zip(rates, (theirs, ours), strict=True):
                rates[side].append(found["tokens"] / found["seconds"])
                print(f"{side}: {rates[side][-1]:.0f} tokens a second, from {found}", flush=True)
    print(f"Rollstream / TRL: {median(rates['Rollstream']) / median(rates['TRL']):.2f}")


if __name__ == "__main__":
    main()
