"""A learner and an engine with a vision-language model, and the checks that both engines must pass."""

import contextlib

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from common.images.processor import Processor
from common.models.loading import vision_names
from tests.support.images import (
    PLACEHOLDER,
    make_vision_model,
    mixed_prompts,
    own_logps,
    sample_sequences,
    sequence_of,
)
from tests.support.policies import weighted_loss
from tests.support.sides import Sides

ON = {"enabled": True}
TRAINED = {"train_tower": True}


@contextlib.contextmanager
def both_sides(tmp_path, name, **settings):
    model = make_vision_model(tmp_path / "model", name)
    with contextlib.closing(Sides(model, tmp_path / "generator", **{"images": ON} | settings)) as sides:
        yield sides, mixed_prompts(sides.config, sides.info)


def gap(sides, prompts):
    sequences, sampled = sample_sequences(sides, prompts)
    return (torch.cat(sides.policy.score(sequences)) - sampled).abs().max()


def written(sides, prompts):
    tokens = sides.info.tokenizer.encode("It is red.", add_special_tokens=False)
    return [sequence_of(prompt, tokens) for prompt in prompts], tokens


def tower_of(model):
    names = set(vision_names(model))
    return {name: each for name, each in model.named_parameters() if name.rpartition(".")[0] in names}


def check_family(tmp_path, name, lora, images, **generator):
    with both_sides(tmp_path, name, lora=lora, images=images, **generator) as (sides, prompts):
        policy, (sequences, tokens) = sides.policy, written(sides, prompts)
        assert (first_gap := gap(sides, prompts)) < 1e-4, first_gap
        before = policy.score(sequences)
        assert np.array_equal(prompts[1].token_ids, prompts[2].token_ids)
        assert (before[1] - before[2]).abs().max() > 0.01, "a model that sees so little would hide a mix-up"

        policy.backward(sequences, weighted_loss(sequences))
        assert policy.update(3e-3) > 0
        after = torch.cat(policy.score(sequences))
        assert (after - torch.cat(before)).abs().mean() > 0.01
        sides.swap()
        assert gap(sides, prompts) < 1e-4
        stray = np.int32([70, PLACEHOLDER, PLACEHOLDER, 71, 72])  # outside an image, it is an ordinary token
        for prompt in (prompts[0], prompts[3]):
            (sampler,) = sides.run(sides.engine.score(prompt.token_ids, [stray], prompt.images))
            (learner,) = policy.score([sequence_of(prompt, stray)])
            assert np.abs(sampler.sampler_logps - learner.numpy()).max() < 1e-4

        policy.save_model(tmp_path / "saved", tmp_path / "adapter")
    saved, first = (
        AutoModelForImageTextToText.from_pretrained(tmp_path / each) for each in ("saved", "model")
    )
    processor = Processor.in_folder(tmp_path / "saved", {}).own
    with torch.no_grad():
        own = torch.cat([own_logps(saved, processor, prompt, tokens) for prompt in prompts])
    assert (own - after).abs().max() < 1e-4
    moved = [not weight.equal(tower_of(first)[key]) for key, weight in tower_of(saved).items()]
    assert any(moved) == (images is TRAINED)
    return sides
