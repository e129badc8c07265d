"""Seconds per turn of the language model's prior, and of a search of 25 simulations in the world model.

It plays the models that `textworld_world_model` has trained, each game once and alone. So no search shares a
batch, and no prior is remembered.
"""

import argparse
import asyncio
from pathlib import Path
from statistics import fmean

from benchmarks.agents.textworld_world_model import GAMES_PER_SEED
from benchmarks.studies.report import print_table
from common.config import load_config
from common.messages import Turn
from rollstream.play import episodes_played


async def turns_of(models: list[Path]) -> list[Turn]:
    turns = []
    for model in models:
        config = load_config(model.parent / "config.yaml")
        async for _, episode in episodes_played(config, model, True, GAMES_PER_SEED):
            turns += episode.turns
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default="runs/studies/world-model", help="(%(default)s)")
    if not (models := sorted(parser.parse_args().results.glob("priorzero-*/run/model"))):
        parser.error("there is no trained model: run benchmarks.agents.textworld_world_model first")
    turns = asyncio.run(turns_of(models))
    times = {part: [1000 * turn.seconds[part] for turn in turns] for part in ("prior", "search", "encoder")}
    rows = [[part, *(f"{of(each):.0f}" for of in (fmean, min, max))] for part, each in times.items()]
    print_table([f"Milliseconds in {len(turns)} turns", "Mean", "Least", "Most"], rows)


if __name__ == "__main__":
    main()
