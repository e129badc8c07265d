"""The tree search on exact dynamics, and in a model that has learned a game without `clone()`."""

import asyncio
import random

import pytest
import torch

from actors.world_model.imagination import Imagination
from actors.world_model.searcher import Request
from actors.world_model.tree import Outcome, Tree, simulate
from common.world_model.network import stacked
from common.world_model.view import View
from tests.support.vault import BACK, ON, Vault
from tests.support.world_model import config_of, mean_return, play_vault, searcher_of, trainer_of


def corridor(moves):
    """Action 0 pays 0.1 and ends the episode. Three times action 1 pays 1. It knows no values."""
    return [
        Outcome(place + 1, 0, 1, 0, [0.5, 0.5]) if on and place < 2 else Outcome(None, on or 0.1, 0, 9, [])
        for place, on in moves
    ]


@pytest.mark.quick
def test_trees_in_lockstep_share_batches_and_find_a_distant_reward():
    def trees(*priors):
        return [Tree(Outcome(0, 0, 1, 0, prior), 0.9, 1, random.Random(0)) for prior in priors]

    batches, together, (alone,) = [], trees([0.7, 0.3], [0.1, 0.9], [1.0]), trees([0.7, 0.3])
    simulate(together, lambda moves: batches.append(len(moves)) or corridor(moves), 100)
    simulate([alone], corridor, 100)
    assert together[0].visits == alone.visits
    assert alone.visits[1] > 50 and sum(alone.visits) == 100
    assert (batches[0], sum(batches)) == (3, 6 + 6 + 1), "each action is asked about once"


@pytest.mark.quick
def test_values_that_differ_by_noise_leave_the_choice_to_the_prior():
    tree = Tree(Outcome(0, 0, 1, 0, [0.2, 0.7, 0.1]), 0.9, 0.01, random.Random(0))
    simulate([tree], lambda moves: [Outcome(None, 1e-5 * action, 0, 0, []) for _, action in moves], 25)
    assert tree.visits == [5, 18, 2]


def first_turn(seed, prior=(0.25,) * 4):
    game = Vault()
    return Request(View("prompt 1", [game.reset(seed)], [game.valid_actions()], []), list(prior), False, 0)


@pytest.mark.quick
def test_episodes_that_ask_together_are_searched_together_and_one_may_leave(encoder, tmp_path):
    config = config_of(encoder, width=16)
    searcher, batches = searcher_of(trainer_of(config), config, tmp_path), []
    search_all = searcher.search_all
    searcher.search_all = lambda requests: batches.append(len(requests)) or search_all(requests)

    async def main():
        priors = [[float(place == best) for place in range(4)] for best in range(4)]
        jobs = [asyncio.create_task(searcher.search(first_turn(0, prior))) for prior in priors]
        while not batches:
            await asyncio.sleep(0)
        jobs.pop().cancel()
        found = await asyncio.gather(*jobs)
        with pytest.raises(ValueError, match="broadcast"):
            await searcher.search(first_turn(0, [0.5, 0.5]))
        return [*found, await searcher.search(first_turn(0, priors[3]))]

    for best, (visits, seconds) in enumerate(asyncio.run(main())):
        # Half of the root's prior is the language model's, and half the untrained policy's.
        assert (visits[best], sorted(visits)) == (16, [3, 3, 3, 16])
        assert seconds.keys() == {"encoder", "search"}
    assert batches == [4, 1, 1]


@pytest.mark.quick
def test_a_search_is_the_same_while_an_engine_loads_a_model_in_bfloat16(encoder, tmp_path):
    """Some swaps call `from_pretrained`, which sets the default dtype of every thread meanwhile."""
    config = config_of(encoder, width=16)
    torch.nn.init.normal_((trainer := trainer_of(config)).network.value.weight)
    searcher, request = searcher_of(trainer, config, tmp_path), first_turn(0)
    view = View("go", ["a", "b"], [["x"], ["x"]], ["x"])

    def search():
        searcher._embeddings.clear()
        (root,) = searcher._imagination.roots([view], searcher._embed(view.texts), 4)
        return root.value, searcher.search_all([request])[0].visits

    expected = search()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert search() == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.quick
@torch.no_grad()
def test_an_imagined_turn_is_read_as_the_real_one_would_be(encoder):
    """With the true latents in place of the predicted ones, also once the window slides."""
    network = trainer_of(config_of(encoder, width=16)).network
    torch.nn.init.normal_(network.value.weight)
    network.admissible.bias[-1] = 2
    view = View("go", ["a", "b", "c", "d", "e"], [["x"]] * 4, ["x"] * 4)
    embeddings = trainer_of(config_of(encoder))._encoder.embed(view.texts)
    model, transition = Imagination(network, history=2), network.transition

    def real(turn):
        seen = View("go", view.observations[: turn + 1], [["x"]] * (turn + 1), ["x"] * turn)
        return model.roots([seen], embeddings, max_turns=4)[0]

    outcome = real(0)
    for turn, observation in enumerate(view.observations[1:], 1):
        latent = network.latents(stacked([observation], embeddings))
        network.transition = lambda hidden, latent=latent: transition(hidden)._replace(latent=latent)
        (outcome,) = model([(outcome.state, 0)])
        assert outcome.value == pytest.approx(real(turn).value, abs=1e-5)
        assert (outcome.goes_on, outcome.prior) == ((0.5, [1]) if turn < 4 else (0, []))


def test_the_search_learns_a_reward_three_turns_ahead_and_finds_it_by_looking_ahead(encoder, tmp_path):
    config = config_of(encoder, width=64, learning_rate=1e-3)
    trainer = trainer_of(config)
    searcher = searcher_of(trainer, config, tmp_path)
    assert mean_return(play_vault(searcher, range(30), explore=False)) < 0.3
    for version in range(40):
        _, metrics = trainer.step(play_vault(searcher, range(16 * version, 16 * version + 16), True), version)
        searcher._imagination = Imagination(trainer.network, 5)
        trainer.network.train()
    assert mean_return(play_vault(searcher_of(trainer, config, tmp_path), range(3), explore=False)) == 1
    assert metrics["world_model/reward_error"] < 0.05
    for name in ("observation_accuracy", "end_accuracy", "admissible_overlap"):
        assert metrics[f"world_model/{name}"] > 0.9

    # Without values and a policy, only the imagined turns can tell the keys apart. Their commands have
    # not been valid in this episode yet.
    for head in (trainer.network.value, trainer.network.policy):
        torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    blind = searcher_of(trainer, config_of(encoder, search={"simulations": 200}, prior_weight=1), tmp_path)
    assert not {ON, BACK} & set(first_turn(0).view.texts)
    found = blind.search_all([first_turn(seed, [1 / 3] * 3 + [0]) for seed in range(3)])
    assert [visits.index(max(visits)) for visits, _ in found] == [0, 1, 2]
