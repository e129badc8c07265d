"""Does JEPO raise the held-out bound when the references are whole worked solutions?"""

import random

from .harness import Settings, command_line, train
from .report import curve, figure, print_table

HELD_OUT = 24
ROWS = {
    "Bound per solution": "jepo/bound",
    "Bound per token": "jepo/bound_per_token",
    "Tokens per solution": "jepo/reference_tokens",
    "Chains without the marker": "jepo/malformed_ratio",
    "Chains left out of the bound": "jepo/left_out_ratio",
}


def long_references(data: Settings, steps: int, groups_per_step: int) -> Settings:
    return {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"system_prompt": 'Give a short plan. Then write "Solution:" and the solution.', **data},
        "sampling": {"group_size": 2, "max_new_tokens": 24},
        "algorithm": {
            "name": "jepo",
            "kl_weight": 0,
            "jepo": {"marker": "Solution:", "supervised_weight": 1},
        },
        "learner": {
            "steps": steps,
            "groups_per_step": groups_per_step,
            "learning_rate": 3e-5,
            "micro_batch_tokens": 1024,
        },
        "evaluation": {"group_size": 2},
    }


def main() -> None:
    arguments = command_line(__doc__, data="MATH-500 as JSON Lines, with the columns problem and solution")
    lines = [line + b"\n" for line in arguments.data.read_bytes().splitlines() if line.strip()]
    random.Random(0).shuffle(lines)
    data = {"prompt_column": "problem", "reference_column": "solution"}
    for name, part in (("eval", lines[:HELD_OUT]), ("train", lines[HELD_OUT:])):
        path = arguments.results / f"solutions-{name}.jsonl"
        path.write_bytes(b"".join(part))
        data[name] = str(path)
    run = train(arguments.results / "jepo-solutions.json", long_references(data, steps=16, groups_per_step=3))
    print_table(
        ["Held out", "Before", "After"],
        [[name, *(f"{run[i][f'eval/test/{key}']:.3f}" for i in (0, -1))] for name, key in ROWS.items()],
    )
    with figure(arguments.figures / "jepo-solutions.png", "Bound per token (nats)") as (panel,):
        curve(panel, [run], "jepo/bound_per_token", window=1, label="training batches")
        ends = [run[i]["eval/test/jepo/bound_per_token"] for i in (0, -1)]
        panel.plot([0, len(run)], ends, "o", label="held out")


if __name__ == "__main__":
    main()
