"""PriorZero on TextWorld, as in `examples/textworld`: the return of the prior alone on games that it was not
trained on, beside the search with that prior, the search with a uniform prior, and a random player.
"""

from pathlib import Path

import yaml

from benchmarks.studies.harness import Run, Settings, command_line, train
from examples.textworld.make_games import make_games
from tests.support.pipeline import merged

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "textworld" / "config.yaml"
PLAYERS = {
    "prior alone": "eval/test",
    "search, the model's prior": "eval/test/search",
    "search, uniform prior": "eval/test/uniform_search",
    "random player": "eval/test/random",
}

Point = tuple[int, float, float, float]
"""A version, the mean return, and its 95% interval."""


def textworld_task(folder: Path) -> Settings:
    if not (folder / "train.jsonl").exists():
        folder.mkdir(exist_ok=True)
        make_games(folder)
    changes = {
        "run": {"worker_timeout_s": 120, "lease_s": 120},  # on a busy CPU, nobody should be taken for dead
        "model": {"dtype": "float32"},
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl")},
        "environment": {"folder": str(folder)},
        "evaluation": {"every": 8},
    }
    return dict(merged(yaml.safe_load(EXAMPLE.read_text()), changes))


def curve(run: Run, prefix: str) -> list[Point]:
    return [
        (int(line[f"{prefix}/step"]), *(line[f"{prefix}/reward{end}"] for end in ("", "/low", "/high")))
        for line in run
        if f"{prefix}/reward" in line
    ]


def draw(curves: dict[str, list[Point]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        steps, means, lows, highs = zip(*points, strict=True)
        (line,) = axes.plot(steps, means, marker="o", label=name)
        axes.fill_between(steps, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set(xlabel="step", ylabel="held-out return", ylim=(0, 1.02))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    arguments = command_line(__doc__)
    run = train(arguments.results / "textworld.json", textworld_task(arguments.results / "textworld"))
    curves = {name: curve(run, prefix) for name, prefix in PLAYERS.items()}
    for name, points in curves.items():
        print(f"{name:26}", *("step {}: {:.3f} [{:.3f}, {:.3f}]  ".format(*point) for point in points))
    change = (run[-1][f"eval/test/reward_change{end}"] for end in ("", "/low", "/high"))
    print("Change of the prior alone, game by game: {:+.3f} [{:+.3f}, {:+.3f}]".format(*change))
    draw(curves, arguments.figures / "textworld.png")


if __name__ == "__main__":
    main()
