"""A generator's episodes without Redis: real processes and templates, and a real or a scripted engine."""

import contextlib
import json
from collections import defaultdict

import numpy as np

from actors.engines.drafts import scored
from actors.environments.episodes import open_episodes
from common.config import build_config
from common.messages import Group, Settings, Task
from learner.data.prompts import PromptMaker
from learner.data.columns import recognise
from learner.model_info import load_model_info
from tests.support.models import EOS
from tests.support.pipeline import merged


def tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted:
    """Gives each episode these replies in turn. It tells the turn by the replies in the prompt."""

    capacity = 64

    def __init__(self, tokenizer, replies):
        self._replies = [[*tokenizer.encode(text, add_special_tokens=False), EOS] for text in replies]
        self._turns = {}

    async def sample(self, prompt, n, max_new_tokens, temperature):
        turn = max((t for seen, t in self._turns.items() if prompt.tobytes().startswith(seen)), default=0)
        ids = np.array(self._replies[turn][:max_new_tokens], np.int32)
        self._turns[np.concatenate([prompt, ids]).tobytes()] = turn + 1
        reason = "stop" if ids[-1] == EOS else "length"
        return [scored(ids, [-1.0] * len(ids), 0).model_copy(update={"finish_reason": reason})]


class Table:
    def __init__(self, config, info, episodes):
        self.config, self.info, self.episodes, self.tokenizer = config, info, episodes, info.tokenizer

    def use(self, engine):
        self.episodes.use(engine, defaultdict(float))

    def task(self, row=None, **fields):
        row, layout = {"prompt": "go", **(row or {})}, self.config.data.layout()
        prompt = PromptMaker(self.config, self.info, layout).make(row, "row", recognise(layout, [row], "", False))
        sampling = self.config.sampling.model_dump() | {"group_size": 1}
        return Task(**{"id": "1", "prompt": prompt, "version": 0, **sampling, **fields})

    async def play(self, row=None, **fields):
        return await self.episodes.play(Group(task=self.task(row, **fields)))


@contextlib.asynccontextmanager
async def episodes_of(folder, model, stop_ids=(EOS,), **sections):
    values = {
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": "unused.jsonl"},
        "rewards": [{"use": "finished"}],
        "sampling": {"max_new_tokens": 900},
    }
    config = build_config(merged(values, sections), folder)
    info = load_model_info(config.model)
    length = min(config.data.max_prompt_tokens + config.longest_completion, info.context_length)
    settings = Settings(
        config=config, dtype="float32", context_length=length, stop_ids=list(stop_ids), files=info.files()
    )
    async with open_episodes(settings, model) as episodes:
        yield Table(config, info, episodes)
