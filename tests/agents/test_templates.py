"""Turns appended under the chat templates of real models, which TRL's package carries."""

from pathlib import Path

import numpy as np
import pytest
import trl

from actors.environments.chat import Chat
from actors.environments.tools import CallReader
from common.errors import InputError
from common.messages import Prompt
from tests.support.groups import plain_config
from tests.support.models import tiny_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Add.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "It."}}},
        },
    }
]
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
    reader = CallReader(chat, TOOLS)
    assert reader.read(reply, None, None) == [("add", '{"a": 1}', "")]
    assert reader.read("It is 2.", None, None) == []
    call = said("assistant", "", tool_calls=[{"function": {"name": "add", "arguments": {"a": 1}}}])
    assert appended(chat, reply, result) == rendered(chat, call, result, tools=TOOLS)


def test_another_form_of_call_needs_a_response_template():
    from trl.chat_template_utils import qwen3_5_template

    chat = chat_of("qwen3_5_think", TOOLS)
    with pytest.raises(InputError, match="writes calls in a form that is not known here"):
        CallReader(chat, TOOLS)
    chat.tokenizer.response_template = qwen3_5_template
    reply = (
        "hm</think>\n\n<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    )
    before = chat.opening(Prompt(token_ids=[5], content="go"), "")
    assert CallReader(chat, TOOLS).read(reply, before, chat.action(reply)) == [("add", '{"a": 1}', "")]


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
