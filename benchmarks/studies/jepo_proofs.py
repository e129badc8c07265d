"""Do JEPO's bound and gradient stay finite on whole proofs, whose probabilities underflow?"""

import csv
import math

from .harness import command_line, train
from .jepo_solutions import long_references
from .report import print_table

PROOFS = 3
COLUMNS = {
    "Tokens in the proof": "jepo/reference_tokens",
    "Bound": "jepo/bound",
    "Effective chains": "jepo/effective_chains",
    "Loss": "loss",
    "Gradient norm": "grad_norm",
}


def main() -> None:
    arguments = command_line(__doc__, data="IMO-ProofBench as CSV, with the columns Problem and Solution")
    with arguments.data.open(encoding="utf-8-sig", newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: len(row["Solution"]))
    path = arguments.results / "proofs.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows[len(rows) * i // (PROOFS + 1)] for i in range(1, PROOFS + 1))  # even by length
    data = {"train": str(path), "shuffle": False, "prompt_column": "Problem", "reference_column": "Solution"}
    run = train(arguments.results / "jepo-proofs.json", long_references(data, PROOFS))
    # A metric that is not finite is left out of the line.
    values = [[line.get(key, math.nan) for key in COLUMNS.values()] for line in run]
    print_table(["Step", *COLUMNS], [[i, *(f"{v:.5g}" for v in row)] for i, row in enumerate(values, 1)])
    if run[-1]["skipped_updates"] or not all(math.isfinite(value) for row in values for value in row):
        raise SystemExit("Not every step was finite.")
    print("\nEvery step was finite.")


if __name__ == "__main__":
    main()
