"""A generator's episodes without Redis: real processes and templates, and a real or a scripted engine."""

import contextlib
import json
from collections import defaultdict

import numpy as np
import torch

from actors.engines.drafts import scored
from actors.environments.episodes import open_episodes
from actors.weights.scratch import model_folder
from common.config import build_config
from common.messages import Group, Scored, Scores, Settings, Task, decode, encode
from common.sampling import training_options
from learner.algorithms import make_algorithm
from learner.data.columns import recognise
from learner.data.prompts import PromptMaker
from learner.policy.image_support import settled
from learner.policy.model_info import load_model_info
from learner.policy.policy import Policy
from learner.trainer import train_step
from tests.support.engines import STOP_IDS
from tests.support.models import EOS
from tests.support.pipeline import merged
from tests.support.policies import gradients, ordinary_copy


def tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted:
    """Gives each episode these replies in turn. It tells the turn by the replies in the prompt."""

    capacity = 64

    def __init__(self, tokenizer, replies):
        self._replies = [[*tokenizer.encode(text, add_special_tokens=False), EOS] for text in replies]
        self._turns = {}

    async def sample(self, prompt, n, max_new_tokens, temperature, options):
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
        prompt = PromptMaker(self.config, self.info, layout).make(
            row, "row", recognise(layout, [row], "", False)
        )
        sampling = self.config.sampling.model_dump() | {
            "group_size": 1,
            "options": training_options(self.config),
        }
        return Task(**{"id": "1", "prompt": prompt, "version": 0, **sampling, **fields})

    async def play(self, row=None, **fields):
        return await self.episodes.play(Group(task=self.task(row, **fields)))


@contextlib.asynccontextmanager
async def episodes_of(folder, model, /, stop_ids=(EOS,), **sections):
    values = {
        "model": {"name": str(model), "dtype": "float32"},
        "data": {"train": "unused.jsonl"},
        "rewards": [{"use": "finished"}],
        "sampling": {"max_new_tokens": 900},
    }
    config = build_config(merged(values, sections), folder)
    info = load_model_info(config.model)
    config = settled(config, info)
    length = min(config.data.max_prompt_tokens + config.longest_completion, info.context_length)
    settings = Settings(
        config=config, dtype="float32", context_length=length, stop_ids=list(stop_ids), files=info.files()
    )
    with model_folder(settings.files) as served:
        async with open_episodes(settings, served) as episodes:
            yield Table(config, info, episodes)


_ECHO = """
class Echo:
    def reset(self):
        return "begin"

    def step(self, action):
        return f"you wrote {len(action)}", 0, False
"""


def check_exact_tokens(bench, folder):
    """Play episodes of three turns with a swap after each of the first two, and train on them."""
    (folder / "echo.py").write_text(_ECHO)
    first, requests = bench.version, []
    weights = bench.sources[bench.models.index(bench.model_at[first])]
    settings = {
        "environment": {"use": "echo.py:Echo", "max_turns": 3, "max_turn_tokens": 12},
        "rewards": [],
        "algorithm": {"loss": "ppo"},  # which is worked out by hand below
        "sampling": {"max_new_tokens": 100, "temperature": 0.8},
    }

    class Recording:
        capacity = 8

        async def sample(self, prompt, *others):
            (reply,) = await bench.engine.sample(prompt, *others)
            requests.append((prompt, reply))
            if len(requests) % 3:
                await bench.swap()
            return [reply]

    async def play():
        async with episodes_of(folder, weights, STOP_IDS, **settings) as table:
            table.use(Recording())
            return table, [*await table.play(version=first), *await table.play(version=first)]

    table, completions = bench.run(play())
    group = Group(task=table.task(group_size=2, version=first), completions=completions)
    scored = decode(encode(Scored(group=group, scores=Scores(rewards={"environment": [1.0, 0.0]}))), Scored)
    # The two sets of weights alternate, so the learner has those of each first and third turn.
    policy, seen = Policy(table.config, table.info), {}
    backward, policy.update = policy.backward, lambda rate: 1.0

    def watched(rows, loss, **options):
        seen.update(rows=rows, results=backward(rows, loss, **options))
        return seen["results"]

    policy.backward = watched
    train_step(make_algorithm(table.config, table.info), policy, [scored], bench.version, 0)

    model, loss, second_turn_gaps = ordinary_copy(policy, weights), 0, []
    for number, (row, result) in enumerate(zip(seen["rows"], seen["results"], strict=True)):
        turns, ids = requests[3 * number : 3 * number + 3], [*row.prompt, *row.tokens]
        places = [len(prompt) + i for prompt, reply in turns for i in range(len(reply.token_ids))]
        for prompt, reply in turns:
            assert ids[: len(prompt) + len(reply.token_ids)] == [*prompt, *reply.token_ids]
        assert (np.flatnonzero(row.mask) + len(row.prompt)).tolist() == places
        assert table.tokenizer.decode(row.tokens[~row.mask]).count("you wrote") == 2

        completion, (_, second), (_, third) = scored.group.completions[number], *turns[1:]
        sampler = np.concatenate([reply.sampler_logps for _, reply in turns])
        labels = np.repeat(*zip(*completion.spans, strict=True))[row.mask]
        assert completion.sampler_logps[row.mask].tolist() == sampler.tolist()
        assert labels.tolist() == [first + 2 * number + t for t in range(3) for _ in turns[t][1].token_ids]
        gaps = np.abs(result.logps.numpy() - sampler)[::-1]
        assert gaps[: len(third.token_ids)].max() < 1e-3
        second_turn_gaps += gaps[len(third.token_ids) :][: len(second.token_ids)].tolist()

        # The same loss by hand, in which only the places that the engine sampled have a term.
        logits = model(torch.tensor([ids]).long()).logits[0, np.array(places) - 1]
        now = (logits / 0.8).log_softmax(-1)[range(len(places)), [ids[place] for place in places]]
        truncated = (now.detach() - torch.from_numpy(sampler)).exp().clamp(max=2)
        loss -= (0.5 - number) / (0.5**0.5 + 1e-4) * (truncated * now).sum()
    assert max(second_turn_gaps) > 0.1
    (loss / sum(len(reply.token_ids) for _, reply in requests)).backward()
    for name, gradient in gradients(policy).items():
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, atol=1e-4, rtol=1e-3)
