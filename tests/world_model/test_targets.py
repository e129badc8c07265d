"""Each target belongs to its observation, on an episode worked by hand; and the language model's loss."""

import math

import pytest
import torch

from common.world_model.network import stacked
from learner.algorithms.priorzero.algorithm import PriorZero
from learner.policy.model_info import load_model_info
from learner.policy.policy import Policy
from learner.trainer import train_step
from learner.world_model.episodes import trajectories_of
from learner.world_model.losses import losses
from learner.world_model.targets import commands_of, predict, targets
from learner.world_model.trainer import Critique
from tests.support.policies import gradients, ordinary_copy, plain_results, row
from tests.support.world_model import config_of, scored_of, trainer_of, turn_of

pytestmark = pytest.mark.quick

# At "hall" the player goes north and earns 1. That leads to "yard", and so on.
TURNS = [
    turn_of(["north", "south"], [3, 1], 0, "yard", 1),
    turn_of(["dig", "north", "wait"], [1, 1, 2], 2, "night", 0),
    turn_of(["sleep"], [4], 0, "morning", -2),
    turn_of(["wait", "dig"], [0, 4], 1, "gold", 4),
]
COLUMNS = ["north", "south", "dig", "wait", "sleep", "fly"]


def close(values):
    return pytest.approx(values, abs=1e-5)


@pytest.fixture
def config(encoder):
    return config_of(encoder, search={"history": 2, "discount": 0.5}, target_turns=2, width=16)


@pytest.fixture
def trainer(config):
    """Its heads are random, so that predictions differ from turn to turn."""
    trainer = trainer_of(config)
    torch.manual_seed(0)
    for network in (trainer.network, trainer.target):
        for head in (network.value, network.reward, network.policy, network.admissible, network.end):
            torch.nn.init.normal_(head.weight, std=0.3)
    trainer.step([scored_of("hall", TURNS), scored_of("air", [turn_of(["fly"], [1], 0, "sky", 0)])], 0)
    return trainer


@torch.no_grad()
def last_hidden(network, embeddings, first_turn, *recent):
    """The network on one unpadded sequence, whose tokens are made one by one."""
    vectors = stacked(["prompt 1", "hall"], embeddings)
    goal = network.goal(((vectors - network.centre[:2]) / network.spread).flatten())
    tokens = [torch.nn.functional.layer_norm(goal, goal.shape)]
    for place, text in enumerate(recent):
        project = network.latents if place % 2 else network.action_tokens
        tokens.append(project(stacked([text], embeddings))[0])
    return network(torch.stack(tokens)[None], [first_turn])[0, -1]


WINDOWS = [
    (0,),
    (0, "north", "yard"),
    (0, "north", "yard", "wait", "night"),
    (1, "wait", "night", "sleep", "morning"),  # the first turn has left the window
]


def values_of(network, embeddings):
    return [network.mean(network.value(last_hidden(network, embeddings, *w))).item() for w in WINDOWS]


def by_hand(trainer):
    """Two rewards, and then the target network's value two turns later, at a discount of a half."""
    later = values_of(trainer.target, trainer.buffer.embeddings)
    assert abs(later[2] - later[3]) > 0.01
    return [1 + 0.5 * 0 + 0.25 * later[2], 0 + 0.5 * -2 + 0.25 * later[3], -2 + 0.5 * 4, 4]


def test_the_targets_of_an_episode_worked_by_hand(config, trainer):
    embeddings, samples = trainer.buffer.embeddings, [(trainer.buffer.trajectories[0], t) for t in range(4)]
    assert commands_of(samples, ["fly", "dig"]) == COLUMNS
    wanted = targets(trainer.target, samples, COLUMNS, embeddings, config.algorithm.needs.search)
    assert wanted.value.tolist() == close(by_hand(trainer))
    assert (wanted.reward.tolist(), wanted.end.tolist()) == ([1, 0, -2, 4], [0, 0, 0, 1])
    assert wanted.policy.tolist() == [
        [0.75, 0.25, 0, 0, 0, 0],
        [0.25, 0, 0.25, 0.5, 0, 0],
        [0, 0, 0, 0, 1, 0],
        [0, 0, 1, 0, 0, 0],
    ]
    valid = [{COLUMNS[column] for column in own.nonzero()} for own in wanted.admissible]
    assert valid == [{"north", "south"}, {"dig", "north", "wait"}, {"sleep"}, {"wait", "dig"}]
    assert wanted.latent.equal(
        trainer.target.latents(stacked(["yard", "night", "morning", "gold"], embeddings))
    )


def test_a_state_is_predicted_before_its_action_and_a_transition_after_it(trainer):
    network, embeddings = trainer.network, trainer.buffer.embeddings
    samples = [(trainer.buffer.trajectories[0], turn) for turn in range(4)]
    predicted = predict(network, samples, COLUMNS, embeddings, history=2)
    for turn, (window, action) in enumerate(zip(WINDOWS, ["north", "wait", "sleep", "dig"], strict=True)):
        state = network.state(last_hidden(network, embeddings, *window))
        transition = network.transition(last_hidden(network, embeddings, *window, action))
        torch.testing.assert_close(predicted.value[turn], state.value)
        for name, expected in transition._asdict().items():
            torch.testing.assert_close(getattr(predicted, name)[turn], expected)


def test_the_losses_of_an_untrained_model(config):
    trainer, (trajectory,) = trainer_of(config), trajectories_of(scored_of("hall", TURNS), config)
    embeddings = trainer._encoder.embed([*trajectory.view.texts, "fly"])
    samples, search = [(trajectory, turn) for turn in range(4)], config.algorithm.needs.search
    predicted = predict(trainer.network, samples, COLUMNS, embeddings, 2)
    found = losses(trainer.network, predicted, targets(trainer.target, samples, COLUMNS, embeddings, search))
    assert [found[name].item() for name in ("value", "reward", "end")] == close(
        list(map(math.log, (21, 21, 2)))
    )
    assert found["policy"].item() == close(math.log(2 * 3 * 1 * 2) / 4), "even over the valid actions alone"
    assert found["admissible"].item() == close((8 * math.log1p(math.e**2) + 16 * math.log1p(math.e**-2)) / 8)


@pytest.mark.parametrize("largest", [0.003, 1, 700])
def test_the_bins_stand_for_any_value_up_to_the_largest(config, largest):
    network = trainer_of(config).network
    network.largest.fill_(largest)
    values = largest * torch.tensor([-1, -0.123, 0, 0.5, 1], dtype=torch.float64)
    assert network.mean(network.two_hot(values).log()).tolist() == pytest.approx(values, abs=1e-6 * largest)


def test_an_advantage_is_the_target_less_the_value_predicted_before_the_step(trainer):
    predicted, wanted = values_of(trainer.network, trainer.buffer.embeddings), by_hand(trainer)
    critique, metrics = trainer.step([scored_of("hall", TURNS[:2], total=None), scored_of("hall", TURNS)], 1)
    (unscored,), (advantages,) = critique.advantages
    assert advantages == close([target - value for target, value in zip(wanted, predicted, strict=True)])
    assert metrics["world_model/value_error"] == close(sum(map(abs, advantages)) / 4)
    assert [math.isnan(value) for value in unscored] == [True] * 2
    assert (metrics["world_model/left_out_episodes"], metrics["world_model/buffer_turns"]) == (1, 9)


@pytest.mark.parametrize(
    ("ending", "end", "goes_on"), [("turn_limit", 0, 0), ("token_limit", 1, 0), ("time_limit", 0, 1)]
)
def test_only_an_episode_that_ran_out_of_time_has_a_future(config, trainer, ending, end, goes_on):
    (trajectory,) = trajectories_of(scored_of("hall", TURNS[:3], ending, total=9), config)
    assert trajectory.rewards == [1, 0, 8], "other rewards come with the last turn"
    embeddings, samples = trainer.buffer.embeddings, [(trajectory, turn) for turn in range(3)]
    wanted = targets(trainer.target, samples, COLUMNS, embeddings, config.algorithm.needs.search)
    *_, third, last = values_of(trainer.target, embeddings)
    assert abs(last) > 0.01
    expected = [1 + 0.25 * third, 0.5 * 8 + 0.25 * goes_on * last, 8 + 0.5 * goes_on * last]
    assert (wanted.value.tolist(), wanted.end.tolist()) == (close(expected), [0, 0, end])


@pytest.mark.parametrize("record", [5, 100])
def test_a_record_return_widens_the_bins_and_changes_no_prediction(encoder, trainer, record):
    trainer.configure(config_of(encoder, search={"history": 2}, learning_rate=1e-12, updates_per_step=1))
    samples = [(trainer.buffer.trajectories[0], turn) for turn in range(4)]

    def predictions():
        return [
            value
            for network in (trainer.network, trainer.target)
            for found in [predict(network, samples, COLUMNS, trainer.buffer.embeddings, 2)]
            for value in network.mean(torch.cat([found.value, found.reward])).tolist()
        ]

    usual, rich = scored_of("hall", TURNS), scored_of("mine", [turn_of(["dig"], [1], 0, "gold", record)])
    advantages, before = trainer.step([usual], 1)[0].advantages, predictions()
    assert trainer.network.scale == 4 and max(map(abs, before)) > 1
    with_record = trainer.step([usual, rich], 2)[0].advantages
    assert record <= trainer.network.scale == trainer.target.scale
    assert with_record[0][0] == pytest.approx(advantages[0][0], abs=0.05)
    assert predictions() == pytest.approx(before, abs=0.1)


@pytest.mark.parametrize("target", ["choice", "visits"])
def test_the_language_models_gradient_has_the_advantages_the_clip_and_the_kl(tiny_model, encoder, target):
    config = config_of(encoder, model=tiny_model, search={"target": target})
    policy, turns = Policy(config, load_model_info(config.model)), TURNS[:2] + TURNS[3:]
    reference = ordinary_copy(policy, tiny_model)
    with torch.no_grad():
        for weight in policy._parameters.values():
            weight += 0.03 * torch.randn_like(weight)
    policy.update, batch, given = lambda rate: 1.0, [scored_of("hall", turns)], torch.tensor([0.3, -0.5, 0.1])

    def step(warming_up):
        return train_step(
            PriorZero(config, None), policy, batch, 0, 1, Critique([[given.tolist()]], warming_up)
        )

    assert (step(warming_up=True).updates, {p.grad for p in policy._parameters.values()}) == (0, {None})
    result, model, loss = step(warming_up=False), ordinary_copy(policy, tiny_model), 0
    for turn, advantage in zip(turns, (given - given.mean()) / (given.std() + 1e-4), strict=True):
        decision = turn.decision
        scores = torch.cat([plain_results(model, row([7, 8], ids))[0] for ids in decision.actions])
        own, shares = scores[decision.chosen], torch.tensor(decision.visits) / 4
        ratio = (own + 1).exp()  # the sampler's log-prob was -1
        drift = plain_results(reference, row([7, 8], decision.actions[decision.chosen]))[0].detach() - own
        loss += 0.5 * -(own if target == "choice" else scores.log_softmax(0) @ shares)
        loss += 0.3 * -min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        loss += 0.01 * (drift.exp() - drift - 1).sum()
    (loss / 3).backward()
    assert result.metrics["loss"] == close(loss.item() / 3)
    assert result.metrics["kl"] > 1e-3
    for name, gradient in gradients(policy).items():
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, atol=1e-5, rtol=1e-3)
