"""SmolLM2-135M-Instruct learns arithmetic from a teacher's log-probs alone.

The teacher is the same model after the first stage of examples/recipe. The reward only measures.
"""

import json
from pathlib import Path
from typing import Any

import rollstream

from .harness import command_line

RECIPE = Path(__file__).resolve().parents[2] / "examples" / "recipe"
DISTILLATION = ("learner.steps=20", "learner.learning_rate=4e-4")


def held_out(config: str, folder: Path, *overrides: str) -> dict[str, Any]:
    """The evaluations of a run, which is made unless the folder has it."""
    summary = folder / "summary.json"
    if not (summary.exists() and json.loads(summary.read_text())["finished"]):
        rollstream.run(RECIPE / config, f"run.dir={folder}", "generator.engine=transformers", *overrides)
    return dict(json.loads(summary.read_text())["evaluation"])


def main() -> None:
    folder = command_line(__doc__).results / "distillation"
    teacher = held_out("1-examples.yaml", folder / "teacher")["after"]
    student = rollstream.load_config(RECIPE / "1-examples.yaml").model.name
    models = f"model.name={student}", f"teacher={{name: '{folder}/teacher/model', engine: transformers}}"
    run = held_out("2-teacher.yaml", folder / "student", *models, *DISTILLATION)
    rows = {"student, before": run["before"], "student, after": run["after"], "teacher": teacher}
    for name, scores in rows.items():
        right, low, high = (scores[f"eval/test/pass@1{end}"] for end in ("", "/low", "/high"))
        kl = scores.get("eval/test/distill/kl", 0)
        print(f"{name}: {right:.2f} right [{low:.2f}, {high:.2f}], KL to the teacher {kl:.3f}")
    before, after, goal = (scores["eval/test/pass@1"] for scores in rows.values())
    print(f"It closed {(after - before) / (goal - before):.0%} of the gap.")


if __name__ == "__main__":
    main()
