"""A world model's trainer and a searcher in one process, with a uniform prior for the language model's."""

import random
from types import SimpleNamespace

import numpy as np

from actors.world_model.searcher import Request, Searcher
from common.config import Config
from common.messages import Completion, Decision, Episode, Group, Scored, Scores, Turn
from common.world_model.view import View
from learner.world_model.trainer import WorldModelTrainer
from tests.support.groups import task
from tests.support.vault import Vault

MAX_TURNS = 4


def config_of(encoder, seed=0, model="model", search=(), algorithm=(), **world_model):
    priorzero = {"world_model": {"encoder": str(encoder), **world_model}, **dict(search)}
    return Config.model_validate(
        {
            "run": {"seed": seed},
            "model": {"name": str(model), "dtype": "float32"},
            "data": {"train": "unused.jsonl"},
            "environment": {"use": "vault.py:Vault", "max_turns": MAX_TURNS},
            "algorithm": {"name": "priorzero", "priorzero": priorzero, **dict(algorithm)},
        }
    )


def trainer_of(config):
    return WorldModelTrainer(config, SimpleNamespace(commits={}))


def searcher_of(trainer, config, folder):
    trainer.save_model(folder)
    searcher = Searcher(config.algorithm.needs.search, MAX_TURNS, folder)
    searcher.load()
    return searcher


def turn_of(valid, visits, chosen, observation, reward):
    ids, prior = [[2 + place] for place in range(len(valid))], [1 / len(valid)] * len(valid)
    decision = Decision(actions=ids, prior=prior, visits=visits, chosen=chosen)
    fields = {"observation": observation, "reward": reward, "valid_actions": valid}
    return Turn(reply=valid[chosen], decision=decision, **fields)


def scored_of(observation, turns, ending="done", total="sum"):
    completion = Completion.empty()
    for turn in turns:
        action = Completion.of(turn.decision.actions[turn.decision.chosen], [-1.0], [(0, 1)], "stop")
        completion = completion.followed_by(action, np.int32([7, 8]))
    episode = Episode(observation=observation, turns=turns, ending=ending)
    completion = completion.model_copy(update={"episode": episode, "finish_reason": "stop"})
    total = sum(turn.reward for turn in turns) if total == "sum" else total
    group = Group(task=task(1, group_size=1), completions=[completion])
    return Scored(group=group, scores=Scores(rewards={"environment": [total]}))


def play_vault(searcher, seeds, explore):
    """All games at once. Returns a scored group for each."""
    dice, prompt = random.Random(str(seeds)), task(1).prompt
    games = [(game := Vault(), game.reset(seed), []) for seed in seeds]
    running = games
    while running:
        requests = []
        for game, first, turns in running:
            (view := View.of(prompt, first, turns)).valid_actions.append(valid := game.valid_actions())
            requests.append(Request(view, [1 / len(valid)] * len(valid), explore, dice.getrandbits(32)))
        going_on = []
        for (game, first, turns), (visits, _) in zip(running, searcher.search_all(requests), strict=True):
            valid, places = game.valid_actions(), range(len(visits))
            best = max(places, key=lambda place: (visits[place], dice.random()))
            chosen = dice.choices(places, visits)[0] if explore else best
            observation, reward, done = game.step(valid[chosen])
            turns.append(turn_of(valid, visits, chosen, observation, reward))
            going_on += [] if done else [(game, first, turns)]
        running = going_on
    return [scored_of(first, turns) for _, first, turns in games]


def mean_return(groups):
    return sum(scored.scores.rewards["environment"][0] for scored in groups) / len(groups)
