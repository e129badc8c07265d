"""Does JEPO raise the held-out bound when the references are whole worked solutions?"""

import json
import random

from .harness import Settings, command_line, train
from .report import curve, figure, print_table

# Apart, so that each shows by itself whether the bound rose.
HELD_OUT_SETS, ROWS_PER_SET = ("a", "b", "c"), 4
PER_TOKEN = "jepo/bound_per_token"


def long_references(data: Settings, steps: int) -> Settings:
    return {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {"rank": 16}},
        "data": {"system_prompt": 'Give a short plan. Then write "Solution:" and the solution.', **data},
        "sampling": {"group_size": 2, "max_new_tokens": 24},
        "algorithm": {
            "name": "jepo",
            "kl_weight": 0,
            "jepo": {"marker": "Solution:", "supervised_weight": 1},
        },
        "learner": {
            "steps": steps,
            "groups_per_step": 1,
            "learning_rate": 5e-4,
            "micro_batch_tokens": 1024,
        },
        "evaluation": {"group_size": 2},
    }


def main() -> None:
    arguments = command_line(__doc__, data="MATH-500 as JSON Lines, with the columns problem and solution")
    lines = [line + b"\n" for line in arguments.data.read_bytes().splitlines() if line.strip()]
    # The half with the shorter solutions, each of them whole: a CPU pays for every token.
    lines = sorted(lines, key=lambda line: len(json.loads(line)["solution"]))[: len(lines) // 2]
    random.Random(0).shuffle(lines)
    files = {}
    for name in (*HELD_OUT_SETS, "train"):
        count = len(lines) if name == "train" else ROWS_PER_SET
        files[name] = arguments.results / f"solutions-{name}.jsonl"
        files[name].write_bytes(b"".join(lines[:count]))
        del lines[:count]
    data = {
        "train": str(files["train"]),
        "eval": {name: {"path": str(files[name])} for name in HELD_OUT_SETS},
        "prompt_column": "problem",
        "reference_column": "solution",
    }
    run = train(arguments.results / "jepo-solutions.json", long_references(data, steps=10))

    def ends(name: str, metric: str) -> list[float]:
        return [run[i][f"eval/{name}/{metric}"] for i in (0, -1)]

    print_table(
        ["Held-out set", "Tokens per solution", "Bound per solution", "Bound per token", "No marker"],
        [
            [
                name,
                f"{ends(name, 'jepo/reference_tokens')[0]:.0f}",
                "{:.1f} → {:.1f}".format(*ends(name, "jepo/bound")),
                "{:.3f} → {:.3f}".format(*ends(name, PER_TOKEN)),
                "{:.0%} → {:.0%}".format(*ends(name, "jepo/malformed_ratio")),
            ]
            for name in HELD_OUT_SETS
        ],
    )
    with figure(arguments.figures / "study-jepo-solutions.png", "Bound per token (nats)") as (panel,):
        curve(panel, [run], PER_TOKEN, window=1, label="training batches", color="silver")
        for name in HELD_OUT_SETS:
            panel.plot([0, len(run)], ends(name, PER_TOKEN), "o:", label=f"held-out set {name}")


if __name__ == "__main__":
    main()
