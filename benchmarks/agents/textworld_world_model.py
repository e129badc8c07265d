"""Return against environment steps on TextWorld, for PriorZero with a world model and for GRPO.

Each seed trains on games of its own, and is evaluated on those games, as the original is on Jericho's. The
run folders are kept, so the same command goes on where it was stopped, and more --steps lengthen each run.
"""

import argparse
import itertools
import json
import subprocess
from pathlib import Path
from statistics import fmean

import matplotlib
import yaml

from actors.environments.textworld_game import TextWorld
from benchmarks.studies.harness import Run, Settings
from benchmarks.studies.report import figure, print_table
from examples.textworld.make_games import make_games
from learner.evaluation.scores import bootstrap_interval
from rollstream.launch.children import ROLLSTREAM
from tests.support.pipeline import merged, read_lines

GAMES_PER_SEED, TURNS = 2, 3
SHARED = {
    "run": {"worker_timeout_s": 600, "lease_s": 60, "max_stalled_steps": None},  # for a busy CPU
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32", "lora": {"rank": 16}},
    "data": {"system_prompt": "You play a game.", "max_prompt_tokens": 384},
    "environment": {"args": {"describe_rooms": False}, "max_turns": TURNS, "max_episodes": 64},
    "algorithm": {"max_staleness": 0},
    "learner": {
        "groups_per_step": GAMES_PER_SEED,
        "learning_rate": 1e-3,
        "checkpoint_every": 2,
        "micro_batch_tokens": 512,
    },
    "generator": {"engine": "transformers", "task_timeout_s": 3600},
    # Early stopping never ends a run here. It makes training wait, so one version plays each evaluation.
    "evaluation": {"temperature": 0, "every": 2, "early_stopping": {"patience": 10**6}},
    "monitoring": {"dashboard": False},
}
WORLD_MODEL = {"warmup_steps": 14, "updates_per_step": 40, "learning_rate": 1e-3}
METHODS = {  # Both take about 150 environment steps in a step.
    "priorzero": {
        "environment": {"use": "textworld"},
        "sampling": {"group_size": 24, "max_new_tokens": 64},
        "algorithm": {"name": "priorzero", "kl_weight": 0, "priorzero": {"world_model": WORLD_MODEL}},
    },
    "grpo": {
        "environment": {
            "use": f"{Path(__file__).with_name('listed_commands.py')}:Listed",
            "max_turn_tokens": 8,
        },
        "sampling": {"group_size": 24, "max_new_tokens": 320},
    },
}
PLAYERS = {
    "the prior alone": ("priorzero", ""),
    "the search alone": ("priorzero", "uniform_search/"),
    "the two together": ("priorzero", "search/"),
    "GRPO": ("grpo", ""),
}

Curve = dict[int, tuple[float, list[float]]]
"""By step: the mean environment steps so far, and the return in each game."""


def game_rows(folder: Path, count: int) -> list[dict[str, str]]:
    """The generator's first games that cannot be won in fewer than three commands."""
    if len(read_lines(folder / "train.jsonl")) < 2 * count:
        folder.mkdir(parents=True, exist_ok=True)
        make_games(folder, train=2 * count, test=0, lengths=(TURNS,))
    rows = [row | {"game": str(folder / row["game"])} for row in read_lines(folder / "train.jsonl")]
    chosen = list(itertools.islice((row for row in rows if not _has_shortcut(row["game"])), count))
    if len(chosen) < count:
        raise SystemExit(f"Only {len(chosen)} games in {folder} need three commands, and {count} are wanted.")
    return chosen


def _has_shortcut(file: str) -> bool:
    def wins(game: TextWorld, turns: int) -> bool:
        clones = [(clone := game.clone(), clone.step(action)[1]) for action in game.valid_actions()]
        return any(reward or (turns > 1 and wins(clone, turns - 1)) for clone, reward in clones)

    game = TextWorld()
    game.reset(file)
    return wins(game, TURNS - 1)


def train(folder: Path, settings: Settings, rows: list[dict[str, str]]) -> None:
    summary = folder / "run" / "summary.json"
    done = json.loads(summary.read_text()) if summary.exists() else {}
    if done.get("finished") and done["steps"] >= settings["learner"]["steps"]:
        return
    folder.mkdir(exist_ok=True)
    sets = {f"game{number}": [row] for number, row in enumerate(rows)}
    for name, own in {"train": rows, **sets}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    data = {"train": "train.jsonl", "eval": {name: f"{name}.jsonl" for name in sets}}
    (folder / "config.yaml").write_text(
        yaml.safe_dump(merged(settings, {"run": {"dir": "run"}, "data": data}))
    )
    if status := subprocess.run([*ROLLSTREAM, "run", folder / "config.yaml"]).returncode:
        raise SystemExit(status)  # it has said why


def curve_of(runs: list[Run], player: str, group_size: int) -> Curve:
    """Only the steps at which every run was evaluated."""
    spent, returns = [], []
    for run in runs:
        turns = (line["episodes/mean_turns"] * line["batch/groups"] * group_size for line in run)
        spent.append([0, *itertools.accumulate(turns)])
        for prefix in (f"eval/game{number}/{player}" for number in range(GAMES_PER_SEED)):
            lines = [line for line in run if f"{prefix}reward" in line]
            returns.append({int(line[f"{prefix}step"]): line[f"{prefix}reward"] for line in lines})
    steps = sorted(set.intersection(*map(set, returns)))
    return {step: (fmean(each[step] for each in spent), [each[step] for each in returns]) for step in steps}


def _with_interval(values: list[float]) -> str:
    return "{:.2f} [{:.2f}, {:.2f}]".format(fmean(values), *bootstrap_interval(values))


def report(results: Path, seeds: int, picture: Path) -> None:
    curves = {}
    for name, (method, player) in PLAYERS.items():
        runs = [read_lines(results / f"{method}-{seed}/run/metrics.jsonl") for seed in range(seeds)]
        if runs := [run for run in runs if run]:
            curves[name] = curve_of(runs, player, METHODS[method]["sampling"]["group_size"])
    rows = [
        [name, step, f"{spent:,.0f}", len(returns), _with_interval(returns)]
        for name, curve in curves.items()
        for step, (spent, returns) in curve.items()
    ]
    print_table(["Player", "Step", "Environment steps", "Games", "Return"], rows)
    if together := curves.get("the two together"):
        for name in ("the prior alone", "the search alone"):
            gaps = [
                [a - b for a, b in zip(together[s][1], curves[name][s][1], strict=True)] for s in together
            ]
            means = [fmean(game) for game in zip(*gaps, strict=True)]
            print(f"Together less {name}: {_with_interval(gaps[-1])} last, {_with_interval(means)} overall")
    matplotlib.rcParams["legend.loc"] = "upper left"
    with figure(picture, "TextWorld, quests of three commands") as (panel,):
        for name, curve in curves.items():
            spent, returns = zip(*curve.values(), strict=True)
            (line,) = panel.plot(spent, list(map(fmean, returns)), marker=".", label=name)
            lows, highs = zip(*map(bootstrap_interval, returns), strict=True)
            panel.fill_between(spent, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
        panel.set(xlabel="environment steps", ylabel="return", ylim=(-0.03, 1.45))  # room for the legend
        panel.set_yticks([0, 0.25, 0.5, 0.75, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default="runs/studies/world-model", help="(%(default)s)")
    parser.add_argument("--figures", type=Path, help="where the picture goes (beside the results)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=18)
    parser.add_argument(
        "--train", nargs="*", choices=METHODS, default=list(METHODS), help="none: only report"
    )
    arguments = parser.parse_args()
    results = arguments.results.resolve()
    rows = game_rows(results / "games", GAMES_PER_SEED * arguments.seeds) if arguments.train else []
    for method, seed in itertools.product(arguments.train, range(arguments.seeds)):
        own = {"run": {"seed": seed}, "learner": {"steps": arguments.steps}}
        settings = merged(merged(SHARED, METHODS[method]), own)
        train(results / f"{method}-{seed}", settings, rows[GAMES_PER_SEED * seed :][:GAMES_PER_SEED])
    report(results, arguments.seeds, (arguments.figures or results) / "textworld-world-model.png")


if __name__ == "__main__":
    main()
