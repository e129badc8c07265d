"""`rollstream play`: a saved model's episodes, in one process and without Redis."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from safetensors import SafetensorError

from actors.engines import start_engine
from actors.engines.interface import EngineStart
from actors.environments.episodes import open_episodes
from actors.environments.pool import EpisodeFailed
from common.config import Config
from common.errors import InputError, RunError, first_line
from common.logs import printable
from common.messages import Episode, Group, Prompt, Task
from common.weights.format import model_file
from common.world_model import ENCODER, NETWORK
from learner.data.held_out import read_held_out
from learner.data.training import TrainingData
from learner.policy.model_info import ModelInfo, load_model_info
from rollstream.local_settings import local_settings


def play(config: Config, model: Path | None, search: bool, count: int) -> None:
    async def show() -> None:
        returns = []
        async for prompt, episode in episodes_played(config, model, search, count):
            returns.append(sum(turn.reward for turn in episode.turns))
            title = f"Episode {len(returns)} ({prompt.origin})"
            print(printable(_transcript(title, episode, returns[-1])), flush=True)
        print(f"Mean return: {fmean(returns):.3f}")

    asyncio.run(show())


async def episodes_played(
    config: Config, model: Path | None, search: bool, count: int
) -> AsyncIterator[tuple[Prompt, Episode]]:
    """One after the other."""
    folder = (model or Path(config.run.dir, "model")).resolve()
    config = _with_saved_model(config, folder, search)
    info = load_model_info(config.model)
    prompts = _prompts(config, info, count)
    settings = local_settings(config, info)
    async with open_episodes(settings, folder) as episodes:
        assert episodes
        try:
            if search:
                await episodes.load_weights()
        except SafetensorError as error:
            raise InputError(f"The world model in {folder} is damaged: {first_line(error)}") from None
        engine = await start_engine(EngineStart(settings, folder, 0, config.run.seed))
        try:
            episodes.use(engine, defaultdict(float))
            for prompt in prompts:
                (completion,) = await episodes.play(Group(task=_task(config, prompt, search)))
                assert completion.episode
                yield prompt, completion.episode
        except EpisodeFailed as error:
            raise RunError(f"The environment fails on {prompt.origin}:\n{error}") from None
        finally:
            await engine.close()


def _with_saved_model(config: Config, folder: Path, search: bool) -> Config:
    needs = config.algorithm.needs
    if not needs.search:
        raise InputError(f"{config.algorithm.name} has no tree search to play with. Use `rollstream eval`.")
    if not (folder / "config.json").is_file():
        raise InputError(f"There is no model in {folder}. Train one first, or name its folder with --model.")
    has_world_model = all(model_file(folder, name).is_file() for name in (NETWORK, ENCODER))
    if search and needs.world_model and not has_world_model:
        raise InputError(f"{folder} has no world model to search in. Name another, or add --no-search.")
    saved = {"name": str(folder), "revision": None, "lora": None}  # any adapter is merged in
    model = config.model.model_copy(update=saved)
    generator = config.generator.model_copy(update={"engine": "transformers"})  # it starts in seconds
    return config.model_copy(update={"model": model, "generator": generator})


def _prompts(config: Config, info: ModelInfo, count: int) -> list[Prompt]:
    """The held-out rows, or else those of training. A row that comes again is played with another seed."""
    if config.data.eval:
        rows = [prompt for name in config.data.eval for prompt in read_held_out(config, info, name)[0]]
    else:
        rows = list(islice(iter(TrainingData(config, info).next, None), count))
    if not rows:
        raise InputError("There is no row to play: set data.eval or data.train.")
    prompts, seen = [], set()
    for number, row in enumerate(islice(cycle(rows), count)):
        again = {"columns": {"seed": number} | row.columns} if row.origin in seen else {}
        prompts.append(row.model_copy(update=again))
        seen.add(row.origin)
    return prompts


def _task(config: Config, prompt: Prompt, search: bool) -> Task:
    """As in an evaluation: there is no noise, and the most visited action is taken."""
    return Task(
        id="play",
        prompt=prompt,
        version=0,
        group_size=1,
        max_new_tokens=config.longest_completion,
        temperature=0,
        held_out="play",
        action_choice="search" if search else "prior",
    )


def _transcript(title: str, episode: Episode, total: float) -> str:
    lines = [title, episode.observation]
    for turn in episode.turns:
        lines += [
            f"> {turn.reply}" + (f"  (reward {turn.reward:g})" if turn.reward else ""),
            turn.observation,
        ]
    return "\n".join([*filter(None, lines), f"Return: {total:g} ({episode.ending.replace('_', ' ')})", ""])
