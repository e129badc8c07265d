"""Rollstream against TRL on the same cores. See docs/performance.md."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import median

from rollstream import Config, load_config

from ..machine import describe
from .accuracy import time_to
from .sides import Run, run_ours, run_trl
from .workloads import gsm8k, quick_start

_STEPS = {"quick-start": 12, "gsm8k": 2, "async": 8}
# What was fastest for TRL on a CPU, of the settings in docs/performance.md.
_TRL_OPTIONS = {"quick-start": {}, "gsm8k": {"per_device_train_batch_size": 4}, "async": {}}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("job", choices=_STEPS, help="`async` is the quick start, with vLLM on both sides")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, for both sides")
    parser.add_argument("--data", type=Path, help="GSM8K's training set as JSON Lines")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--target", type=float, default=0.4, help="the quick start's held-out accuracy")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="more of TRL's options")
    arguments = parser.parse_args()
    if arguments.job == "gsm8k" and not (arguments.data and arguments.data.is_file()):
        parser.error("gsm8k needs --data FILE")
    return arguments


def _config(arguments: argparse.Namespace, folder: Path) -> Config:
    steps = f"learner.steps={_STEPS[arguments.job]}"
    if arguments.job == "gsm8k":
        return gsm8k(arguments.data, folder, steps, "generator.engine=transformers", *arguments.overrides)
    if arguments.job == "async":  # that trainer has no GDPO
        return quick_start(steps, "generator.engine=vllm", "algorithm.name=grpo", *arguments.overrides)
    return quick_start(
        steps, "generator.engine=transformers", "learner.keep_model_every=2", *arguments.overrides
    )


def _report(name: str, run: Run, target: float | None) -> float | None:
    line = f"{name:12} {run.tokens_per_s:6.1f} tokens/s of {run.tokens:.0f}, start-up {run.start_up_s:.0f} s"
    seconds = None
    if target:
        seconds, seen = time_to(target, run)
        line += f", {target} " + (f"after {seconds:.0f} s" if seconds else "not reached") + f" {seen}"
    print(line, flush=True)
    shutil.rmtree(run.folder)
    return seconds


def _ratios(values: list[float]) -> str:
    return f"median {median(values):.2f} of {', '.join(f'{value:.2f}' for value in values)}"


def main() -> None:
    arguments = _arguments()
    target = arguments.target if arguments.job == "quick-start" else None
    kind, options = (
        "async" if arguments.job == "async" else "grpo",
        _TRL_OPTIONS[arguments.job] | arguments.trl,
    )
    faster, sooner = [], []
    print(describe(), flush=True)
    with tempfile.TemporaryDirectory(prefix="rollstream-speed-") as scratch:
        base = _config(arguments, Path(scratch))
        for seed in range(arguments.rounds):
            config = load_config(base, f"run.seed={seed}")
            ours = run_ours(config, Path(scratch, f"rollstream-{seed}"))
            theirs = run_trl(config, Path(scratch, f"trl-{seed}"), kind, options)
            faster.append(ours.tokens_per_s / theirs.tokens_per_s)
            our_s, their_s = _report("Rollstream", ours, target), _report("TRL", theirs, target)
            if our_s and their_s:
                sooner.append(their_s / our_s)
    print(f"Trained tokens per second, Rollstream over TRL: {_ratios(faster)}")
    if sooner:
        print(f"Time to {target} held-out accuracy, TRL over Rollstream: {_ratios(sooner)}")


if __name__ == "__main__":
    main()
