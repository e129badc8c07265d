import json

import pytest
import structlog

from common.errors import InputError, RunError
from rollstream.score import score
from tests.support.scoring import config_with, own


@pytest.fixture
def run(tmp_path, capsys):
    def run(rewards, rows, **sections):
        file = tmp_path / "ready.jsonl"
        file.write_text("".join(f"{json.dumps(row)}\r\n\r\n" for row in rows), "utf-8-sig")
        with structlog.testing.capture_logs():
            score(config_with(tmp_path, rewards, **sections), file)
        return printed(capsys)

    return run


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_prints_a_line_per_row_in_order_with_no_model_or_prompt(run):
    rows = [{"Completion": f"It is {n}.", "Answer": n - n % 2} for n in range(100)]
    assert run([{"use": "math"}], rows) == [{"math": 1}, {"math": 0}] * 50


def test_rows_are_read_as_in_training(run, tmp_path, tiny_model):
    source = """
    def reward(prompts, completions, completion_ids, answer, level):
        assert prompts == [[{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]]
        assert (completions[0][0]["content"], answer) == ("abc", ["7"])
        return [{"score": len(completion_ids[0]), "level": level[0]}]
    """
    row = {"prompt": [{"role": "user", "content": "Q"}], "completion": "abc", "truth": "7", "level": 2}
    data = {"submitted": True, "system_prompt": "S", "answer_column": "truth"}
    lines = run([own(tmp_path, source)], [row], model={"name": str(tiny_model)}, data=data)
    assert lines == [{"reward": 3, "reward/level": 2}]


def test_ready_text_has_no_return_from_an_environment(run):
    rewards = [{"use": "finished"}, {"use": "environment", "parts": {"won": 1}}]
    assert run(rewards, [{"completion": "a"}], environment={"use": "textworld"}) == [{"finished": 1}]


def test_a_failed_reward_is_null_and_fails_the_command_after_the_last_row(run, tmp_path, capsys):
    reward = own(tmp_path, "def reward(completions): return [1 / int(completions[0][0]['content'])]")
    with pytest.raises(RunError, match="'reward' on 1 of 2 rows"):
        run([reward], [{"completion": [{"role": "assistant", "content": text}]} for text in "02"])
    assert printed(capsys) == [{"reward": None}, {"reward": 0.5}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"completion": "1"}, {"reply": "1"}], r"ready.jsonl:3: the row has no 'completion'.*'reply'"),
        ([{"completion": ["a", "b"]}], "must be text, or messages"),
        ([{"completion": "1", "answer": 1, "gold": 2}], "the answer could be"),
        ([], "no rows"),
    ],
)
def test_a_wrong_file_is_refused(run, rows, message):
    with pytest.raises(InputError, match=message):
        run([{"use": "math"}], rows)
