"""Every config in examples/ passes `rollstream check`, with stand-ins for its model and absent data."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from common.config import load_config
from tests.docs.pages import ROOT
from tests.support.data_files import write_rows
from tests.support.images import make_vision_model
from tests.support.models import make_tiny_model

EXAMPLES = ROOT / "examples"
CALL = '<think>.</think>\n<tool_call>\n{"name": "add", "parameters": {"a": 1}}\n</tool_call>'
GSM8K = {"question": "What is 3 + 4?", "answer": "3 + 4 = 7\n#### 7"}
MATH = {"problem": "What is 3 + 4?", "solution": "It is $\\boxed{7}$."}
TOOLRL = {"prompt": [{"role": "user", "content": "Add 1"}], "reward_model": {"ground_truth": CALL}}
# A row in the layout of each data set that has to be downloaded.
ROWS = {
    "openai/gsm8k": GSM8K,
    "open-r1/DAPO-Math-17k-Processed": {"prompt": "What is 3 + 4?", "solution": "7"},
    "HuggingFaceH4/aime_2024": {"problem": "What is 5 + 2?", "answer": "7"},
    "DigitalLearningGmbH/MATH-lighteval": MATH,
    "HuggingFaceH4/MATH-500": MATH,
    **{str(ROOT / f"runs/ToolRL/dataset/rlla_4k/{name}.parquet"): TOOLRL for name in ("train", "test")},
}
# Without its extra, a game that takes the same column and argument stands in for TextWorld.
GAME = """
class Game:
    def __init__(self, describe_rooms): ...
    def reset(self, game): return "A room."
    def step(self, action): return "", 0, True
    def valid_actions(self): return ["look"]
    def clone(self): return self
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=16384)


def with_games(file, folder):
    """A copy of TextWorld's example beside its data, and the overrides that it needs."""
    from examples.textworld.make_games import PROMPT, make_games

    file = Path(shutil.copy(file, folder / "textworld.yaml"))
    if importlib.util.find_spec("textworld"):
        make_games(folder, train=1, test=1)
        return file, []
    for name in ("train", "test"):
        write_rows(folder / f"{name}.jsonl", [{"prompt": PROMPT, "game": f"games/{name}.z8"}])
    (folder / "game.py").write_text(GAME)
    return file, [f"environment.use={folder}/game.py:Game"]


def with_pictures(file, folder):
    """A copy of the shapes example beside its data."""
    from examples.shapes.make_data import write

    write(folder)
    shutil.copy(file.with_name("advantage.py"), folder)
    return Path(shutil.copy(file, folder / "shapes.yaml"))


def local_data(data, folder):
    """Overrides that change only where a source is, so that its columns are read as the example says."""

    def local(source, name):
        if source.path not in ROWS:
            return source.model_dump(exclude_none=True)
        path = write_rows(folder / f"{name}.jsonl", [ROWS[source.path]])
        return source.model_dump(exclude_none=True, exclude={"subset", "split"}) | {"path": path}

    train = [local(source, f"train-{number}") for number, source in enumerate(data.train)]
    held_out = {name: local(source, f"eval-{name}") for name, source in data.eval.items()}
    return [f"data.train={json.dumps(train)}", "data.eval={}", f"data.eval={json.dumps(held_out)}"]


@pytest.mark.parametrize(
    "name", sorted(file.relative_to(EXAMPLES).as_posix() for file in EXAMPLES.rglob("*.yaml"))
)
def test_the_example_passes_check(project, model, name):
    file, overrides = EXAMPLES / name, []
    if name == "textworld/config.yaml":
        file, overrides = with_games(file, project.folder)
    if name == "shapes/config.yaml":
        file, model = with_pictures(file, project.folder), make_vision_model(project.folder / "vision")
    config = load_config(file)
    overrides += [f"model.name={model}", *local_data(config.data, project.folder)]
    overrides += [f"teacher.name={model}"] * bool(config.teachers)
    report = json.loads(project.start("check", file, *overrides, "--json").finish().stdout)
    assert report["examples"] and report["skipped"] == {}
    assert not report["jepo"] or report["jepo"]["marker_is_known"]
    assert [found["prompts"] > 0 for found in report["held_out"].values()] == [True] * len(config.data.eval)
    if "math" in report["rewards"]:
        assert report["rewards"]["math"]["mean"] is not None, "it finds the reference answer"
