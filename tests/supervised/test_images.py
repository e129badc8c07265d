"""Examples and hints with images."""

import pytest

from common.config import build_config
from common.errors import InputError
from learner.algorithms import make_algorithm
from learner.data.prompts import PromptMaker
from learner.data.training import TrainingData
from learner.policy.model_info import load_model_info
from learner.policy.policy import Policy
from learner.teaching.check import check_teachers
from tests.support.data_files import write_rows
from tests.support.images import COLUMNS, make_vision_model, picture, png, sequence_of
from tests.support.teaching import as_group, assistant, user
from tests.support.toy_policy import EOS, assert_near


def opened(folder, row, *overrides):
    for seed in (1, 2):
        picture(seed).save(folder / f"{seed}.png")
    values = {"model": str(make_vision_model(folder / "model")), "images": {"enabled": True}}
    values["data"] = {"train": write_rows(folder / "train.jsonl", [row]), "max_prompt_tokens": 200}
    config = build_config(values, folder, ["model.dtype=float32", *overrides])
    info = load_model_info(config.model)
    return config, info, TrainingData(config, info).next(), PromptMaker(config, info, config.data.layout())


def test_each_turn_of_an_example_is_trained_after_its_images(tmp_path):
    chat = [user("<image>What?"), assistant("one"), user("And <image>?"), assistant("two")]
    row = {"messages": chat, "images": ["1.png", "2.png"]}
    config, info, example, maker = opened(tmp_path, row, "algorithm.name=sft")
    [segment] = example.example
    assert (len(segment.prompt_images), len(segment.images)) == (1, 1)
    policy, logps = Policy(config, info), []
    for turns, images in ((1, [png(1)]), (3, [png(1), png(2)])):
        prompt = maker.make({"prompt": chat[:turns], "images": images}, "test", COLUMNS)
        reply = [*info.tokenizer.encode(chat[turns]["content"], add_special_tokens=False), EOS]
        logps += policy.score([sequence_of(prompt, reply)])[0].tolist()
    scores = make_algorithm(config, info).score_held_out(policy, [as_group(example)]).metrics
    assert_near([scores["sft/loss"], scores["sft/tokens"]], [-sum(logps) / 8, 8])


def test_the_student_sees_the_images_beside_its_hint_and_another_model_is_refused(tmp_path):
    row = {"prompt": "What is <image>?", "images": ["1.png"], "work": "red"}
    hint = "teacher={hint_column: work, hint_template: '{hint}: {prompt}'}"
    config, info, prompt, maker = opened(tmp_path, row, "algorithm.name=distill", hint)
    hinted = maker.make({"prompt": "red: What is <image>?", "images": [png(1)]}, "test", COLUMNS)
    assert prompt.teaching.hinted.tolist() == hinted.token_ids.tolist()
    assert (
        [image.start for image in prompt.teaching.images]
        == [hinted.images[0].start]
        != [prompt.images[0].start]
    )
    named = config.model_copy(
        update={"teacher": config.teacher.model_copy(update={"name": config.model.name})}
    )
    with pytest.raises(InputError, match="cannot be shown images"):
        check_teachers(named, info)
