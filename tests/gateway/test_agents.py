"""Agents in their own processes, with scripted replies: what they get, what they give, and their faults."""

import asyncio
import json
import socket
import sys

import psutil
import pytest

import rollstream
from common.config import build_config
from common.errors import InputError
from common.messages import Prompt
from learner.data.source import DataSource
from learner.evaluation.scores import _pass_rates
from learner.monitoring.episodes import episode_metrics
from learner.policy.model_info import load_model_info
from rollstream.check.episode import play_one
from rollstream.check.report import examine
from rollstream.check.text import describe
from tests.support.episodes import episodes_of, tool_call
from tests.support.gateway import Script, copy_agents
from tests.support.models import EOS
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def rewards(scored):
    return {name: value for name, (value,) in scored.scores.rewards.items()}


def episode(scored):
    return scored.group.completions[0].episode


def test_the_real_clients_call_tools_and_nothing_goes_to_a_proxy(play, tmp_path, monkeypatch):
    """The clients are made on import. openai-agents must make no traces, which it would upload."""
    copy_agents(tmp_path)
    with (tmp_path / "with_agents.py").open("a") as file:
        file.write("\nimport agents.tracing\nassert agents.tracing.trace('t').export() is None\n")
    rows = [{"client": c, "stream": s} for c in ("openai", "anthropic", "agents") for s in (False, True)]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "HTTPS_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "example.invalid")
        monkeypatch.setenv("OPENAI_API_KEY", "the user's own")
        groups = play(
            {"agent": "with_any.py:solve"},
            *({**row, "answer": "It is 42"} for row in rows),
            write=lambda prompt: "It is 42" if "t:42</s>" in prompt else tool_call("double", a=21),
            rewards=[{"use": "exact_match"}],
        )
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert [rewards(scored) for scored in groups] == [{"environment": None, "exact_match": 1}] * 6
    assert [len(scored.group.completions[0].segments) for scored in groups] == [1] * 6
    metrics = episode_metrics(groups, play.table.config)
    assert (metrics["episodes/mean_turns"], metrics["agent/tool_calls"], metrics["agent/forked_ratio"]) == (
        2,
        1,
        0,
    )
    assert _pass_rates(groups, play.table.config)["pass@1"] == 1
    assert play.table.episodes.overrides["temperature"] == "0.2"


def test_only_the_modules_that_may_hold_a_key_are_imported_for_each_episode(play, tmp_path):
    counted = "open('imports', 'a').write(__name__ + ' ')\n"
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "__init__.py").touch()
    (tmp_path / "parts" / "index.py").write_text(counted)
    (tmp_path / "parts" / "llm.py").write_text(f"import os\nKEY = os.getenv('OPENAI_API_KEY')\n{counted}")
    (tmp_path / "mine.py").write_text(
        f"import plain\nfrom parts import index, llm\n{counted}"
        "def solve():\n    return len(plain.ask(key=llm.KEY))"
    )
    (scored,) = play({"agent": "mine.py:solve"}, {}, size=3)
    assert scored.scores.rewards == {"environment": [5] * 3}
    assert (
        sorted((tmp_path / "imports").read_text().split())
        == ["mine"] * 4 + ["parts.index"] + ["parts.llm"] * 4
    )


def test_a_key_is_good_for_one_episode(play):
    first, second = play({"agent": "plain.py:borrows"}, {}, {}, in_turn=True)
    assert rewards(first) == {"environment": 1} and "HTTP Error 401" in second


def test_what_an_agent_returns_is_its_reward_or_its_final_reply(play):
    values = [0.5, True, {"won": 1, "slow": -0.25}, {"score": 3, "won": 1}, "bye", None, [1], {"won": "yes"}]
    rows = [{"value": value, "answer": "hello"} for value in values]
    *scored, listed, worded = play({"agent": "plain.py:returns"}, *rows, rewards=[{"use": "exact_match"}])
    assert [rewards(each) for each in scored] == [
        {"environment": 0.5, "exact_match": 1},
        {"environment": 1, "exact_match": 1},
        {"environment": 0.75, "environment/won": 1, "environment/slow": -0.25, "exact_match": 1},
        {"environment": 3, "environment/won": 1, "exact_match": 1},
        {"environment": None, "exact_match": 0},
        {"environment": None, "exact_match": 1},
    ]
    assert "returned [1]" in listed and "'yes' is not a finite number" in worded
    (alone,) = play({"agent": "plain.py:returns"}, {"value": None})
    assert "the agent gave no reward, and the run has no other" in alone.scores.errors[0].traceback


@pytest.mark.parametrize(
    "row", [{"question": "Why?", "tools": [{"a": 1}]}, {"ticket": 7}, {"prompt": "a", "question": "b"}]
)
def test_an_agent_gets_every_column_by_its_name_and_needs_no_prompt(play, tmp_path, row):
    (tmp_path / "unused.jsonl").write_text(json.dumps(row))

    async def main():
        environment = {"agent": "plain.py:tells", "args": {"depth": 2}}
        async with episodes_of(tmp_path, play.model, environment=environment) as table:
            table.use(Script(table.tokenizer, EOS, lambda prompt: ""))
            prompt = DataSource(table.config, table.info, table.config.data.train[0], "data.train.0").prompt(
                0
            )
            return await table.play(prompt=prompt)

    told = json.loads(asyncio.run(main())[0].episode.agent.requests[0].told[0].text)
    assert isinstance(told.pop("seed"), int)
    assert told == {"answer": None, "depth": 2} | ({"prompt": "Why?"} if "tools" in row else {}) | row


def test_a_fault_costs_its_own_episode_with_a_reason(play, tmp_path):
    faults = [
        "none",
        "hang",
        "crash",
        "raise",
        "silent",
        "flood with bad requests",
        "outgrow",
        "loop",
        "flood",
    ]
    environment = {"agent": "plain.py:faulty", "max_turns": 3, "call_timeout_s": 5}
    parts = [{"use": "environment", "parts": {"won": 1}, "name": "parts"}, {"use": "environment"}]
    sound, hung, crashed, raised, silent, bad, *limited = play(
        environment, *({"fault": fault} for fault in faults), rewards=parts
    )
    assert rewards(sound)["environment"] == 1
    assert "neither sent a request nor returned for 5 s (environment.call_timeout_s)" in hung
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "orphan").read_text())), "its child has ended")
    assert "exit status 3" in crashed
    assert "KeyError: 'no such page'" in raised and "runner.py" not in raised
    assert "sent the gateway no request" in silent
    assert "flooded the gateway with more than 112 requests" in bad

    # These ran into a limit, so they are trained on, with no reward.
    assert [episode(each).ending for each in limited] == ["token_limit", "turn_limit", "turn_limit"]
    assert [len(episode(each).turns) for each in limited] == [1, 3, 3]
    assert {(rewards(each)["environment"], rewards(each)["parts/won"]) for each in limited} == {(0, 0)}
    assert {each.group.completions[0].finish_reason for each in limited} == {"length"}
    assert "maximum context length" in episode(limited[0]).agent.limit
    metrics = episode_metrics(limited[:2], play.table.config)
    assert (metrics["agent/refused_ratio"], metrics["agent/forked_ratio"]) == (2 / 6, 2 / 4)


def test_running_into_a_limit_never_pays(play):
    values = [{"slow": -2, "cost": 3}, {"slow": 1, "cost": 0}, "hello"]
    parts = [
        {"use": "environment", "parts": {"slow": 1, "cost": -1}, "name": "parts"},
        {"use": "environment"},
    ]
    rows = [{"given": value, "answer": "hello"} for value in values]
    environment = {"agent": "plain.py:spends", "max_turns": 1}
    stopped = []
    for scored in play(environment, *rows, size=2, rewards=[*parts, {"use": "exact_match"}]):
        index = [each.episode.ending for each in scored.group.completions].index("turn_limit")
        stopped.append([scored.scores.rewards[name][index] for name in ("parts/slow", "parts/cost")])
    assert stopped == [[-2, 3], [0, 0], [None, None]]
    assert scored.scores.rewards["environment"] == [None, None], "or pass@k would read it"


def test_an_engines_error_is_not_the_agents_and_an_interrupt_hands_the_episode_back(play, tmp_path):
    with pytest.raises(ZeroDivisionError):
        play({"agent": "plain.py:returns"}, {"value": 1}, write=lambda prompt: 1 / 0)

    async def main():
        async with episodes_of(tmp_path, play.model, environment={"agent": "plain.py:returns"}) as table:
            table.use(engine := Script(table.tokenizer, EOS, str))
            engine.gate.clear()
            playing = asyncio.create_task(table.play({"value": 1}))
            while not engine.calls:
                await asyncio.sleep(0.01)
            table.episodes.interrupt()
            return await playing

    assert [(each.finish_reason, each.episode) for each in asyncio.run(main())] == [("abort", None)]


def test_a_command_reads_its_row_and_prints_or_posts_its_reward(play):
    lasts = ["0.5", '{"won": 1}', '"bye"', "all done"]
    rows = [*({"last": last} for last in lasts), {"last": "42", "posted": 0.25}, {"last": "1", "status": 4}]
    *scored, failed = play(
        {"command": [sys.executable, "plain.py"]},
        *({**row, "answer": "hello"} for row in rows),
        rewards=[{"use": "exact_match"}],
    )
    found = [(rewards(each)["environment"], rewards(each)["exact_match"]) for each in scored]
    assert found == [(0.5, 1), (1, 1), (None, 0), (None, 1), (0.25, 1)]
    assert failed == "in trouble\nthe command ended with exit status 4"


def test_what_a_command_leaves_behind_ends_with_its_episode(play, tmp_path):
    async def main():
        async with episodes_of(
            tmp_path, play.model, environment={"command": [sys.executable, "plain.py"]}
        ) as table:
            table.use(Script(table.tokenizer, EOS, lambda prompt: "hello"))
            await table.play({"last": "1", "orphan": True})
            orphan = int((tmp_path / "orphan").read_text())
            await asyncio.to_thread(wait_for, lambda: not psutil.pid_exists(orphan), "it has ended")

    asyncio.run(main())


def test_an_agent_runs_in_a_virtual_environment_of_its_own(play, tmp_path, verifiers):
    (tmp_path / "apart.py").write_text(
        "import importlib.util, plain\ndef solve():\n    plain.ask()\n"
        "    return {name: bool(importlib.util.find_spec(name)) for name in ('verifiers', 'torch')}"
    )
    (scored,) = play({"agent": "apart.py:solve", "venv": verifiers["venv"]}, {})
    assert (rewards(scored)["environment/verifiers"], rewards(scored)["environment/torch"]) == (1, 0)


JUDGED = """
import verifiers.v1 as vf
from sevens_env import SevensTaskset, TwoTurns

class Roles(vf.EnvConfig):
    solver: vf.AgentConfig = vf.AgentConfig(runtime={"type": "subprocess"})
    judge: vf.AgentConfig = vf.AgentConfig(runtime={"type": "subprocess"})

class Judged(vf.Env[Roles]):
    async def setup(self, agents):
        agents.judge.trainable = False

    async def run(self, task, agents):
        await agents.solver.run(task)
        if task.data.prompt == "judge it":
            await agents.judge.run(task)

__all__ = ["SevensTaskset", "TwoTurns", "Judged"]
"""


def test_a_verifiers_role_that_must_not_be_trained_cannot_be_played_by_the_model(play, tmp_path, verifiers):
    copy_agents(tmp_path)
    (tmp_path / "judged.py").write_text(JUDGED)
    rows = [{"verifiers_task": json.dumps({"prompt": text, "digit": "h"})} for text in ("go", "judge it")]
    environment = {**verifiers, "verifiers": "judged", "args": {}}
    alone, judged = play(environment, *rows, data={"train": {"verifiers": {}}})
    assert rewards(alone) == {"environment": 1.5, "environment/digits": 0.5, "environment/turns": 1}
    assert "the role 'judge' must not be trained" in judged


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"agent": "plain.py:return"}, "did you mean 'returns'"),
        ({"agent": "plain.py:needs", "args": {"depth": 1}}, "environment.args do not fit"),
        ({"agent": "plain.py:needs", "venv": "nowhere"}, "is no virtual environment"),
        ({"command": ["./nothing"]}, "is no program on the PATH"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_at_the_start(play, environment, message):
    with pytest.raises(InputError, match=message):
        play(environment)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment": {"agent": "solve"}}, "file.py:function"),
        ({"environment": {"agent": "a.py:f", "use": "a.py:G"}}, "remove `use`"),
        ({"environment": {"agent": "a.py:f", "command": ["a"]}}, "remove `command`"),
        ({"environment": {"command": ["a"], "args": {"a": 1}}}, "args are for"),
        ({"environment": {"command": ["a"], "venv": "v"}}, "venv is for"),
        ({"environment": {"verifiers": "a"}}, "plays only its own tasks"),
        ({"environment": {"agent": "a.py:f"}, "data": {"train": {"verifiers": {}}}}, "only it can play them"),
        ({"environment": {"agent": "a.py:f"}, "data": {"train": "a", "system_prompt": "b"}}, "sends its own"),
        ({"environment": {"agent": "a.py:f"}, "algorithm": {"name": "jepo"}}, "cannot train on episodes"),
        ({"environment": {"agent": "a.py:f"}, "algorithm": {"name": "priorzero"}}, "set environment.use"),
    ],
)
def test_settings_that_do_not_go_with_an_agent_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        build_config({"model": "a/b", "data": {"train": "a.jsonl"}, **settings}, tmp_path)


def test_an_agent_may_be_given_as_an_object_and_check_shows_its_episode(tmp_path, long_model, monkeypatch):
    def solve(question):
        from openai import OpenAI

        messages = [{"role": "user", "content": f"{question}\x1b[2J"}]
        OpenAI().chat.completions.create(model="m", messages=messages, n=2, max_tokens=3, temperature=0)
        return "my answer"

    settings = {"model": str(long_model), "data": {"train": [{"question": "Why?", "answer": "my answer"}]}}
    settings |= {"run": {"dir": str(tmp_path)}, "environment": {"agent": solve}, "rewards": "exact_match"}
    report = examine(config := rollstream.load_config(settings))
    assert report["examples"][0]["text"] == "<s>u:Why?\x1b[2J</s>a:"
    shown = describe(report, {})
    for line in ("request 2: a new conversation, forked", "| my answer", "rewards: exact_match 1"):
        assert line in shown
    assert "overridden: the client's temperature (0)" in shown

    monkeypatch.setattr(
        psutil, "virtual_memory", lambda real=psutil.virtual_memory: real()._replace(available=9)
    )
    assert (
        asyncio.run(
            play_one(config, load_model_info(config.model), Prompt(token_ids=[5], content="go"), paid=False)
        )
        is None
    )
