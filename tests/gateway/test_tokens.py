"""Tokens in, tokens out: whatever an agent does, each sampled token is trained once, in its own context."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.gateway.exchange import Ask, Message, Refusal
from actors.gateway.tree import completion_of
from common.messages import Group, Scored, Scores, decode, encode
from learner.algorithms import make_algorithm
from learner.algorithms.base import TrainingGroup
from learner.flow.validation import group_fault
from learner.policy.packing import Tree, inputs_of, plan
from tests.agents.test_templates import ARGUMENTS, TOOLS, WITH_TOOLS
from tests.support.chat_families import family_tokenizer, written_reply
from tests.support.gateway import assert_trained_once, session_of
from tests.support.groups import plain_config
from tests.support.models import EOS, tiny_tokenizer

QWEN = family_tokenizer("qwen3")
GO = Message("user", "go")


async def answer(one, ask, is_retry=False):
    with one.session.exchange(ask, repr(ask).encode(), is_retry) as exchange:
        result = await exchange.job
        exchange.is_delivered = True
        return [] if isinstance(result, Refusal) else [choice.message for choice in result.choices]


def sequences_of(one, completion):
    """As the learner makes them, from a group that has been through a message."""
    group = Group(task=one.task, completions=[completion])
    assert group_fault(group, one.task, vocabulary=1000, version=2) is None
    scored = decode(encode(Scored(group=group, scores=Scores(rewards={"math": [1.0]}))), Scored)
    training, trainer = TrainingGroup(scored, 0), make_algorithm(plain_config(), None)
    trainer.prepare([training])
    return training.sequences, trainer.objective(None, training.sequences) if training.sequences else None


REPLIES = st.sampled_from(
    [
        "",
        "ab",
        " a STOP b ",
        "<think>\nhm\n</think>\n\nab",
        "<think>\nnever ends",
        '<think>x</think><tool_call>{"name":"add","arguments":{"a":1}}</tool_call>',
        'so <tool_call>{"name": "add"}</tool_call><tool_call>{"name": "add"}</tool_call>',
        "<tool_call>{",
        "long " * 70,
    ]
)
EDITS = {
    "append": lambda history: history,
    "drop the reasoning": lambda history: [replace(message, reasoning="") for message in history],
    "summarise": lambda history: [history[0], Message("user", f"So far: {history[-1].content}")],
    "reword": lambda history: [*history[:-1], replace(history[-1], content="better")],
    "go back": lambda history: history[:-2] or history,
}
MOVES = st.fixed_dictionaries(
    {
        "branch": st.integers(0, 50),
        "edit": st.sampled_from(["append"] * 5 + list(EDITS)),
        "n": st.sampled_from([1, 1, 1, 2]),
        "max_tokens": st.sampled_from([None, None, 1, 9]),
        "stop": st.sampled_from([(), ("STOP",)]),
        "retried": st.booleans(),
    }
)


@settings(max_examples=150)
@given(
    rounds=st.lists(st.lists(MOVES, min_size=1, max_size=3), min_size=1, max_size=5),
    replies=st.lists(REPLIES, min_size=1, max_size=6),
    tokens=st.sampled_from([30, 600, 4000]),
)
def test_each_sampled_token_is_in_the_loss_exactly_once(rounds, replies, tokens):
    """The moves of a round run side by side. Each goes on from any conversation so far."""

    async def move(one, histories, branch, edit, retried, **request):
        history = EDITS[edit](histories[-1 - branch % len(histories)])
        results = [Message("tool", "2", call_id=call.id) for call in history[-1].calls]
        ask = Ask([*history, *(results or [Message("user", "and?")])], TOOLS, **request)
        given_back = await answer(one, ask)
        if retried:
            await answer(one, ask, is_retry=True)
        return [[*ask.messages, reply] for reply in given_back]

    async def play():
        one = session_of(
            *QWEN, lambda prompt: replies[len(prompt) % len(replies)], tokens=tokens, max_turns=16
        )
        histories = [[GO]]
        for moves in rounds:
            grown = await asyncio.gather(*(move(one, histories, **each) for each in moves))
            histories += [history for some in grown for history in some]
        return one

    one = asyncio.run(play())
    completion = completion_of(one.session.replies)
    assert_trained_once(completion, one.task, one.engine.calls)
    sequences, objective = sequences_of(one, completion)
    in_the_loss = np.concatenate([sequence.arrays["sampler_logps"] for sequence in sequences])
    assert sorted(-in_the_loss) == list(range(1, one.engine.sampled + 1))
    assert (objective.token_count, objective.completion_count) == (one.engine.sampled, 1)
    labels = np.repeat(*zip(*completion.spans, strict=True))[completion.loss_mask]
    versions = {
        logp: call.reply.spans[0][0] for call in one.engine.calls for logp in call.reply.sampler_logps
    }
    assert labels.tolist() == [versions[logp] for logp in in_the_loss]


def test_the_learner_computes_what_forks_share_once():
    async def play():
        one = session_of(*QWEN, lambda prompt: "a reply")
        history = [Message("user", "x" * 2000)]
        history += await answer(one, Ask(history))
        await asyncio.gather(*(answer(one, Ask([*history, Message("user", part)])) for part in "abcdef"))
        return one

    one = asyncio.run(play())
    sequences, _ = sequences_of(one, completion_of(one.session.replies))
    inputs = [inputs_of(sequence) for sequence in sequences]
    distinct_prefixes = {ids[: end + 1].tobytes() for ids in inputs for end in range(len(ids))}
    ((batch,),) = plan(sequences, 4096, 1, packed=True)
    assert len(sequences) == 6 and sum(map(len, inputs)) > 12_000
    assert len(Tree([inputs[index] for index in batch]).tokens) == len(distinct_prefixes) < 2300


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_in_every_family_the_model_reads_what_its_template_writes(name):
    """A call extends its segment. After the user's next message, most templates drop the reasoning."""
    tokenizer, stops = family_tokenizer(name)
    call = {"type": "function", "id": "call00000", "function": {"name": "add", "arguments": ARGUMENTS}}
    result = {"role": "tool", "name": "add", "content": "2", "tool_call_id": "call00000"}
    _, calling = written_reply(tokenizer, stops, {"content": "", "tool_calls": [call]}, [result], TOOLS)
    rendered, render = [], tokenizer.apply_chat_template

    async def play():
        one, history = session_of(tokenizer, stops, lambda prompt: calling, context=20_000), [GO]
        tokenizer.apply_chat_template = lambda *a, **k: rendered.append(render(*a, **k)) or rendered[-1]
        for later in ([], [], [Message("assistant", "It is 2."), Message("user", "again")]):
            (reply,) = await answer(one, Ask([*history, *later], TOOLS))
            assert tokenizer.decode(one.engine.calls[-1].prompt) == rendered[-1]
            assert [(each.name, json.loads(each.arguments)) for each in reply.calls] == [("add", ARGUMENTS)]
            history += [reply, Message("tool", "2", call_id=reply.calls[0].id)]
        return one

    one = asyncio.run(play())
    assert [reply.extends for reply in one.session.replies[:2]] == [False, True]
    assert_trained_once(completion_of(one.session.replies), one.task, one.engine.calls)
    if name == "qwen3":
        assert not one.session.replies[2].extends and "maybe 4" not in rendered[-1]


def test_another_form_of_call_is_read_by_the_response_template_and_refused_without_one():
    tokenizer, reply = tiny_tokenizer(), '<think>RUN add {"a": 2} END</think>RUN add {"a":1} END'
    tokenizer.chat_template = (
        "{{ tools }}{% for m in messages %}{{ m.role }}:{% if m.reasoning %}<think>{{ m.reasoning }}</think>"
        "{% endif %}{{ m.content }}{% for c in m.tool_calls %}RUN {{ c.function.name }} "
        "{{ c.function.arguments | tojson }} END{% endfor %}</s>{% endfor %}assistant:"
    )

    async def play():
        one = session_of(tokenizer, [EOS], lambda prompt: reply)
        with one.session.exchange(Ask([GO], TOOLS), b"", False) as exchange:
            if isinstance(first := await exchange.job, Refusal):
                return str(first)
        calling = first.choices[0].message
        await answer(one, Ask([GO, calling, Message("tool", "2")], TOOLS))
        return [call[1:] for call in calling.calls], one.session.replies[1].extends

    assert "writes calls in a form that is not known here" in asyncio.run(play())
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"RUN (?P<name>\w+)", "close": "END", "content": "json", "transform": call}
    fields = {"tool_calls": {**field, "repeats": True}, "content": {"close": "</s>"}}
    tokenizer.response_template = {"start_anchor": "</s>", "fields": fields}
    assert asyncio.run(play()) == ([("add", '{"a": 1}')], True)


@pytest.mark.parametrize(("stop", "extends"), [("<|user|>", True), ("<|observation|>", False)])
def test_a_sampled_stop_token_never_stands_in_for_the_header_of_another_role(stop, extends):
    tokenizer, stops = family_tokenizer("glm4moe")
    written = tokenizer.encode(f"\n<think></think>\nhello{stop}", add_special_tokens=False)

    async def play():
        one = session_of(tokenizer, stops, lambda prompt: written)
        await answer(one, Ask([GO, *await answer(one, Ask([GO])), Message("user", "and?")]))
        return one

    one = asyncio.run(play())
    assert "hello<|user|>\nand?" in tokenizer.decode(one.engine.calls[1].prompt)
    assert one.session.replies[1].extends == extends
