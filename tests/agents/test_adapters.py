"""TextWorld on games from its generator, OpenEnv against its own server, and the examples."""

import asyncio
import importlib.util
import json
from pathlib import Path

import pytest

from actors.environments.pool import EpisodeFailed
from common.config import build_config
from common.errors import InputError
from rollstream.check.report import examine
from tests.support.episodes import Scripted, episodes_of, tool_call

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def play(folder, model, environment, replies, *rows, **task):
    """A group for each row, one after the other."""

    async def main():
        async with episodes_of(folder, model, environment=environment) as table:
            table.use(Scripted(table.tokenizer, replies))
            return [[each.episode for each in await table.play(row, **task)] for row in rows]

    return asyncio.run(main())


@pytest.mark.skipif(not importlib.util.find_spec("textworld"), reason="run `make integrations`")
def test_textworld(tmp_path, long_model):
    from actors.environments.textworld_game import TextWorld
    from examples.textworld.make_games import make_games

    make_games(tmp_path, train=0, test=1)
    row = json.loads((tmp_path / "test.jsonl").read_text())
    (solution,) = json.loads((tmp_path / row["game"]).with_suffix(".json").read_text())["quests"][0][
        "commands"
    ]
    ((episode,),) = play(tmp_path, long_model, {"use": "textworld"}, ["save", "look", solution.upper()], row)
    refused, look, _ = episode.turns
    assert [turn.reward for turn in episode.turns] == [0, 0, 1]
    assert refused.observation.startswith("You cannot do that") and solution in refused.observation
    assert look.observation.startswith("-= ") and look.observation in episode.observation
    assert "$$" not in episode.observation and ">" not in episode.observation

    game = TextWorld(describe_rooms=False)
    assert game.reset(str(tmp_path / row["game"])).endswith("=-")
    actions = game.valid_actions()
    for action in actions:
        clone = game.clone()
        assert clone.step(action)[1:] == (action == solution,) * 2
        clone.close()
    assert game.valid_actions() == actions
    assert game.step(solution)[1:] == (1, True)


def test_openenv(tmp_path, long_model, openenv_url, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    def served(replies, *rows, group_size=1, **args):
        environment = {"use": "openenv", "args": {"url": openenv_url, **args}}
        return play(tmp_path, long_model, environment, replies, *rows, group_size=group_size)

    row, fields = {"seed": 7, "options": {"goal": 3}}, {"action_field": "amount", "observation_field": "text"}
    # The server has three places, so the second group shows that the first gave them back.
    for group in served(["1", "many", "2"], row, row, group_size=3, **fields):
        for episode in group:
            first, refused, last = episode.turns
            assert (episode.observation, episode.ending) == ("reach 3, seed 7", "done")
            assert (first.observation, first.reward, last.observation, last.reward) == ("at 1", 0, "at 3", 1)
            assert refused.observation.startswith("Error: amount: Input should be a valid integer")

    ((episode,),) = served(["five", '{"amount": 5}'], {})
    seen = [turn.observation for turn in episode.turns]
    assert seen == [
        "Error: reply with one JSON object.",
        '{"text": "at 5", "total": 5, "amounts": [1, 2, 3]}',
    ]
    with pytest.raises(EpisodeFailed, match="the counter broke"):
        served(["-1"], {}, **fields)


GAME = """
import random

class Guess:
    def __init__(self, highest=7):
        self.highest = highest

    def reset(self, seed):
        self.secret = random.Random(seed).randint(1, self.highest)

    def step(self, action):
        return "", action == str(self.secret), True

def calculate(a: float, operation: str, b: float) -> str:
    "Work out one step of arithmetic."
    return f"{a * b:g}"
"""


def test_check_shows_the_prompt_with_its_tools_and_finds_a_broken_reset(tmp_path, long_model):
    (tmp_path / "game.py").write_text(GAME)
    (tmp_path / "train.jsonl").write_text('{"prompt": "Guess."}')
    environment = {"use": "game.py:Guess", "tools": ["game.py:calculate"]}
    values = {"model": str(long_model), "data": {"train": "train.jsonl"}, "environment": environment}
    report = examine(build_config(values, tmp_path))
    assert "Work out one step of arithmetic." in report["examples"][0]["text"]
    assert report["environment_tokens"] > len("Work out one step of arithmetic.")
    assert report["warnings"] == []
    with pytest.raises(InputError, match=r"(?s)the environment fails on train.jsonl:1.*randint"):
        examine(build_config(values, tmp_path, ["environment.args.highest=0"]))


def test_the_examples_template_carries_a_call_and_its_result(tmp_path, long_model):
    template = (EXAMPLES / "agent/chatml_with_tools.jinja").read_text()
    (file := tmp_path / "template.jinja").write_text(template.replace("<|im_end|>", "</s>"))  # our stop token
    (tmp_path / "game.py").write_text(GAME)
    sections = {"environment": {"tools": ["game.py:calculate"]}, "model": {"chat_template": str(file)}}
    call = tool_call("calculate", a=6, operation="*", b=7)

    async def main():
        async with episodes_of(tmp_path, long_model, **sections) as table:
            table.use(Scripted(table.tokenizer, [call, "It is 42"]))
            (completion,) = await table.play()
            return map(table.tokenizer.decode, (completion.segments[0].prompt, completion.token_ids))

    prompt, rest = asyncio.run(main())
    assert 'The tools are:\n{"name": "calculate"' in prompt
    assert prompt.endswith("}</s>\n<|im_start|>user\ngo</s>\n<|im_start|>assistant\n")
    assert rest == f"{call}</s>\n<|im_start|>tool\n42</s>\n<|im_start|>assistant\nIt is 42</s>"
