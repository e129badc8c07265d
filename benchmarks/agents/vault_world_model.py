"""Does the search in a learned model find a reward that comes three turns after the choice that earns it?

The game has no `clone()`, and the best return is 1. The world model has its default settings. The language
model is tiny, random and never trained, and the search is evaluated with a uniform prior in its place.
"""

import json

from benchmarks.studies.harness import SEEDS, command_line, train_seeds
from benchmarks.studies.report import held_out, print_table
from tests.support import vault
from tests.support.models import make_tiny_model

STEPS, EPISODES, HELD_OUT = 50, 16, 30


def main() -> None:
    folder = command_line(__doc__).results / "vault"
    if not (folder / "model").exists():
        make_tiny_model(folder / "model")
    (folder / "train.jsonl").write_text(json.dumps({"prompt": "Open the vault."}) + "\n")
    rows = [json.dumps({"prompt": "Open the vault.", "seed": seed}) + "\n" for seed in range(HELD_OUT)]
    (folder / "test.jsonl").write_text("".join(rows))
    search = {"world_model": {"warmup_steps": STEPS}, "compare": ["uniform_search"]}
    settings = {
        "run": {"worker_timeout_s": 120, "lease_s": 120},
        "model": {"name": str(folder / "model"), "dtype": "float32"},
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl")},
        "environment": {"use": f"{vault.__file__}:Vault", "max_turns": 4, "max_episodes": EPISODES},
        "sampling": {"group_size": 1, "max_new_tokens": 64},
        "algorithm": {"name": "priorzero", "max_staleness": 0, "priorzero": search},
        "learner": {"steps": STEPS, "groups_per_step": EPISODES},
    }
    runs = train_seeds(folder, "vault", settings)
    columns = [held_out(runs, "uniform_search/reward", before=before) for before in (True, False)]
    columns += [held_out(runs, "uniform_search/world_model/reward_error")]
    rows = [[seed, *(f"{column[seed]:.2f}" for column in columns)] for seed in SEEDS]
    print_table(["Seed", "Untrained model", "Learned model", "Its reward error"], rows)


if __name__ == "__main__":
    main()
