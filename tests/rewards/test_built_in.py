import json
import sys

import pytest

from actors.rewards import make
from actors.scoring.sample import Sample
from common.errors import InputError
from tests.support.scoring import byte_tokenizer, group_of, score_all, score_one


def values(name, args, texts, **sample):
    reward = make(name, args)
    reward.load()
    return [reward.score(Sample(text, **sample)) for text in texts]


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_format_counts_a_think_block_that_the_template_opened(tmp_path, special):
    tokenizer = byte_tokenizer(["</s>", *special])
    texts = ["3*4=12</think><answer>12</answer>", "<think>3*4=12</think>\n<answer>12</answer>\n"]
    groups = [
        group_of(texts, shown=shown, tokenizer=tokenizer) for shown in ("Q<think>\n", "Use <think> tags")
    ]
    opened, plain = score_all(tmp_path, [{"use": "format"}], groups, tokenizer)
    assert (opened.rewards["format"], plain.rewards["format"]) == ([1, 0], [0, 1])


def test_format_refuses_stray_text_and_repeated_nested_or_empty_blocks():
    good = "<think>a</think><answer>b</answer>"
    bad = [f"x{good}", f"{good}x", good * 2, "<think><answer>b</answer></think>", good.replace("b", " "), ""]
    assert values("format", {}, [good, *bad]) == [True] + [False] * len(bad)
    texts = ["<r>a</r> b", "<r>a</r>", "b", "<r>a</r><r>b"]
    assert values("format", {"think": "r", "answer": None}, texts) == [True, False, False, False]


def test_length_counts_tokens_and_finished_sees_the_limit(tmp_path):
    rewards = [
        {"use": "length"},
        {"use": "length", "name": "band", "args": {"min_tokens": 4, "target": 6, "max_tokens": 8}},
        {"use": "finished"},
    ]
    group = group_of(["a", "éé", "a" * 6, "a" * 10], cut=[3], max_new_tokens=10)
    assert score_all(tmp_path, rewards, [group])[0].rewards == {
        "length": [0.8, 0.5, 0.3, 0],
        "band": [0.5, 1, 0.5, 0],
        "finished": [1, 1, 1, 0],
    }


def test_exact_match():
    texts = [" New  York\n", "<think>Rome</think>So: <answer>New York</answer>", "new york.", "In New York"]
    assert values("exact_match", {}, texts, answer="New York") == [True, True, False, False]
    loose = {"ignore_case": True, "ignore_punctuation": True}
    assert values("exact_match", loose, texts, answer=["NYC", "New York"]) == [True, True, True, False]
    assert values("exact_match", {}, ["7", "007"], answer="007") == [False, True]
    assert values("exact_match", {}, ["18", "18.5"], answer=18.0) == [True, False]
    assert values("exact_match", {}, ["None"]) == [None]


def test_regex():
    assert values("regex", {"pattern": r"\d+"}, ["a1", "a"]) == [True, False]
    assert values("regex", {"pattern": r"\d+", "full": True}, ["a1", " 1\n"]) == [False, True]
    assert values("regex", {"pattern": "1", "skip_thinking": True}, ["<think>1</think>2"]) == [False]
    assert values("regex", {"pattern": "1", "compare": True}, ["<think>1", "1"], answer="1") == [False, True]
    choice = {"pattern": r"\((\w)\)", "compare": True, "ignore_case": True}
    assert values("regex", choice, ["(A), no: (b)", "(B), no: (A)", "B"], answer="B") == [True, False, False]


def test_a_pattern_that_backtracks_for_ever_costs_one_score(tmp_path):
    reward = {"use": "regex", "args": {"pattern": "^(a+)+$"}, "timeout_s": 1}
    scores = score_one(tmp_path, reward, ["aa", "a" * 60 + "b", "b"])
    assert scores.rewards == {"regex": [1, None, 0]}
    assert "time limit" in scores.errors[0].traceback


def test_json_schema_from_a_file_beside_the_config(tmp_path):
    schema = {"type": "object", "required": ["n"], "properties": {"n": {"$ref": "#/$defs/n"}}}
    (tmp_path / "s.json").write_text(json.dumps({**schema, "$defs": {"n": {"type": "number"}}}), "utf-8-sig")
    texts = ['{"n": 1}', '```json\n{"n": 1}\n```', '{"n": "1"}', '{"n": NaN}', "[" * 100_000]
    scores = score_one(tmp_path, {"use": "json_schema", "args": {"file": "s.json"}}, texts)
    assert scores.rewards == {"json_schema": [1, 1, 0, 0, 0], "json_schema/parses": [1, 1, 1, 0, 0]}


def test_json_schema_from_a_column_fetches_no_reference(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    schemas = ['{"type": "array"}', None, {"$ref": (tmp_path / "other.json").as_uri()}]
    groups = [group_of(["[]"], columns={"shape": schema}) for schema in schemas]
    scores = score_all(tmp_path, [{"use": "json_schema", "args": {"column": "shape"}}], groups)
    assert [s.rewards["json_schema"] for s in scores] == [[1], [None], [None]]
    assert "nothing is fetched" in scores[2].errors[0].traceback


def calling(*calls):
    lines = "\n".join(json.dumps({"name": name, "parameters": parameters}) for name, parameters in calls)
    return f"<think>t</think>\n<tool_call>\n{lines}\n</tool_call>"


def test_tool_call_gives_points_for_names_parameters_and_values():
    a, b = ("f", {"x": 1, "y": 2}), ("f", {"x": 3})
    cases = {  # of 6 points: 1 for the tools, 3 for the first call, 2 for the second
        calling(b, a): (1, 6),
        calling(a): (1, 0.5 + 3),
        calling(a, b, b, b): (1, 0.5 + 3 + 2),
        calling(("f", {"x": True, "z": 2}), b): (1, 1 + 1 / 3 + 2),
        calling(("g", a[1])): (1, 0),
        calling(a, b) + " Done.": (0, 6),
        calling(a, b).replace("}}", "}"): (1, 0),
        calling(a, b).replace("</think>", "") + "</think>": (0, 0),
    }
    results = values("tool_call", {"worst": 0, "best": 6}, cases, answer=calling(a, b))
    assert [(r["format"], r["correctness"]) for r in results] == [pytest.approx(c) for c in cases.values()]
    reply = "<think>t</think><response>Which?</response>"
    assert [r["score"] for r in values("tool_call", {}, [reply, calling(a), ""], answer=reply)] == [4, -3, -3]


def test_tool_call_gives_full_marks_to_toolrls_references(shared_data):
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table(shared_data / "toolrl_test.parquet").to_pylist()
    for answer in (row["reward_model"]["ground_truth"] for row in rows):
        assert values("tool_call", {}, [answer], answer=answer) == [
            {"score": 4, "format": 1, "correctness": 3}
        ]


def test_reasoning_gym_uses_the_tasks_own_scorer(tmp_path):
    gym = pytest.importorskip("reasoning_gym")
    entry = gym.create_dataset("leg_counting", size=1, seed=1)[0]
    columns = {"reasoning_gym_task": "leg_counting", "reasoning_gym_entry": json.dumps(entry)}
    answer = entry["answer"]
    texts = [f"<think>0</think><answer>{answer}</answer>", "none", answer * 2]
    groups = [group_of(texts, answer, columns=columns), group_of(["a"])]
    data = {"train": {"reasoning_gym": "leg_counting", "options": {"max_animals": 5}}}
    ours, other = score_all(tmp_path, [{"use": "reasoning_gym"}], groups, data=data)
    assert (ours.rewards["reasoning_gym"], other.rewards["reasoning_gym"]) == ([1, 0, 0.5], [None])
    assert values("reasoning_gym", {"partial_credit": False}, texts, columns=columns) == [1, 0, 0]


def test_reasoning_gym_accepts_a_right_grid_though_json_has_no_tuples():
    entry = pytest.importorskip("reasoning_gym").create_dataset("rearc", size=1, seed=5)[0]
    columns = {"reasoning_gym_task": "rearc", "reasoning_gym_entry": json.dumps(entry)}
    right, wrong = values("reasoning_gym", {}, [entry["answer"], "1 2"], columns=columns)
    assert right == 1 and wrong < 0.1


def test_reward_model_gives_the_classifiers_output(tmp_path, tiny_model):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with pytest.raises(InputError, match="is not a reward model"):
        make("reward_model", {"model": str(tiny_model)}).load()
    network = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).eval()
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    network.save_pretrained(tmp_path / "marker")
    tokenizer.save_pretrained(tmp_path / "marker")

    def expected(text, last=512):
        turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]
        ids = tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"][-last:]
        return pytest.approx(network(torch.tensor([ids])).logits.item(), abs=1e-5)

    scores = score_one(
        tmp_path, {"use": "reward_model", "args": {"model": "marker"}}, ["yes", "x" * 600, "no"]
    )
    assert scores.rewards == {"reward_model": [expected("yes"), None, expected("no")]}
    assert "max_tokens" in scores.errors[0].traceback
    cutting = {"model": str(tmp_path / "marker"), "max_tokens": 20}
    long = "x" * 600 + "end"
    assert values("reward_model", cutting, [long], prompt="Q") == [
        {"score": expected(long, 20), "truncated": 1}
    ]
    begun = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So "}]
    assert values("reward_model", cutting, ["no"], prompt=begun)[0]["score"] == expected("So no")


def test_a_missing_extra_is_installed_from_the_checkout(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(InputError, match=r"checkout, run: .* -m pip install -e '\.\[reasoning-gym\]'"):
        make("reasoning_gym", {}).load()
