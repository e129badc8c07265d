import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from structlog.testing import capture_logs

from common.errors import InputError
from learner.data import survey
from learner.policy.memory_plan.choice import Layout
from learner.policy.memory_plan.machine import read_machine
from learner.policy.model_info import load_model_info
from rollstream.check.memory import estimate_memory
from rollstream.check.report import check, examine
from tests.support.data_files import data_config, write_rows
from tests.support.models import make_tiny_model

WITH_TOOLS = Path(__file__).parents[2] / "examples" / "agent" / "chatml_with_tools.jinja"
ROWS = [
    {"question": "[bold]1+1[/] \x1b[2J", "answer": "2"},
    {"question": "2+2", "answer": "4"},
    {"question": "2+2", "answer": "4"},
    {"question": "x" * 600, "answer": "0"},
]
REWARDS = """
def right(completions, answer, **columns):
    return [float(c == a) for c, a in zip(completions, answer)]

def never(completions, **columns):
    return [0.0 for _ in completions]

def faulty(completions, **columns):
    return [1 / 0]
"""


@pytest.fixture
def config(tmp_path, tiny_model):
    (tmp_path / "rewards.py").write_text(REWARDS)

    def config(*names, rows=ROWS):
        rewards = json.dumps([f"{tmp_path}/rewards.py:{name}" for name in names] or ["length"])
        held_out = write_rows(
            tmp_path / "test.jsonl", [{"question": q, "answer": "4"} for q in ("2+2 ", "1+3")]
        )
        return data_config(tmp_path, rows, f"rewards={rewards}", model=tiny_model, eval=held_out)

    return config


def test_the_json_report(config, capsys, tiny_model):
    settings = config("right", "never")
    check(settings, as_json=True)
    report = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (report["rows"], report["skipped"], report["duplicates"]) == (4, {"too_long": 1}, 1)
    example = report["examples"][1]
    assert (example["text"], example["answer"]) == ("<s>u:2+2</s>a:", "4")
    assert load_model_info(settings.model).tokenizer.decode(example["token_ids"]) == example["text"]
    assert (report["prompt_limit"], report["sampled"]) == (512 - 32, False)
    assert report["held_out"]["test"]["overlap"] == 1
    assert (report["rewards"]["right"]["mean"], report["rewards"]["never"]["mean"]) == (1, 0)
    assert [warning for warning in report["warnings"] if "'never' pays nothing" in warning]


@pytest.mark.parametrize("asked", [False, True])
def test_the_report_shows_what_jepo_trains_on(tmp_path, tiny_model, capsys, asked):
    rows = [{"question": "Why? End with <answer>." if asked else "Why?", "proof": "because"}]
    settings = ["algorithm.name=jepo", "data.reference_column=proof", "rewards=[finished]"]
    check(data_config(tmp_path, rows, *settings, model=tiny_model), as_json=False)
    text = capsys.readouterr().out
    assert "the chain through '<answer>', the reference, '</answer>', the end token" in text
    assert "reference from 'proof'" in text and "without an answer" not in text
    assert "reference tokens: 7 to 7" in text and "rewards are only reported" in text
    assert ("No prompt tried mentions JEPO's marker '<answer>'" in text) != asked


@pytest.mark.parametrize("own_template", [True, False])
def test_a_worked_call_is_shown_to_the_model_or_missed_aloud(tmp_path, tiny_model, own_template):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [{"role": "user", "content": "1"}, {"role": "assistant", "tool_calls": [call]}]
    rows = [{"prompt": [*turns, {"role": "tool", "content": "2"}]}]
    overrides = [] if own_template else [f"model.chat_template={WITH_TOOLS}"]
    with capture_logs() as logs:
        (example,) = examine(data_config(tmp_path, rows, *overrides, model=tiny_model))["examples"]
    shown = 'assistant\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|im_end|>'
    assert (shown in example["text"]) != own_template
    assert any("tool_calls" in line["event"] for line in logs) == own_template


def test_a_row_cannot_drive_the_terminal(config, capsys):
    check(config(), as_json=False)
    text = capsys.readouterr().out
    assert "| <s>u:[bold]1+1[/] \\x1b[2J</s>a:" in text
    assert "1 skipped as too_long, such as train.jsonl:4" in text
    assert "such as train.jsonl:1, hold control characters" in text


def test_a_reward_that_raises_fails_the_check(config):
    with pytest.raises(InputError, match=r"(?s)reward 'faulty' fails on train\.jsonl:1.*ZeroDivisionError"):
        examine(config("faulty"))


def test_large_data_is_sampled_and_the_report_says_so(config, capsys, monkeypatch):
    monkeypatch.setattr(survey, "MAX_ROWS", 20)
    check(config(rows=[{"question": str(number)} for number in range(100)]), as_json=False)
    assert "a sample of 20 rows" in capsys.readouterr().out


def test_memory_follows_the_model_and_the_settings(tmp_path, tiny_model):
    def estimate(*overrides):
        config = data_config(tmp_path, ROWS, "model.dtype=float32", *overrides, model=tiny_model)
        return estimate_memory(Layout(config, load_model_info(config.model), read_machine(1, 1)), 8)

    weights = sum(tensor.nbytes for tensor in load_file(tiny_model / "model.safetensors").values())
    full = estimate("algorithm.kl_weight=0.1", "generator.max_completions=3")
    parts = [full["learner"][part] for part in ("weights", "gradients", "optimiser", "reference")]
    assert parts == [weights, weights, 2 * weights, weights]
    layers, key_and_value, tokens = 2, 2 * 32 * 4, 8 + 32
    assert full["generator"]["KV cache"] == 3 * tokens * layers * key_and_value
    assert estimate("learner.max_in_flight=1000") == estimate(), "that setting can only lower the limit"

    lora = estimate("algorithm.kl_weight=0.1", "model.lora={rank: 2, target_modules: [q_proj]}")["learner"]
    assert lora["gradients"] == layers * 2 * (64 + 64) * 4
    assert "reference" not in lora
    with pytest.raises(InputError, match="target_modules"):
        estimate("model.lora.target_modules=[nothing]")


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


@pytest.mark.parametrize(
    ("name", "rows", "prompt", "answer"),
    [
        ("gsm8k_train.jsonl", 7473, "question", "answer"),
        ("gsm8k_test.jsonl", 1319, "question", "answer"),
        ("math500_test.jsonl", 500, "problem", "answer"),
        ("ifeval_input_data.jsonl", 541, "prompt", None),
        ("toolrl_test.parquet", 80, "prompt", "reward_model.ground_truth"),
        ("verl_gsm8k_test.parquet", 1319, "prompt", "reward_model.ground_truth"),
        ("chat_math_prompts.jsonl", 10, "messages", "answer"),
        ("chat_conversations.jsonl", 128, "messages", None),
        ("imo_proofbench_v2.csv", 60, "Problem", "Short Answer"),
    ],
)
def test_public_files_pass_as_they_are(tmp_path, shared_data, long_model, name, rows, prompt, answer):
    config = data_config(tmp_path, model=long_model, train=str(shared_data / name), max_prompt_tokens=30_000)
    report = examine(config)
    (source,) = report["sources"]
    assert (report["rows"], report["skipped"], report["sampled"]) == (rows, {}, False)
    assert (source["prompt_column"], source["answer_column"]) == (prompt, answer)


def test_a_trusted_and_pinned_model_without_code_of_its_own_passes(config):
    config = config()
    model = config.model.model_copy(update={"revision": "main", "options": {"trust_remote_code": True}})
    assert examine(config.model_copy(update={"model": model}))["memory"] == examine(config)["memory"]
