"""GRPO on the guessing game of `examples/`, with three numbers and two guesses.

A player that ignores the hint wins 2 games of 3 at best. The model is tiny and starts from random weights.
"""

import json
import random
from pathlib import Path

from benchmarks.studies.harness import Settings, command_line, train

GAME = Path(__file__).resolve().parents[2] / "examples" / "guessing_game" / "game.py"
WORDS = ["guess", "higher", "lower"]


def guessing_task(folder: Path) -> Settings:
    folder.mkdir(exist_ok=True)
    # The game's own rule finds the secret from the seed. Ten games for each secret are held out.
    secrets = {seed: random.Random(seed).randint(1, 3) for seed in range(100)}
    by_secret = [[seed for seed in secrets if secrets[seed] == n][:10] for n in (1, 2, 3)]
    rows = [{"prompt": "guess", "seed": seed} for seeds in by_secret for seed in seeds]
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "train.jsonl").write_text('{"prompt": "guess"}\n')
    if not (folder / "model").exists():
        _make_model(folder / "model")
    return {
        "model": {"name": str(folder / "model"), "dtype": "float32"},
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl")},
        "environment": {
            "use": f"{GAME}:Guess",
            "args": {"highest": 3},
            "max_turns": 2,
            "max_turn_tokens": 1,
            "max_episodes": 32,
        },
        # A group shares its secret, and pulls towards that number. Many small groups even that out.
        "sampling": {"group_size": 2, "max_new_tokens": 8},
        "algorithm": {"max_staleness": 1},
        "learner": {"steps": 80, "groups_per_step": 16, "learning_rate": 1e-3},
        "evaluation": {"group_size": 4},
    }


def _make_model(folder: Path) -> None:
    """With a token for each digit and each word."""
    from tests.support.models import make_tiny_model, tiny_tokenizer

    make_tiny_model(folder, chat=False, alphabet=[*"123", *WORDS])
    tokenizer = tiny_tokenizer(chat=False, alphabet=[*"123", *WORDS])
    tokenizer.add_tokens(WORDS)
    tokenizer.save_pretrained(folder)


def main() -> None:
    results = command_line(__doc__).results
    task = guessing_task(results / "guessing")
    print("Held-out return, with 95% intervals. Without the hint, the best is 0.667.")
    for seed in range(3):
        run = train(results / "guessing" / f"seed{seed}.json", task | {"run": {"seed": seed}})
        keys = [f"eval/test/reward{end}" for end in ("", "/low", "/high")]
        before, after = ("{:.3f} [{:.3f}, {:.3f}]".format(*map(line.get, keys)) for line in (run[0], run[-1]))
        print(f"seed {seed}: {before} before, {after} after {len(run)} steps", flush=True)


if __name__ == "__main__":
    main()
