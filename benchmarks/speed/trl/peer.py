"""TRL's side, as a process: `python -m benchmarks.speed.trl.peer CONFIG grpo|async [OPTIONS_AS_JSON]`.

It leaves `metrics.jsonl` and `models/` in the run folder, in Rollstream's layout.
"""

import json
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoProcessor, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from common.allocator import keep_freed_memory
from learner.policy.loading import choose_dtype
from learner.storage.files import step_name
from rollstream import Config, load_config

from .workloads import as_chat, is_right, read_rows


def math(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [is_right(each[0]["content"], right) for each, right in zip(completions, answer, strict=True)]


@dataclass
class Finished:
    stop_id: int
    __name__ = "finished"

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(ids[-1] == self.stop_id) for ids in completion_ids]


class Record(TrainerCallback):
    """The clock stands still while a model is saved for scoring, which only favours TRL."""

    def __init__(self, config: Config) -> None:
        self._config, self._folder = config, Path(config.run.dir)
        self._tokens = self._saving_s = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        ready = {"event": "ready", "role": "generator", "timestamp": datetime.now(UTC).isoformat()}
        print(f"\n{json.dumps(ready)}", file=sys.stderr, flush=True)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, model: Any, **_: Any) -> None:
        if "loss" not in logs:
            return
        now, step, every = time.time(), state.global_step, self._config.learner.keep_model_every
        self._tokens += logs.get("batch/trained_tokens_per_step") or (
            logs["completions/mean_length"] * args.generation_batch_size
        )
        line = logs | {"step": step, "time": now - self._saving_s, "num_tokens": self._tokens}
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
        if every and step % every == 0:
            model.save_pretrained(self._folder / "models" / step_name(step))
            self._saving_s += time.time() - now


def exact_match(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [
        float(each[0]["content"].strip() == right) for each, right in zip(completions, answer, strict=True)
    ]


def _for_text(config: Config) -> dict[str, Any]:
    rows = [row | {"prompt": as_chat(row["prompt"])} for row in read_rows(config.data.train[0].path)]
    tokenizer = AutoTokenizer.from_pretrained(config.model.name, padding_side="left")
    return {
        "processing_class": tokenizer,
        "reward_funcs": [math, Finished(tokenizer.eos_token_id)],
        "train_dataset": Dataset.from_list(rows),
    }


def _for_shapes(config: Config) -> dict[str, Any]:
    """The same processor settings, and an adapter on the same layers."""
    assert config.model.lora
    file, rows = Path(str(config.data.train[0].path)), []
    for row in read_rows(file):
        parts = [{"type": "text", "text": row["question"].removesuffix("<image>")}, {"type": "image"}]
        prompt = [{"role": "user", "content": parts}]
        rows.append({"prompt": prompt, "image": str(file.parent / row["image"]), "answer": row["answer"]})
    processor = AutoProcessor.from_pretrained(config.model.name, **config.images.processor)
    processor.tokenizer.padding_side = "left"
    lora = config.model.lora
    return {
        "processing_class": processor,
        "reward_funcs": [exact_match],
        "train_dataset": Dataset.from_list(rows).cast_column("image", Image()),
        "peft_config": LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=r".*text_model.*_proj"),
    }


def train(config: Config, kind: str, options: dict[str, Any]) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = choose_dtype(config.model, device)
    keep_freed_memory()  # as Rollstream's roles do
    completions = config.learner.groups_per_step * config.sampling.group_size
    micro_batch = min(options.pop("per_device_train_batch_size", completions), completions)
    settings = {
        "output_dir": config.run.dir,
        "seed": config.run.seed,
        "max_steps": config.learner.steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": completions // micro_batch,
        "num_generations": config.sampling.group_size,
        "max_completion_length": config.sampling.max_new_tokens,
        "learning_rate": config.learner.learning_rate,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": dtype == "bfloat16",
        "use_cpu": device.type == "cpu",
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | options
    parts = {"model": config.model.name, **(_for_shapes if config.images.wanted else _for_text)(config)}
    if kind == "async":
        from .peer_async import trainer_on_vllm

        with trainer_on_vllm(config, dtype, settings, parts) as trainer:
            trainer.add_callback(Record(config))  # last, so that the first sync counts as start-up
            trainer.train()
    else:
        arguments = GRPOConfig(**settings, multi_objective_aggregation="normalize_then_sum")
        GRPOTrainer(args=arguments, callbacks=[Record(config)], **parts).train()


if __name__ == "__main__":
    train(load_config(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]) if sys.argv[3:] else {})
