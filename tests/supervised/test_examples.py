"""Which tokens of a row are trained."""

import json
import re

import pytest

from common.errors import InputError
from learner.data.training import TrainingData
from learner.policy.model_info import ModelInfo
from tests.support.chat_families import family_tokenizer
from tests.support.data_files import data_config, model_info
from tests.support.models import EOS, tiny_tokenizer
from tests.support.teaching import assistant, read_examples, shown, user

CHAT = [user("q"), assistant("x"), user("r"), assistant("y")]
BOTH, LAST = "<s>u:q</s>a:«x</s>»u:r</s>a:«y</s>»", "<s>u:q</s>a:x</s>u:r</s>a:«y</s>»"
ONE = "<s>u:q</s>a:«x</s>»"
LAYOUTS = {
    "a conversation": ({"messages": CHAT}, {}, BOTH),
    "a conversation as text": ({"messages": json.dumps(CHAT)}, {}, BOTH),
    "a conversation with an answer for the rewards": ({"messages": CHAT, "answer": "7"}, {}, BOTH),
    "an unanswered last question": ({"messages": CHAT[:3]}, {}, ONE),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "x"}]},
        {},
        ONE,
    ),
    "a turn of weight 0": ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}, {}, LAST),
    "that weight as text": ({"messages": [CHAT[0], CHAT[1] | {"weight": "0"}, *CHAT[2:]]}, {}, LAST),
    "ShareGPT with weights": (
        {"conversations": [{"from": m["role"], "value": m["content"], "weight": m is CHAT[3]} for m in CHAT]},
        {},
        LAST,
    ),
    "a greeting": ({"messages": [assistant("hi"), *CHAT[:2]]}, {}, "<s>a:hi</s>u:q</s>a:«x</s>»"),
    "messages and a completion": ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {}, LAST),
    "a completion of several turns": ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, BOTH),
    "worked shots and an answer": ({"prompt": CHAT[:3], "answer": "y"}, {}, LAST),
    "text and a completion": ({"prompt": "q", "completion": "x", "answer": "7"}, {}, ONE),
    "a number": ({"question": "q", "answer": 0}, {}, "<s>u:q</s>a:«0</s>»"),
    "a named column": ({"prompt": "q", "answer": "7", "work": "x"}, {"reference_column": "work"}, ONE),
    "a template": ({"a": "q", "output": "x"}, {"template": "{a}"}, ONE),
    "a system prompt": ({"messages": CHAT[:2]}, {"system_prompt": "be"}, "<s>s:be</s>u:q</s>a:«x</s>»"),
    "no chat template": ({"prompt": "q=", "completion": "x"}, {"chat": False}, "<s>q=«x</s>»"),
    "an end token of its own": ({"prompt": "q=", "completion": "x</s>"}, {"chat": False}, "<s>q=«x</s>»"),
    "templated text": ({"prompt": "<s>u:q</s>a:", "completion": "x"}, {}, ONE),
    "a begun reply": (
        {"prompt": [user("q"), assistant("<think>")], "completion": "x"},
        {},
        "<s>u:q</s>a:<think>«x</s>»",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_trains_the_assistants_tokens_and_its_end_token(tmp_path, layout):
    row, data, expected = LAYOUTS[layout]
    _, [prompt] = read_examples(tmp_path, info := model_info(), [row], **data)
    assert shown(info.tokenizer, prompt) == [expected]


@pytest.mark.parametrize(
    ("row", "reason", "words"),
    [
        ({"messages": [user("q")]}, "no_reference", "no assistant turn"),
        ({"messages": [user("q"), assistant(" ")]}, "no_reference", "no assistant turn"),
        ({"messages": [user("q"), assistant("x" * 9000)]}, "too_long", "plus sampling.max_new_tokens"),
        ({"messages": [user("q"), assistant("x" * 2_000_000)]}, "too_long", "characters"),
        ({"messages": [user("q"), assistant("x", weight=0.5)]}, "bad_messages", "weight must be 0 or 1"),
        ({"messages": [CHAT[0], {"from": "function_call", "value": "f"}, *CHAT[2:]]}, "bad_messages", "role"),
        ({"messages": [user("q"), assistant("\ud83d")]}, "bad_text", "surrogate"),
        (
            {"messages": [user("q"), assistant("", tool_calls=[{"name": "add"}])]},
            "template_error",
            "tool call",
        ),
        ({"messages": [user("q"), assistant("x", tool_calls="add")]}, "bad_messages", "list of calls"),
    ],
)
def test_a_row_that_makes_no_example_is_skipped_and_counted(tmp_path, row, reason, words):
    config, prompts = read_examples(tmp_path, model_info(), [row, {"messages": CHAT}])
    data = TrainingData(config, model_info())
    assert len(list(iter(data.next, None))) == len(prompts) == 1 and data.skipped == {reason: 1}
    with pytest.raises(InputError, match=words):
        read_examples(tmp_path, model_info(), [row])


def test_a_token_across_the_end_of_the_prompt_is_cut_there(tmp_path):
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.add_tokens(["=x"])
    info = ModelInfo(tokenizer, None, [EOS], None)
    _, [prompt] = read_examples(tmp_path, info, [{"prompt": "q=", "completion": "x"}])
    assert shown(tokenizer, prompt) == ["<s>q=«x</s>»"]
    assert prompt.example[0].prompt.tolist() == prompt.token_ids.tolist()


def test_generation_marks_decide_where_the_template_has_them(tmp_path):
    info = model_info()
    info.tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}a:{{ m.content }}</s>"
        "{% endgeneration %}{% else %}u:{{ m.content }}{% endif %}{% endfor %}"
    )
    _, [prompt] = read_examples(tmp_path, info, [{"messages": CHAT}])
    assert shown(info.tokenizer, prompt) == ["<s>u:q«a:x</s>»u:r«a:y</s>»"]


def examples_under(family, folder, messages, **columns):
    tokenizer, stops = family_tokenizer(family)
    _, [prompt] = read_examples(
        folder, ModelInfo(tokenizer, None, stops, None), [{"messages": messages, **columns}]
    )
    return tokenizer, tokenizer.convert_ids_to_tokens(stops), shown(tokenizer, prompt)


def trained(texts):
    return [part for text in texts for part in re.findall("«(.*?)»", text, re.S)]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe"])
def test_a_template_that_drops_earlier_reasoning_trains_each_turn_as_it_would_be_prompted(tmp_path, family):
    replies = [assistant(f"<think>\n{thought}\n</think>\n\n{text}") for thought, text in ("AX", "BY")]
    messages = [user("q"), replies[0], user("r"), replies[1]]
    tokenizer, _, texts = examples_under(family, tmp_path, messages)
    assert [re.findall("[ABXY]", part) for part in trained(texts)] == [["A", "X"], ["B", "Y"]]
    for text, place in zip(texts, (1, 3), strict=True):
        prompt = tokenizer.apply_chat_template(messages[:place], tokenize=False, add_generation_prompt=True)
        assert text.partition("«")[0].removeprefix("<s>") == prompt.removeprefix("<s>")
        assert text[text.rindex("r" if place == 3 else "q", 0, text.index("«")) :].count("<think>") == 1


FAMILIES = "qwen2_5 qwen3 qwen3_coder qwen3_5_think qwen3_5_nothink llama3_1 gptoss glm4moe glm5 gemma4"
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "adder", "arguments": '{"left": 41}'}}
TOOL = {
    "type": "function",
    "function": {
        "name": "adder",
        "description": "Adds.",
        "parameters": {
            "type": "object",
            "properties": {"left": {"type": "integer", "description": "A number."}},
        },
    },
}


@pytest.mark.parametrize("family", [*FAMILIES.split(), "mistral_medium_3_5", "deepseekv3"])
def test_real_templates_train_replies_calls_and_stops_and_nothing_that_others_wrote(tmp_path, family):
    result = {"role": "tool", "name": "adder", "tool_call_id": CALL["id"], "content": "RESULT"}
    messages = [
        {"role": "system", "content": "SYSTEM"},
        user("FIRST"),
        assistant("", tool_calls=[CALL]),
        result,
    ]
    messages += [assistant("ONE", tool_calls=None), user("SECOND"), assistant("TWO")]
    _, stops, texts = examples_under(family, tmp_path, messages, tools=[TOOL])
    parts = trained(texts)
    assert [re.findall("SYSTEM|FIRST|RESULT|SECOND|ONE|TWO|41", part) for part in parts] == [
        ["41"],
        ["ONE"],
        ["TWO"],
    ]
    assert all(part.rstrip().endswith(tuple(stops)) for part in parts), parts
    assert '\\"' not in parts[0], "the arguments were quoted twice"
    if family.startswith("glm"):
        assert [part[part.rindex("<|") :] for part in parts] == ["<|observation|>", "<|user|>", "<|user|>"]
    if family in ("qwen2_5", "llama3_1", "qwen3_coder"):
        assert len(texts) == 1, "turns that continue each other are one sequence"


def test_only_the_marked_sources_of_a_mix_are_examples_and_the_curriculum_leaves_them_alone(tmp_path):
    config = data_config(tmp_path, [{"prompt": "q", "answer": "x"}] * 3)
    sources = [{"path": config.data.train[0].path, "weight": 3}]
    sources.append(sources[0] | {"weight": 1, "supervised": True})
    data = TrainingData(data_config(tmp_path, None, "learner.steps=9", train=sources), model_info())
    assert sum(bool(data.next().example) for _ in range(8)) == 2
    left_out_by_the_curriculum = [
        data.next(lambda *_: None) if data.turn() else data.next() for _ in range(8)
    ]
    assert sum(bool(prompt.example) for prompt in left_out_by_the_curriculum) == 2
