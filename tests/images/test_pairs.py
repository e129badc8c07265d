"""Real runs with images, beside the other features."""

import json
import shutil
import signal
from functools import partial

import pytest
from safetensors.torch import load_file

from common.images.pictures import decode
from common.images.processor import Processor
from common.images.sources import read_images
from rollstream import load_config
from tests.support.faults import die_after_step, same_bits, save_when_revived
from tests.support.images import make_vision_model, png
from tests.support.pairs import GROUPS, STEPS, Run, check_sampling, configure

SEES = '''
def sees(images, answer, **_):
    """1 if it was given the row's own pictures."""
    return [float(len(own) == int(n) % 4 % 3 and all(i.width == 16 + int(n) % 32 for i in own)) for own, n in zip(images, answer)]
'''  # noqa: E501

GAME = """
import random
import PIL.Image

class Game:
    def reset(self):
        self.turn = 0
        return PIL.Image.new("RGB", (32, 8), "red")

    def step(self, action):
        self.turn += 1
        return ["now", PIL.Image.frombytes("RGB", (32, 8), random.randbytes(768))], 0, self.turn == 2
"""

# The family, the run, and whether the tower is trained.
RUNS = [
    ("qwen3_5", Run("gdpo", lora=True, evaluation=True, kill=True), False),
    ("gemma3", Run("jepo", ranks="fsdp", kill=True), True),
]


def write_rows(folder, name, numbers):
    """Rows with no, one, two and again no image. So in some passes a rank has none."""
    with (folder / name).open("w") as file:
        for number in numbers:
            paths = [f"pictures/{number}-{index}.png" for index in range(number % 4 % 3)]
            for index, path in enumerate(paths):
                (folder / path).write_bytes(png(2 * number + index, 16 + number % 32, 24))
            turns = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "so"}]
            print(json.dumps({"prompt": turns, "images": paths, "answer": str(number)}), file=file)


def configure_images(pipeline, family, run):
    model = make_vision_model(pipeline.folder / "model", family)
    configure(pipeline, run).configure(model={"name": str(model)}, sampling={"max_new_tokens": 12})
    (pipeline.folder / "pictures").mkdir()
    (pipeline.folder / "sees.py").write_text(SEES)
    write_rows(pipeline.folder, "train.jsonl", range(24))
    write_rows(pipeline.folder, "test.jsonl", range(1000, 1003))
    return pipeline.configure(data={"max_prompt_tokens": 128})


@pytest.mark.parametrize(("family", "run", "train_tower"), RUNS, ids=str)
def test_a_killed_run_replays_bit_for_bit_without_its_image_files(pipeline, family, run, train_tower):
    configure_images(pipeline, family, run).configure(images={"train_tower": train_tower})
    if run.algorithm != "jepo":
        pipeline.configure(rewards=[*pipeline.settings["rewards"], {"use": "sees.py:sees"}])
    workers = [pipeline.generator(), pipeline.reward_worker()]
    pipeline.learner(faults=[partial(die_after_step, 3)]).finish(-signal.SIGKILL)
    for number in range(3 * GROUPS):
        for path in pipeline.folder.glob(f"pictures/{number}-*"):
            path.unlink()
    learner = pipeline.learner(faults=[save_when_revived]).finish()
    (resumed,) = learner.events("resumed")
    assert (resumed["checkpoint"], resumed["replayed_steps"]) == (2, 1)
    assert same_bits(pipeline.folder / "at-death.safetensors", pipeline.folder / "revived.safetensors")
    assert max(each["logprob_gap"] for each in workers[0].finish().events("sampler and learner agree")) < 1e-4
    check_sampling(pipeline, run)

    samples = pipeline.samples()
    assert [len(each.get("images", [])) for each in samples if each["answer"] == "2"] == [2]
    assert sorted(int(each["answer"]) for each in samples) == list(range(STEPS * GROUPS))
    (sample,) = (each for each in samples if each["answer"] == "1")
    config = load_config(pipeline.run_dir / "config.yaml")
    ((thumbnail, _),) = read_images([sample["images"][0]["thumbnail"]], config.images, None)
    assert sample["prompt"][0]["content"] == "<image>Which?" and decode(thumbnail).size == (17, 24)
    if run.evaluation:
        assert {value for each in samples for value in each["rewards"]["sees"]} == {1}
        after = pipeline.summary()["evaluation"]["after"]
        assert (after["eval/test/prompts"], after["eval/test/failed_prompts"]) == (3, 0)

    shutil.rmtree(pipeline.folder / "pictures")
    pipeline.start("export", "run/checkpoints/step-00000004", "exported").finish()
    first, trained, exported = (
        load_file(pipeline.folder / each / "model.safetensors") for each in ("model", "run/model", "exported")
    )
    assert first.keys() == trained.keys() and all(trained[name].equal(exported[name]) for name in trained)
    tower = [name for name in first if "visual" in name or "vision" in name]
    assert tower and any(not first[name].equal(trained[name]) for name in tower) == train_tower
    assert Processor.in_folder(pipeline.folder / "exported", {}).pixels(png(0)).placeholders


@pytest.mark.vllm
def test_episodes_with_images_train_on_vllm(pipeline):
    run = Run("grpo", "vllm", lora=True, turns=True)
    configure_images(pipeline, "idefics3", run).configure(
        environment={"use": "game.py:Game"},
        sampling={"max_new_tokens": 96},
        data={"continue_final_message": False},
    )
    (pipeline.folder / "game.py").write_text(GAME)
    pipeline.train()
    check_sampling(pipeline, run)
    assert {len(episode["images"]) for each in pipeline.samples() for episode in each["episodes"]} == {2}


def test_a_tree_search_is_refused(pipeline):
    configure_images(pipeline, "idefics3", Run("priorzero", turns=True))
    assert "A tree search reads its states as text alone" in pipeline.learner().finish(2).stderr
