"""How many sampled tokens do the curriculum and dynamic sampling need for the same held-out reward?"""

import json
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoModelForCausalLM

from tests.support.pipeline import merged

from .codes import Name, code_task, expected_rewards, solutions, training_rows
from .curriculum_run import train_to_goal
from .harness import SEEDS, Run, Settings, command_line
from .report import figure, print_table, ratio

GOAL = 0.58
"""Two prompts in five cannot be solved, so the most is 0.6."""
ARMS: dict[str, Settings] = {
    "plain": {},
    "dynamic sampling": {"algorithm": {"dynamic_sampling": True}},
    "curriculum": {"data": {"curriculum": {}}},
}


class Case(NamedTuple):
    task: Name
    rows: int
    learning_rate: float
    """The best for the plain arm, on other seeds."""

    def __str__(self) -> str:
        return f"{self.task}, {self.rows:,} rows"


CASES = [Case("shift", 9000, 1.2e-3)]
"""`Case("tables", 9000, 3e-4)` is a second task, which takes twice as long."""


def train(results: Path, case: Case, arm: str, seed: int) -> Run:
    """From the results' folder, if that holds a run with these settings."""
    learner = {"steps": 10_000, "learning_rate": case.learning_rate}
    settings = merged(code_task(results, case.task, case.rows), {"run": {"seed": seed}, "learner": learner})
    settings = merged(settings, ARMS[arm])
    file = results / "curriculum" / f"{case.task}-{case.rows}-{arm.split()[0]}-seed{seed}.json"
    if not file.exists() or json.loads(file.read_text())["settings"] != settings:
        lines = train_to_goal(case.task, settings, GOAL)
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"settings": settings, "metrics": lines}))
    return list(json.loads(file.read_text())["metrics"])


def to_goal(run: Run, key: str) -> float:
    """Between the last two evaluations. For a run that missed the goal, all that it used."""
    before, last = run[-2:]
    if last["score"] < GOAL:
        return last[key]
    return float(np.interp(GOAL, [before["score"], last["score"]], [before[key], last[key]]))


def print_shares(results: Path, case: Case) -> None:
    model = Path(code_task(results, case.task, case.rows)["model"]["name"])
    ids = solutions(model, training_rows(case.task, case.rows))
    rewards = expected_rewards(case.task, AutoModelForCausalLM.from_pretrained(model), ids).numpy()
    print(f"{case}: expected reward above 0.99 for {np.mean(rewards > 0.99):.1%} of the rows, ", end="")
    print(f"and below 0.01 for {np.mean(rewards < 0.01):.1%}")


def table_row(runs: list[Run], plain: list[Run]) -> list[str]:
    tokens, baseline = ([to_goal(run, "tokens") for run in each] for each in (runs, plain))
    missed = sum(run[-1]["score"] < GOAL for run in runs)
    return [
        f"{fmean(tokens):,.0f}" + (f" (or more: {missed} missed the goal)" if missed else ""),
        "" if runs is plain else ratio(tokens, baseline),
        f"{fmean(to_goal(run, 'step') for run in runs):.0f}",
        f"{fmean(run[-1]['with_signal'] / run[-1]['groups'] for run in runs):.0%}",
    ]


def draw(panel: Any, arms: dict[str, list[Run]]) -> None:
    for number, (arm, runs) in enumerate(arms.items()):
        for seed, run in enumerate(runs):
            points = [line["tokens"] / 1000 for line in run], [line["score"] for line in run]
            panel.plot(*points, color=f"C{number}", lw=1, alpha=0.8, label=None if seed else arm)
    panel.axhline(GOAL, color="grey", lw=0.8, ls=":")
    panel.set(xlabel="sampled tokens, in thousands", ylabel="held-out reward", ylim=(0.4, 0.6))


def main() -> None:
    arguments = command_line(__doc__)
    results = arguments.results
    found = {
        case: {arm: [train(results, case, arm, seed) for seed in SEEDS] for arm in ARMS} for case in CASES
    }
    for case in CASES:
        print_shares(results, case)
    print_table(
        ["Task", "Arm", "Sampled tokens", "As a share of plain", "Steps", "Groups with signal"],
        [[case, arm, *table_row(arms[arm], arms["plain"])] for case, arms in found.items() for arm in ARMS],
    )
    path = arguments.figures / "study-curriculum.png"
    with figure(path, *map(str, CASES)) as panels:
        for panel, arms in zip(panels, found.values(), strict=True):
            draw(panel, arms)


if __name__ == "__main__":
    main()
