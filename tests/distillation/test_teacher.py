"""What a teacher adds to a group."""

import asyncio
import contextlib

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.engines.frozen import open_teachers
from actors.engines.transformers import scoring
from actors.engines.transformers.plain_decoder import PlainDecoder
from actors.engines.transformers.slot_decoder import SlotDecoder
from actors.teacher import with_teacher_logps
from common.config import build_config
from common.errors import InputError
from common.messages import Completion, Group, Settings
from common.teaching import TEACHER_LOGPS
from learner.policy.model_info import load_model_info
from tests.support.groups import task
from tests.support.models import make_tiny_model


def graded_by(teacher, student, folder, group):
    values = {"model": str(student), "data": {"train": "a.jsonl"}, "algorithm": {"name": "distill"}}
    config = build_config(values | {"teacher": {"name": str(teacher), "engine": "transformers"}}, folder)
    files = load_model_info(config.model).files()
    settings = Settings(config=config, dtype="float32", context_length=500, stop_ids=[1], files=files)

    async def grade():
        async with contextlib.AsyncExitStack() as stack:
            [engine] = (await open_teachers(settings, config.teachers, stack)).values()
            return await with_teacher_logps(engine, group)

    return asyncio.run(grade())


def test_each_segment_is_graded_in_its_own_context(tmp_path, tiny_model):
    teacher = make_tiny_model(tmp_path / "teacher", "gemma3_text", seed=3, initializer_range=0.2)
    random = np.random.default_rng(0)

    def sampled(count, mask=True):
        return Completion.of(random.integers(2, 250, count), [-1.0] * count, [(0, count)], "stop", mask)

    with_observations = sampled(6, [True, True, False, False, True, False])
    forked = with_observations.followed_by(sampled(5), np.int32([7, 8, 9])).followed_by(
        sampled(2, False), np.int32([5])
    )
    # The long ones take two calls of the engine, and the last fills the context.
    completions = [forked, sampled(1), sampled(400), sampled(400), sampled(498)]
    group = graded_by(
        teacher, tiny_model, tmp_path, Group(task=task(1, group_size=5), completions=completions)
    )

    model = AutoModelForCausalLM.from_pretrained(teacher)
    segments = [segment for completion in group.completions for segment in completion.segments]
    assert len(segments) == 7
    for segment in segments:
        prompt, mask = group.task.prompt_of(segment), segment.arrays["loss_mask"]
        ids = torch.tensor([*prompt, *segment.token_ids]).long()
        logps = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]
        assert segment.arrays[TEACHER_LOGPS][mask] == pytest.approx(logps[mask].tolist(), abs=1e-4)


@pytest.mark.parametrize("path", ["fast", "plain"])
@torch.no_grad()
def test_long_endings_take_one_pass_and_the_logits_of_a_few_tokens_at_a_time(tmp_path, monkeypatch, path):
    monkeypatch.setattr(scoring, "LOGIT_ROWS", 16)
    capped = make_tiny_model(tmp_path, "gemma3_text", initializer_range=0.2, final_logit_softcapping=2.0)
    model, random = AutoModelForCausalLM.from_pretrained(capped), np.random.default_rng(0)
    prompt, *endings = (random.integers(2, 250, count).tolist() for count in (20, 50, 33))
    endings.append(endings[0][:20])
    expected = [
        model(torch.tensor([prompt + ending])).logits[0].log_softmax(-1)[range(19, 19 + len(ending)), ending]
        for ending in endings
    ]
    decoder = SlotDecoder(model, 500) if path == "fast" else PlainDecoder(model, cached=True)
    passes, logit_rows = [], []
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    model.get_output_embeddings().register_forward_hook(lambda *call: logit_rows.append(call[-1].shape[1]))
    for found, right in zip(decoder.score(prompt, endings), expected, strict=True):
        assert found == pytest.approx(right.tolist(), abs=1e-4)
    assert (len(passes), max(logit_rows)) == (1 if path == "fast" else 3, 16)


def test_a_teacher_whose_own_host_has_other_files_ends_with_the_reason(
    tmp_path, tiny_model, small_alphabet_model
):
    for teacher, words in (
        (small_alphabet_model, "another vocabulary"),
        (tmp_path / "gone", "has no weights"),
    ):
        with pytest.raises(InputError, match=words):
            graded_by(teacher, tiny_model, tmp_path, None)
