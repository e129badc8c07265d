"""An environment whose `reset` writes the messages, and whose methods are tools."""

import asyncio
import json

import pytest

from actors.environments.pool import EpisodeFailed
from common.errors import InputError
from tests.support.episodes import Scripted, episodes_of, tool_call

SHOP = '''
class Shop:
    def reset(self, prompt, opening=None):
        self.cart = []
        ours = [{"role": "system", "content": "Sell.</s>"}, {"role": "user", "content": f"{prompt} shopping"}]
        return ours if opening is None else opening

    async def buy(self, item: str, count: int = 1) -> str:
        """Put something in the cart.

        Args:
            item: What to buy.
        """
        self.cart += [item] * count
        return f"{len(self.cart)} in the cart"

    def valid_actions(self):
        return ["pay"]

    def step(self, action):
        return "", len(self.cart), True
'''


@pytest.fixture
def play(tmp_path, long_model):
    (tmp_path / "shop.py").write_text(SHOP)

    def run(replies, *rows, tools=("buy",), **sections):
        async def main():
            environment = {"use": "shop.py:Shop", "tools": [*tools]}
            async with episodes_of(tmp_path, long_model, environment=environment, **sections) as table:
                table.use(Scripted(table.tokenizer, replies))
                return table.tokenizer, [(await table.play(row))[0] for row in rows]

        return asyncio.run(main())

    return run


def test_resets_messages_are_the_prompt_and_a_method_acts_on_its_own_episodes_instance(play):
    calls = [tool_call("buy", item="tea", count=2), tool_call("buy", count="x"), tool_call("buy", item="jam")]
    tokenizer, completions = play([*calls, "pay"], {}, {})
    for completion in completions:
        two, wrong, three, paid = completion.episode.turns
        assert (two.observation, three.observation, paid.reward) == ("2 in the cart", "3 in the cart", 3)
        assert wrong.observation.startswith("Error: ") and "item" in wrong.observation
    tools, messages = tokenizer.decode(completion.segments[0].prompt).removeprefix("<s>").split("\n")
    assert messages == "s:Sell.< /s></s>u:go shopping</s>a:"
    assert list(json.loads(tools)[0]["function"]["parameters"]["properties"]) == ["item", "count"]
    assert completion.episode.observation == "system: Sell.</s>\nuser: go shopping"


@pytest.mark.parametrize(
    ("opening", "message"),
    [
        ([{"role": "user"}], "a role and a text"),
        ([{"role": "assistant", "content": "a"}], "nothing to answer"),
    ],
)
def test_messages_that_cannot_open_an_episode_fail_it(play, opening, message):
    with pytest.raises(EpisodeFailed, match=message):
        play([], {"opening": opening})


def test_a_tool_that_is_no_method_is_refused_at_the_start(play):
    with pytest.raises(InputError, match=r"tool sell: .* a method of the class"):
        play([], tools=["sell"])


def test_a_world_model_takes_no_messages(play):
    with pytest.raises(EpisodeFailed, match="reset cannot give messages"):
        play([], {}, tools=[], algorithm={"name": "priorzero", "priorzero": {"world_model": {}}})
