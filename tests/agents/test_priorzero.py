"""PriorZero's formulas against worked examples, its search, and its gradient against plain autograd."""

import math
import random

import numpy as np
import pytest
import torch

from actors.environments.search import Search, prior_of, selection_scores
from common.config import Config, build_config
from common.errors import InputError
from common.messages import Completion, Decision, Episode, Group, Scored, Scores, Turn
from learner.algorithms.priorzero.algorithm import PriorZero, return_losses, visit_loss
from learner.algorithms.turn_rewards import returns_to_go
from learner.policy.interface import SequenceOutput
from learner.policy.model_info import load_model_info
from learner.policy.policy import Policy
from learner.trainer import train_step
from tests.support.groups import task
from tests.support.policies import gradients, ordinary_copy, plain_results, row

LOG_PROBS = [[-0.2, -0.4], [-1, -0.5, -0.3], [-2.0, -1.0]]
SCORES = [-0.3, -0.6, -1.5]


def close(values):
    return pytest.approx(values, abs=1e-5)


def config_of(model="model", rewards=(), learner=None, **priorzero):
    return Config.model_validate(
        {
            "model": {"name": str(model), "dtype": "float32"},
            "data": {"train": "unused.jsonl"},
            "environment": {"use": "game.py:Game"},
            "rewards": list(rewards),
            "sampling": {"temperature": 0.5},
            "algorithm": {"name": "priorzero", "priorzero": priorzero},
            "learner": learner or {},
        }
    )


def group_of(*episodes, **other_rewards):
    """Each episode is a list of ((prompt, decision), the sampler's log-probs, reward)."""
    completions = []
    for turns in episodes:
        completion, recorded = Completion.empty(), []
        for (prompt, decision), log_probs, reward in turns:
            ids = decision.actions[decision.chosen]
            action = Completion.of(ids, log_probs, [(0, len(ids))], "stop")
            completion = completion.followed_by(action, np.int32(prompt))
            recorded.append(Turn(reply="", reward=reward, decision=decision))
        episode = Episode(observation="", turns=recorded, ending="done")
        completions.append(completion.model_copy(update={"episode": episode}))
    returns = [sum(reward for _, _, reward in turns) for turns in episodes]
    group = Group(task=task(1, group_size=len(episodes)), completions=completions)
    return Scored(group=group, scores=Scores(rewards={"environment": returns, **other_rewards}))


def test_the_prior():
    assert prior_of(SCORES, 1) == close([0.489713, 0.362788, 0.147499])
    assert prior_of(SCORES, 2) == close([0.415020, 0.357211, 0.227768])
    assert prior_of(SCORES, 0) == [1, 0, 0]
    assert prior_of([-7.0], 1) == [1]
    assert prior_of([-1.0, math.nan, -math.inf], 1) == [1, 0, 0]
    assert prior_of([math.nan, -math.inf], 1) == [0.5, 0.5]


def test_the_selection_rule():
    scores = selection_scores([0.2, 0.6, 0], prior_of(SCORES, 1), [3, 1, 0])
    assert scores == close([0.506133, 1.053578, 0.368822])


def test_the_loss_on_visit_shares():
    assert float(visit_loss(torch.tensor(SCORES), torch.tensor([0.2, 0.7, 0.1]), 1)) == close(1.043936)


def test_the_clipped_loss_stops_paying_beyond_its_range():
    scores = torch.tensor([1.5, 0.5, 1.5, 1.1]).log().requires_grad_()
    losses = return_losses(scores, torch.zeros(4), torch.tensor([1.0, -1, -1, 1]), 0.2)
    losses.sum().backward()
    assert losses.tolist() == close([-1.2, 0.8, 1.5, -1.1])
    assert scores.grad.tolist() == close([0, 0, 1.5, -1.1])


class Fixed:
    """A policy with the worked example's log-probs, which runs each row as a micro-batch of its own."""

    updates = 0

    def backward(self, rows, loss, entropy_gradient=False):
        found = [torch.tensor(LOG_PROBS[each.tokens[0]]) for each in rows]
        self.loss = sum(float(loss([index], values, values)) for index, values in enumerate(found))
        return [SequenceOutput(values, values) for values in found]

    def update(self, learning_rate):
        self.updates += 1
        return 1.0


def worked_episode(rewards):
    actions = [[index] * len(values) for index, values in enumerate(LOG_PROBS)]
    fields = {"actions": actions, "prior": [0.5, 0.3, 0.2], "visits": [1, 1, 1]}
    return [(([2], Decision(**fields, chosen=i)), LOG_PROBS[i], reward) for i, reward in enumerate(rewards)]


@pytest.mark.parametrize("paid_by", ["the environment", "a reward function"])
def test_the_worked_example_of_the_loss(paid_by):
    assert returns_to_go([0, 0, 1], 0.9) == close([0.81, 0.9, 1])
    if paid_by == "the environment":
        config, group = config_of(), group_of(worked_episode([0, 0, 1]))
    else:
        config = config_of(rewards=[{"use": "finished", "weight": 0.5}])
        group = group_of(worked_episode([0, 0, 0]), finished=[2.0])
    policy = Fixed()
    result = train_step(PriorZero(config, None), policy, [group], 0, 1e-3)
    assert result.advantages == [close([-0.980971])]
    assert result.metrics["priorzero/supervised_loss"] == close(0.8)
    assert result.metrics["priorzero/return_loss"] == close(0.402899)
    assert [result.metrics["loss"], policy.loss] == close([0.520870] * 2)
    assert policy.updates == result.updates == 1


def test_a_batch_of_one_turn_has_no_advantage():
    result = train_step(PriorZero(config_of(), None), Fixed(), [group_of(worked_episode([1]))], 0, 1e-3)
    assert (result.metrics["priorzero/return_loss"], result.metrics["loss"]) == (0, close(0.15))


@pytest.mark.parametrize("budget", [1, 4096])
@pytest.mark.parametrize(("target", "clip"), [("choice", None), ("visits", 0.2)])
def test_the_gradient_is_that_of_the_whole_loss_however_the_rows_are_split(tiny_model, target, clip, budget):
    dice = np.random.default_rng(0)

    def turn(reward):
        actions = [dice.integers(2, 250, dice.integers(1, 5)) for _ in range(3)]
        fields = {"prior": [0.2, 0.3, 0.5], "visits": [1, 6, 3], "chosen": int(dice.integers(3))}
        decision = Decision(actions=actions, **fields)
        return (
            (dice.integers(2, 250, 9), decision),
            [dice.uniform(-6, -5.2)] * len(actions[decision.chosen]),
            reward,
        )

    episodes = [[turn(0), turn(1)], [turn(0.5)], [turn(0), turn(0), turn(0)]]
    config = config_of(tiny_model, learner={"micro_batch_tokens": budget}, target=target, clip=clip)
    policy = Policy(config, load_model_info(config.model))
    policy.update = lambda rate: 1.0
    result = train_step(PriorZero(config, None), policy, [group_of(*episodes)], 0, 1e-3)

    model, returns = ordinary_copy(policy, tiny_model), torch.tensor([0.9, 1, 0.5, 0, 0, 0])
    advantages, loss = (returns - returns.mean()) / (returns.std() + 1e-4), 0
    for ((prompt, decision), sampler, _), advantage in zip(sum(episodes, []), advantages, strict=True):  # noqa: RUF017
        scores = torch.stack([plain_results(model, row(prompt, a))[0].mean() for a in decision.actions])
        own, ratio = scores[decision.chosen], (scores[decision.chosen] - sampler[0]).exp()
        if target == "choice":
            loss += 0.5 * -own + 0.3 * -advantage * own
        else:
            loss += 0.5 * -((scores / 0.5).log_softmax(0) @ torch.tensor([0.1, 0.6, 0.3]))
            loss += 0.3 * -min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    (loss / 6).backward()
    assert result.metrics["loss"] == close(loss.item() / 6)
    for name, gradient in gradients(policy).items():
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, atol=1e-5, rtol=1e-3)


class Corridor:
    """`quit` pays 0.1 at once. Three times `on` pays 1."""

    def __init__(self, place=0):
        self.place = place

    def valid_actions(self):
        return ["quit", "on"]

    def advance(self, action):
        self.place += 1
        return (0.1, True) if action == "quit" else (float(self.place == 3), self.place == 3)

    def clone(self):
        return Corridor(self.place)

    def close(self):
        pass


def test_the_search_overrules_the_prior_only_for_a_reward_within_reach():
    def visits(horizon, simulations=200):
        corridor = Corridor()
        found = Search(simulations, 5, 0.9, horizon, random.Random(0)).visits(
            corridor, {"quit": 0.7, "on": 0.3}
        )
        assert (sum(found), corridor.place) == (simulations, 0)
        return found

    assert visits(horizon=3)[1] > 100 > visits(horizon=2)[1]
    assert visits(horizon=3, simulations=1) == [1, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["environment=null"], "priorzero searches in an environment"),
        (["algorithm.loss=cispo"], "algorithm.loss would have no effect: PriorZero"),
        (["environment.max_turn_tokens=4"], "writes no replies"),
        (
            ["algorithm.name=grpo", "algorithm.priorzero.history=2"],
            "algorithm.priorzero would have no effect",
        ),
        (["algorithm.name=jepo"], "cannot train on episodes"),
        (["environment.use=null"], "name an environment in `use`, functions in `tools`"),
        (["data.train.0.system_prompt=hello"], "move a source's system_prompt to data.system_prompt"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(tmp_path, overrides, message):
    values = {"model": "m", "data": {"train": "t.jsonl"}, "environment": {"use": "textworld"}}
    with pytest.raises(InputError, match=message):
        build_config(values, tmp_path, ["algorithm.name=priorzero", *overrides])
