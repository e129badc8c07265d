"""Each family with images: sampler, learner and saved model against transformers' own processor and model."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForImageTextToText

from actors.engines.transformers import engine as transformers_engine
from actors.engines.transformers.plain_decoder import PlainDecoder
from common.images.processor import Processor
from common.images.vision import Vision
from learner.policy.network import OWN_LOGITS, PADDED
from tests.support.image_sides import ON, TRAINED, both_sides, check_family, gap, tower_of, written
from tests.support.images import (
    HAS_TORCHVISION,
    VISION_FAMILIES,
    make_vision_model,
    own_logps,
    sample_sequences,
)
from tests.support.policies import LORA, gradients, weighted_loss


@pytest.mark.parametrize(
    ("lora", "images"), [(None, ON), (LORA, TRAINED)], ids=["full-frozen_tower", "lora-trained_tower"]
)
@pytest.mark.parametrize("name", [name for name in VISION_FAMILIES if HAS_TORCHVISION or name != "gemma4"])
def test_sampler_learner_and_saved_model_agree(tmp_path, name, lora, images):
    sides = check_family(tmp_path, name, lora, images)
    (loaded,) = (line for line in sides.logs if line["event"] == "model loaded")
    assert loaded["path"] == sides.engine.path == ("plain" if name == "qwen3_5" else "fast"), sides.logs


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_gradient_is_the_models_own_on_every_path(tmp_path, name):
    with both_sides(tmp_path, name, images=TRAINED) as (sides, prompts):
        policy, (sequences, tokens) = sides.policy, written(sides, prompts)
        model = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
        own = torch.cat([own_logps(model, sides.info.images.processor.own, each, tokens) for each in prompts])
        weighted_loss(sequences)(range(len(sequences)), own, 0).backward()
        assert any(weight.grad.abs().max() > 1e-3 for weight in tower_of(model).values())
        for mode in (policy._mode, PADDED, OWN_LOGITS):
            policy._mode = mode
            policy._network.set_mode(mode)
            policy.backward(sequences, weighted_loss(sequences))
            for key, gradient in gradients(policy).items():
                torch.testing.assert_close(gradient, model.get_parameter(key).grad, atol=1e-4, rtol=1e-3)
            policy._optimizer.zero_grad()


@pytest.mark.parametrize(("name", "cached"), [("gemma3", True), ("qwen3_vl", False)])
def test_the_engines_fallbacks_take_images(tmp_path, name, cached):
    def plain(model, _):
        return PlainDecoder(model, cached=cached), "plain"

    with mock.patch.object(transformers_engine, "choose_decoder", plain), both_sides(tmp_path, name) as both:
        assert gap(*both) < 1e-4


@pytest.mark.parametrize(("name", "lora"), [("idefics3", None), ("qwen3_vl", LORA), ("gemma3", None)])
def test_in_bfloat16_the_sides_differ_only_by_rounding(tmp_path, name, lora):
    with both_sides(tmp_path, name, dtype="bfloat16", lora=lora) as (sides, prompts):
        sequences, sampled = sample_sequences(sides, prompts)
        outputs = sides.policy.backward(sequences, weighted_loss(sequences))
        assert (torch.cat([each.logps for each in outputs]) - sampled).abs().mean() < 0.03
        assert 0 < sides.policy.update(1e-3) < torch.inf


def test_smolvlm_places_its_patches_alike_in_either_dtype(tmp_path):
    """bfloat16 cannot hold the coordinates of 14 patches a side."""
    folder = make_vision_model(tmp_path, tower={"image_size": 56})
    processor, found = Processor.in_folder(folder, {}), []
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        Vision(model, processor, caches=False)
        table = model.model.vision_model.embeddings.position_embedding
        table.register_forward_pre_hook(lambda _, given: found.append(given[0]))
        model.model.get_image_features(torch.ones(1, 1, 3, 56, 56))
    assert found[0].equal(found[1])


def test_a_frozen_tower_encodes_each_image_once_on_each_side_and_is_published_once(tmp_path):
    with both_sides(tmp_path, "qwen3_vl", recompute_cache=True) as (sides, prompts):
        policy = sides.policy
        policy._pass_size.tokens = 8  # so that each group is split among passes
        with mock.patch.object(Vision, "_run_tower", autospec=True, side_effect=Vision._run_tower) as tower:
            sequences, _ = sample_sequences(sides, prompts)
            assert tower.call_count == 4
            policy.score(sequences)
            policy.backward(sequences, weighted_loss(sequences))
            assert tower.call_count == 8
        first, later = ({name for name, _ in policy.sampler_tensors(frozen=each)} for each in (True, False))
        assert first - later == {name for name in first if "visual" in name} != set()


def test_an_image_that_does_not_fit_its_tokens_fails_only_its_own_request(tmp_path):
    with both_sides(tmp_path, "qwen3_vl") as (sides, prompts):
        (image,) = prompts[1].images
        for data, error in ((b"not an image", "damaged"), (prompts[3].images[1].data, "has 9 tokens")):
            wrong = [image.model_copy(update={"data": data})]
            with pytest.raises(ValueError, match=error):
                sides.run(sides.engine.sample(prompts[1].token_ids, 2, 4, 1.0, images=wrong))
        assert gap(sides, prompts) < 1e-4
