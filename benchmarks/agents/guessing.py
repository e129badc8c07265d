"""GRPO on the guessing game of `examples/`, where a player that ignores the hints wins 3 games of 7 at best.

The model is tiny. Supervised training first teaches it the form only: to answer with a random digit.
"""

import json
import random
from pathlib import Path
from statistics import fmean

from benchmarks.studies.harness import Settings, command_line, train

GAME = Path(__file__).resolve().parents[2] / "examples" / "guessing_game" / "game.py"


def guessing_task(folder: Path, turns: int, steps: int) -> Settings:
    """With as many numbers as the turns can tell apart."""
    folder.mkdir(exist_ok=True)
    highest = 2**turns - 1
    # The game's own rule finds the secret from the seed. Five games for each secret are held out.
    secrets = {seed: random.Random(seed).randint(1, highest) for seed in range(200)}
    by_secret = [[seed for seed in secrets if secrets[seed] == n][:5] for n in range(1, highest + 1)]
    rows = [{"prompt": "guess", "seed": seed} for seeds in by_secret for seed in seeds]
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "train.jsonl").write_text('{"prompt": "guess"}\n')
    if not (folder / "model").exists():
        _teach_the_form(folder / "model", highest)
    return {
        "run": {"samples_per_step": 1},
        "model": {"name": str(folder / "model"), "dtype": "float32"},
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl")},
        "environment": {
            "use": f"{GAME}:Guess",
            "args": {"highest": highest},
            "max_turns": turns,
            "max_turn_tokens": 2,
            "max_episodes": 32,
        },
        "sampling": {"group_size": 8, "max_new_tokens": 48},
        "algorithm": {"max_staleness": 1},
        "learner": {"steps": steps, "groups_per_step": 8, "learning_rate": 1e-3},
        "evaluation": {"group_size": 4},
    }


def _teach_the_form(folder: Path, highest: int, steps: int = 60) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.models import DIGITS_AND_LETTERS, make_tiny_model

    draft = make_tiny_model(folder.with_suffix(".draft"), alphabet=DIGITS_AND_LETTERS)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(draft), AutoTokenizer.from_pretrained(draft)
    optimiser, dice = torch.optim.AdamW(model.parameters(), 3e-3), random.Random(0)
    for _ in range(steps):
        said = [["guess", *dice.choices(["higher", "lower"], k=2)] for _ in range(16)]
        texts = [
            "<s>" + "".join(f"u:{t}</s>a:{dice.randint(1, highest)}</s>" for t in turns) for turns in said
        ]
        ids = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt").input_ids
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(draft)
    draft.rename(folder)


def main() -> None:
    results = command_line(__doc__).results
    task = guessing_task(results / "guessing-task", turns=3, steps=200)
    print(f"Held-out return, with 95% intervals. Without the hints, the best is {3 / 7:.3f}.")
    for seed in range(3):
        run = train(results / "guessing" / f"seed{seed}.json", task | {"run": {"seed": seed}})
        before, after = (
            "{:.3f} [{:.3f}, {:.3f}]".format(
                *(line[f"eval/test/reward{end}"] for end in ("", "/low", "/high"))
            )
            for line in (run[0], run[-1])
        )
        gap = fmean(line["sampling/sampling_logp_difference/mean"] for line in run)
        print(f"seed {seed}: {before} before, {after} after {len(run)} steps; mean log-prob gap {gap:.3f}")


if __name__ == "__main__":
    main()
