import json
import re
import runpy

import pytest

from common.config import load_config
from common.errors import InputError
from rollstream.starter import arithmetic_files, init
from tests.support.compose import ROOT

EXAMPLE = ROOT / "examples" / "arithmetic"


def problems(text):
    for row in map(json.loads, text.splitlines()):
        a, sign, b = re.fullmatch(r"What is (\d+) ([+-]) (\d+)\?", row["prompt"]).groups()
        assert int(row["answer"]) == int(a) + int(sign + b) >= 0
        yield sign, frozenset((a, b))


def test_answers_are_right_and_no_held_out_problem_is_trained_on_in_either_order():
    train, held_out = (set(problems(arithmetic_files()[name])) for name in ("train.jsonl", "test.jsonl"))
    assert (len(train), len(held_out)) == (362, 100)
    assert not train & held_out


def test_init_writes_the_quick_start_with_a_reward_of_the_users_own(tmp_path):
    (tmp_path / ".git").mkdir()
    init(tmp_path)
    for name in arithmetic_files():
        assert (tmp_path / name).read_text() == (EXAMPLE / name).read_text()
    ours, theirs = load_config(EXAMPLE / "config.yaml"), load_config(tmp_path / "config.yaml")
    paths = {"run": {"dir"}, "data": {"train", "eval"}, "rewards": True}
    assert ours.model_dump(exclude=paths) == theirs.model_dump(exclude=paths)
    assert [*ours.reward_weights.values()] == [*theirs.reward_weights.values()]
    assert theirs.run.dir == str(tmp_path / "runs" / "arithmetic")
    file, _, name = theirs.rewards[1].use.rpartition(":")
    assert runpy.run_path(file)[name](completion_ids=[[1] * 3, [1] * 24], prompts=["", ""]) == [1, 0]


def test_init_never_overwrites(tmp_path):
    (tmp_path / "train.jsonl").write_text("mine")
    for target in (tmp_path, tmp_path / "train.jsonl", tmp_path / "train.jsonl" / "below"):
        with pytest.raises(InputError, match="folder"):
            init(target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_gsm8k_example_names_the_hub_data_set():
    data = load_config(ROOT / "examples" / "gsm8k.yaml").data
    sources = [(source.path, source.split) for source in [*data.train, *data.eval.values()]]
    assert sources == [("openai/gsm8k", "train"), ("openai/gsm8k", "test")]
