"""Turns appended under the chat templates of real models, which TRL's package carries."""

import json
from pathlib import Path

import numpy as np
import pytest
import trl
from trl.chat_template_utils import add_response_schema, parse_response

from actors.environments.chat import Chat
from actors.environments.tools import CallReader
from common.errors import InputError
from common.messages import Prompt
from tests.support.chat_families import THOUGHT, codec_of, family_tokenizer, written_reply
from tests.support.groups import plain_config
from tests.support.models import tiny_tokenizer

ARGUMENTS = {"a": 1, "code": "007", "items": [2, 3], "note": "x, y"}
KINDS = {"a": "integer", "code": "string", "items": "array", "note": "string"}
PARAMETERS = {name: {"type": kind, "description": "It."} for name, kind in KINDS.items()}
ADD = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": PARAMETERS}}
TOOLS = [{"type": "function", "function": ADD}]
KNOWN_TO_TRL = ["qwen3", "qwen3_5_think", "qwen3_coder", "glm4moe", "glm5", "gptoss", "gemma4", "llama3_1"]
KNOWN_TO_TRL += ["lfm2_2_5_v3", "nemotron_3_nano"]
WITH_TOOLS = [*KNOWN_TO_TRL, "mistral_medium_3_5", "deepseekv4_1_flash", "olmo3_instruct", "muse_glimmer"]
STOPS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
}


def chat_of(template, tools=(), stop=None):
    tokenizer, stop = tiny_tokenizer(), stop or STOPS.get(template, "</s>")
    tokenizer.add_special_tokens({"extra_special_tokens": [stop]})
    file = Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"
    tokenizer.chat_template = file.read_text() if template in STOPS else template
    return Chat(plain_config(), tokenizer, [tokenizer.convert_tokens_to_ids(stop)], list(tools))


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def appended(chat, reply, answer):
    parts = [chat.opening(Prompt(token_ids=[5], content="go"), "north"), chat.action(reply)]
    return chat.tokenizer.decode(np.concatenate([*parts, chat.between([answer], closed=True)]))


def requests(chat, reply):
    before = chat.opening(Prompt(token_ids=[5], content="go"), "")
    return CallReader(chat, TOOLS, codec_of(chat.tokenizer).marks).read(reply, before, chat.action(reply))[0]


def rendered(chat, *later, tools=None):
    messages = [said("user", "go\n\nnorth"), *later]
    return chat.tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "phi3"])
def test_appended_turns_are_what_the_template_would_write(template):
    chat, answer = chat_of(template), said("user", "a wall")
    assert appended(chat, "look", answer) == rendered(chat, said("assistant", "look"), answer)


def test_reasoning_that_the_template_would_drop_stays_as_it_was_sampled():
    chat, answer, reasoning = chat_of("qwen3"), said("user", "a wall"), "<think>\nhm\n</think>\n\n"
    rewritten = rendered(chat, said("assistant", reasoning + "look"), answer)
    assert "hm" not in rewritten
    assert appended(chat, reasoning + "look", answer) == rewritten.replace("look", reasoning + "look")


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}'),
    ],
)
def test_calls_are_read_and_answered_in_the_templates_own_form(template, reply):
    chat, result = chat_of(template, TOOLS), said("tool", "2", name="add")
    assert requests(chat, reply) == [("add", '{"a": 1}', "", "")]
    assert requests(chat, "It is 2.") == []
    call = said("assistant", "", tool_calls=[{"function": {"name": "add", "arguments": {"a": 1}}}])
    assert appended(chat, reply, result) == rendered(chat, call, result, tools=TOOLS)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_every_family_calls_tools_in_its_own_form(name):
    tokenizer, stops = family_tokenizer(name)
    chat, codec = Chat(plain_config(), tokenizer, stops, TOOLS), codec_of(tokenizer)
    functions = [{"name": "add", "arguments": ARGUMENTS}] * (1 if name in ("gptoss", "llama3_1") else 2)
    calls = [{"type": "function", "id": f"call0000{i}", "function": f} for i, f in enumerate(functions)]
    results = [said("tool", "2", name="add", tool_call_id=call["id"]) for call in calls]
    before, ids = written_reply(tokenizer, stops, {"content": "", "tool_calls": calls}, results, TOOLS)
    reply = codec.marks.opening(codec.raw(before)) + codec.marked(ids[:-1])

    found, message = CallReader(chat, TOOLS, codec.marks).read(reply, np.array(before), np.array(ids))
    assert [(call.name, json.loads(call.arguments)) for call in found] == [("add", ARGUMENTS)] * len(calls)
    answers = chat.between([said("tool", "2", name="add")] * len(calls), closed=True)
    whole = [said("user", "go"), said("assistant", "", tool_calls=calls, **THOUGHT), *results]
    expected = tokenizer.apply_chat_template(whole, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    assert expected.endswith(tokenizer.decode([ids[-1], *answers]))
    assert message["content"] == ""
    if name in KNOWN_TO_TRL:
        assert message == parse_response(add_response_schema(tokenizer), ids, prefix=before, tools=TOOLS)


def test_gpt_oss_ends_a_reply_with_its_stop_token_before_an_observation():
    tokenizer, stops = family_tokenizer("gptoss")
    between = Chat(plain_config(), tokenizer, stops, []).between([said("user", "a wall")], closed=False)
    assert tokenizer.decode(between) == "<|return|><|start|>user<|message|>a wall<|end|><|start|>assistant"


def test_another_form_of_call_needs_a_response_template():
    template = (
        "{{ tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
        "RUN {{ c.function.name }} {{ c.function.arguments | tojson }} END{% endfor %}</s>{% endfor %}"
    )
    chat, reply = chat_of(template, TOOLS), 'RUN add {"a": 1} END'
    with pytest.raises(InputError, match="writes calls in a form that is not known here"):
        requests(chat, reply)
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"RUN (?P<name>\w+)", "close": "END", "content": "json", "transform": call}
    fields = {"tool_calls": {**field, "repeats": True}, "content": {"close": "</s>"}}
    chat.tokenizer.response_template = {"start_anchor": "</s>", "fields": fields}
    assert requests(chat, reply) == [("add", '{"a": 1}', "", "")]
    assert requests(chat, "RUN add { END")[0].error == "Error: the call is malformed"
    assert requests(chat, f"<think>{reply}") == []


@pytest.mark.parametrize(
    ("template", "tools", "message"),
    [
        ("gemma3", TOOLS, "has no place for tools"),
        ("{{ messages[-1].content }}</s>", (), "leaves earlier replies out"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", (), "ends them with no stop token"),
        ("{% for m in messages %}{{ loop.index }}{{ m.content }}</s>{% endfor %}", (), "by its place"),
    ],
)
def test_a_template_that_cannot_be_appended_to_is_refused_by_name(template, tools, message):
    with pytest.raises(InputError, match=f"the chat template of model .*{message}"):
        chat_of(template, tools)
