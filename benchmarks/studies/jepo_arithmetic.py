"""Does JEPO raise held-out likelihood and accuracy with no reward? It runs the short-answer example."""

from pathlib import Path

from common.config import load_config

from .harness import command_line, train
from .report import curve, figure, print_table

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "jepo_short_answers.yaml"
ROWS = {
    "Bound on the answer's log-likelihood": "jepo/bound",
    "Accuracy": "pass@1",
    "Accuracy, low end of the 95% interval": "pass@1/low",
    "Accuracy, high end": "pass@1/high",
    "Chains without the marker": "jepo/malformed_ratio",
    "Completions cut off": "completions/clipped_ratio",
}


def main() -> None:
    arguments = command_line(__doc__)
    settings = load_config(EXAMPLE).model_dump(mode="json", exclude_unset=True)
    run = train(arguments.results / "jepo-arithmetic.json", settings)
    print_table(
        ["Held out", "Before", "After"],
        [[name, *(f"{run[i][f'eval/test/{key}']:.3f}" for i in (0, -1))] for name, key in ROWS.items()],
    )
    with figure(arguments.figures / "study-jepo-arithmetic.png", "Bound (nats)", "Accuracy") as panels:
        for panel, trained, tested in zip(
            panels, ("jepo/bound", "rewards/math/mean"), ("jepo/bound", "pass@1"), strict=True
        ):
            curve(panel, [run], trained, window=2, label="training batches")
            ends = [run[i][f"eval/test/{tested}"] for i in (0, -1)]
            panel.plot([0, len(run)], ends, "o", label="held out")


if __name__ == "__main__":
    main()
