"""What do stale completions cost GRPO and JEPO, and how much of that does the correction win back?"""

from statistics import fmean

from tests.support.pipeline import merged

from .digits import ANSWER, CHAIN, JEPO, digit_task
from .harness import Run, Settings, command_line, train_seeds
from .report import curve, difference, figure, held_out, print_table, spread

FAST, SLOW = 3e-4, 1e-4
RULES: dict[str, Settings] = {"GRPO": {}, "JEPO": JEPO}
CORRECTIONS: dict[str, Settings] = {
    "default": {},
    **{mode: {"correction": {"mode": mode}} for mode in ("none", "sequence_truncate", "direct")},
    "max_chain_weight=10": {"jepo": {"max_chain_weight": 10}},
}
# On-policy, every weight is 1 to within rounding, so one arm stands for both with and without correction.
GRID = [(0, "default"), (4, "default"), (4, "none"), (16, "default"), (16, "none")]
PANELS = {
    ("GRPO", FAST): [*GRID, (16, "sequence_truncate"), (16, "direct")],
    ("JEPO", FAST): [*GRID, (16, "max_chain_weight=10")],
    ("GRPO", SLOW): [(0, "default"), (16, "default")],
    ("JEPO", SLOW): [(0, "default"), (16, "default")],
}
HEADER = [
    "Lag",
    "Correction",
    "Measured staleness",
    "Mismatch KL",
    "Chain",
    "Answer",
    "Answer less on-policy",
]


def main() -> None:
    arguments = command_line(__doc__)
    task, folder = digit_task(arguments.results), arguments.results / "staleness"
    titles = [f"{rule}, learning rate {rate:g}" for rule, rate in PANELS]
    with figure(arguments.figures / "study-staleness.png", *titles, columns=2) as panels:
        for panel, title, ((rule, rate), arms) in zip(panels, titles, PANELS.items(), strict=True):
            results = {}
            for lag, correction in arms:
                algorithm = merged(RULES[rule], {"max_staleness": lag, **CORRECTIONS[correction]})
                settings = merged(task, {"algorithm": algorithm, "learner": {"learning_rate": rate}})
                results[lag, correction] = train_seeds(folder, f"{rule}-{rate}-{lag}-{correction}", settings)
            print(f"\n{title}\n")
            print_table(HEADER, [[*arm, *_row(runs, results[arms[0]])] for arm, runs in results.items()])
            for (lag, correction), runs in results.items():
                colour = {0: "black", 4: "C0", 16: "C3"}[lag]
                line = {"default": "-", "none": ":", "direct": "-."}.get(correction, "--")
                curve(panel, runs, ANSWER, label=f"{lag}, {correction}", color=colour, linestyle=line)
            panel.set(ylabel="answer digits right", ylim=(0, 0.8))


def _row(runs: list[Run], on_policy: list[Run]) -> list[str]:
    staleness, mismatch = (
        [line[key] for run in runs for line in run]
        for key in ("sample/staleness_mean", "correction/mismatch_kl")
    )
    return [
        f"mean {fmean(staleness):.1f}, max {max(staleness):.0f}",
        f"{fmean(mismatch):.3f}",
        spread(held_out(runs, CHAIN)),
        spread(held_out(runs, ANSWER)),
        "" if runs is on_policy else difference(held_out(runs, ANSWER), held_out(on_policy, ANSWER)),
    ]


if __name__ == "__main__":
    main()
