"""The replay buffer, the encoder, checkpoints and settings."""

from collections import Counter

import numpy as np
import pytest
import torch

from actors.environments.busy_clock import BusyClock
from common.config import build_config
from common.errors import InputError
from common.messages import Turn
from common.world_model.encoder import Encoder
from common.world_model.view import View
from learner.storage.changes import refuse_fixed_changes
from rollstream.play import play
from tests.support.groups import task
from tests.support.models import make_tiny_encoder
from tests.support.world_model import config_of, scored_of, trainer_of, turn_of

pytestmark = pytest.mark.quick

SMALL = {"width": 16, "updates_per_step": 2, "batch_size": 8}


def batch(number):
    turns = [turn_of([f"a{number}", "b"], [1, 2], t % 2, f"room {number} {t} \ud800", t) for t in range(3)]
    turns[-1] = turns[-1].model_copy(update={"reward": 2.0**number})  # so the bins keep widening
    return [scored_of(f"start {number}", turns), scored_of("start", turns[:1], "time_limit")]


def test_a_checkpoint_goes_on_bit_for_bit_although_episodes_have_left_the_buffer(encoder, tmp_path):
    config = config_of(encoder, buffer_turns=9, target_turns=1, **SMALL)
    unbroken, resumed = trainer_of(config), trainer_of(config)
    for version in range(6):
        if version == 3:
            unbroken.save_state(tmp_path)
        random_state, expected = torch.get_rng_state(), unbroken.step(batch(version), version)[0]
        assert torch.get_rng_state().equal(random_state), "the language model's draws are left alone"
        unbroken.score_held_out(batch(version + 1))
    resumed.step(batch(9), 0)  # loading must leave nothing of it
    resumed.load_state(tmp_path)
    assert [resumed.step(batch(version), version)[0] for version in range(3, 6)][-1] == expected
    for name, trainer in {"unbroken": unbroken, "resumed": resumed}.items():
        trainer.save_state(tmp_path / name)
    first, second = (
        (tmp_path / name / "world_model.safetensors").read_bytes() for name in ("unbroken", "resumed")
    )
    assert first == second

    buffer = resumed.buffer
    assert (buffer.turns, buffer.commonest_commands(3)) == (9, ["b", "a4", "a5"])
    assert set(buffer.embeddings) == {text for each in buffer.trajectories for text in each.view.texts}
    drawn = Counter((id(each), turn) for each, turn in buffer.sample(9000, np.random.default_rng(0)))
    assert len(drawn) == 9 and min(drawn.values()) > 900


def test_the_buffer_stays_small_when_every_action_is_a_new_text(encoder):
    trainer = trainer_of(config_of(encoder, buffer_turns=10, **SMALL))
    pages = [[f"click {page} {link}" for link in range(20)] for page in range(5)]
    trainer.step([scored_of("start", [turn_of(links, [1] * 20, 0, "page", 0)]) for links in pages], 0)
    assert set(trainer.buffer.embeddings) == {"prompt 1", "start", "page", *pages[3], *pages[4]}


def test_a_step_without_a_usable_episode_changes_nothing_and_can_be_saved(encoder, tmp_path):
    trainer = trainer_of(config_of(encoder, **SMALL))
    huge = scored_of("start", [turn_of(["a"], [1], 0, "rich", 1e300)])
    _, metrics = trainer.step([scored_of("start", []), scored_of("", [], "failed", None), huge], 0)
    assert (metrics["world_model/left_out_episodes"], metrics["world_model/buffer_turns"]) == (3, 0)
    trainer.save_state(tmp_path)
    trainer.load_state(tmp_path)
    assert trainer.step(batch(1), 1)[1]["world_model/skipped_updates"] == 0


def test_a_saved_world_model_is_taken_up_with_its_model_unless_it_does_not_fit(encoder, tmp_path):
    trained = trainer_of(config_of(encoder, **SMALL))
    trained.step(batch(0), 0)
    trained.save_model(tmp_path)
    assert trainer_of(config_of(encoder, 1, tmp_path, **SMALL)).target.value.bias.equal(
        trained.network.value.bias
    )
    with pytest.raises(InputError, match="needs these settings of world_model: width=16, layers=2, heads=4"):
        trainer_of(config_of(encoder, model=tmp_path))
    with pytest.raises(InputError, match="trained with another text encoder"):
        trainer_of(config_of(make_tiny_encoder(tmp_path / "other", seed=1), model=tmp_path, **SMALL))


def test_the_encoder_travels_as_tensors_and_reads_the_whole_of_any_text(encoder, tmp_path):
    ours, texts = Encoder.load(str(encoder)), ["", "a", "b" * 500 + "c", "b" * 500 + "d", "go north"]
    found, theirs = ours.embed(texts), Encoder.from_tensors(dict(ours.tensors())).embed(texts)
    assert len({vector.tobytes() for vector in found.values()}) == len(texts)
    for text in texts:
        assert np.array_equal(found[text], theirs[text])
        assert found[text] == pytest.approx(ours.embed([text])[text], abs=1e-5), "padding changes nothing"
    for name, message in {
        tmp_path: "cannot encode text with",
        tmp_path / "gone": "there is no folder",
    }.items():
        with pytest.raises(InputError, match=f"world_model.encoder: {message}"):
            Encoder.load(str(name))


def test_the_view_has_nothing_that_the_player_is_not_shown():
    prompt = task(1).prompt.model_copy(update={"answer": "7", "columns": {"secret": "7"}, "reference": "7"})
    assert View.of(prompt, "guess", [turn_of(["1", "2"], [1, 1], 0, "no", 7)]).texts == (
        ["prompt 1", "guess", "no", "1", "2"]
    )
    with pytest.raises(ValueError, match="the valid actions lack the reply"):
        Turn(reply="3", valid_actions=["1", "2"])


def test_overlapping_calls_count_once(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([10, 11, 14, 16, 30, 31]).__next__)
    clock = BusyClock()
    with clock.running(), clock.running():
        pass
    with clock.running():
        pass
    monkeypatch.undo()
    assert (clock.take(), clock.take()) == (7, 0)


def settings(folder, *overrides):
    values = {"model": "m", "data": {"train": "t.jsonl"}, "environment": {"use": "textworld"}}
    return build_config(values, folder, ["algorithm.name=priorzero", *overrides])


ON = "algorithm.priorzero.world_model={}"


def test_the_setting_brings_the_clip_and_the_kl_penalty_and_cannot_come_or_go_on_a_resume(tmp_path):
    without, on = settings(tmp_path), settings(tmp_path, ON)
    assert (without.algorithm.priorzero.ratio_clip, without.algorithm.kl_coefficient) == (None, 0)
    assert (on.algorithm.priorzero.ratio_clip, on.algorithm.kl_coefficient) == (0.2, 0.01)
    free = "algorithm.priorzero.world_model.warmup_steps=3", "algorithm.kl_weight=0"
    refuse_fixed_changes(on, settings(tmp_path, *free))
    for old, new in [(on, without), (without, on), (on, settings(tmp_path, ON.replace("{}", "{heads: 2}")))]:
        with pytest.raises(InputError, match=r"cannot be resumed with another .*world_model\.heads"):
            refuse_fixed_changes(old, new)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([ON, "algorithm.priorzero.rollout_depth=2"], "rollout_depth would have no effect"),
        ([ON, "algorithm.name=grpo"], "algorithm.priorzero would have no effect"),
        (["algorithm.kl_weight=0.1"], "kl_weight would have no effect"),
        (["algorithm.priorzero.world_model.heads=5"], "must be a multiple of heads"),
        (["algorithm.priorzero.world_model.warmup=5"], "did you mean 'warmup_steps'"),
    ],
)
def test_bad_settings_are_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        settings(tmp_path, *overrides)


def test_playing_a_folder_without_a_model_names_the_option(tmp_path):
    with pytest.raises(InputError, match=r"There is no model in .* name its folder with --model"):
        play(settings(tmp_path, ON), tmp_path, search=False, count=1)
