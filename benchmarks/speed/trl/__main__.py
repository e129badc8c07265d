"""Rollstream against TRL on the same cores. See benchmarks/speed/README.md."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.images.shapes import shapes
from rollstream import Config, load_config

from ..machine import describe
from .accuracy import accuracy, reaching
from .sides import run_ours, run_trl
from .workloads import gsm8k, quick_start

_STEPS = {"quick-start": 12, "learning": 6, "gsm8k": 3, "async": 8, "shapes": 6}
_TRL_OPTIONS = {
    "quick-start": {"per_device_train_batch_size": 16},
    "learning": {"per_device_train_batch_size": 16},
    "shapes": {"per_device_train_batch_size": 16},
    "gsm8k": {"per_device_train_batch_size": 2},
    "async": {"per_device_train_batch_size": 32, "max_inflight_tasks": 32},
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("job", choices=_STEPS, help="`async` is the quick start, with vLLM on both sides")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, for both sides")
    parser.add_argument("--data", type=Path, help="GSM8K's training set as JSON Lines")
    parser.add_argument("--rounds", type=int, help="each has a seed of its own (3, or 5 for `learning`)")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="more of TRL's options")
    arguments = parser.parse_intermixed_args()
    if arguments.job == "gsm8k" and not (arguments.data and arguments.data.is_file()):
        parser.error("gsm8k needs --data FILE")
    return arguments


def _config(arguments: argparse.Namespace, folder: Path) -> Config:
    steps = f"learner.steps={_STEPS[arguments.job]}"
    if arguments.job == "gsm8k":
        return gsm8k(arguments.data, folder, steps, "generator.engine=transformers", *arguments.overrides)
    if arguments.job == "shapes":  # fewer steps than an epoch has, so that no image's features are cached
        return shapes(folder, steps, "data.eval={}", *arguments.overrides)
    if arguments.job == "async":  # that trainer has no GDPO
        return quick_start(steps, "generator.engine=vllm", "algorithm.name=grpo", *arguments.overrides)
    return quick_start(steps, "generator.engine=transformers", *arguments.overrides)


def _ratios(ratios: list[float]) -> str:
    return f"{', '.join(f'{ratio:.2f}' for ratio in ratios)}; median {median(ratios):.2f}"


def _throughput(configs: list[Config], folder: Path, kind: str, options: dict[str, Any]) -> None:
    rates, steps = [], []
    for seed, config in enumerate(configs):
        ours = run_ours(config, folder / f"rollstream-{seed}")
        theirs = run_trl(config, folder / f"trl-{seed}", kind, options)
        for run in (ours, theirs):
            print(run, flush=True)
            run.delete_models()
        rates.append((ours.tokens / ours.total_s) / (theirs.tokens / theirs.total_s))
        steps.append(theirs.total_s / ours.total_s)
    print(f"Trained tokens per second, Rollstream over TRL: {_ratios(rates)}")
    print(f"Steps per second, Rollstream over TRL: {_ratios(steps)}")


def _learning(configs: list[Config], folder: Path, options: dict[str, Any]) -> None:
    """TRL takes the job's steps. Rollstream has half as many again to reach TRL's median accuracy."""
    steps, pairs = configs[0].learner.steps or 0, []
    for seed, config in enumerate(configs):
        longer = load_config(config, f"learner.steps={steps * 3 // 2}", "learner.keep_model_every=1")
        ours = run_ours(longer, folder / f"rollstream-{seed}")
        once = load_config(config, f"learner.keep_model_every={steps}")
        pairs.append((ours, run_trl(once, folder / f"trl-{seed}", "grpo", options)))
        print(*pairs[-1], sep="\n", flush=True)
    target = median(accuracy(theirs, steps) for _, theirs in pairs)
    needed, sooner = [], []
    for ours, theirs in pairs:
        step, seconds = reaching(target, ours, steps)
        needed.append(step / steps)
        sooner.append(theirs.total_s / seconds)
        ours.delete_models()
        theirs.delete_models()
    print(f"Steps to {target:.3f} held-out accuracy, Rollstream over TRL: {_ratios(needed)}")
    print(f"Time to it, TRL over Rollstream: {_ratios(sooner)}")


def main() -> None:
    arguments = _arguments()
    job, options = arguments.job, _TRL_OPTIONS[arguments.job] | arguments.trl
    folder = Path(tempfile.mkdtemp(prefix="rollstream-speed-"))
    print(f"{describe()}\nLogs and metrics are in {folder}", flush=True)
    base, rounds = _config(arguments, folder), arguments.rounds or (5 if job == "learning" else 3)
    configs = [load_config(base, f"run.seed={seed}") for seed in range(rounds)]
    if job == "learning":
        _learning(configs, folder, options)
    else:
        _throughput(configs, folder, "async" if job == "async" else "grpo", options)


if __name__ == "__main__":
    main()
