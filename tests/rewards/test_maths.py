import json
from fractions import Fraction

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.rewards import make
from actors.scoring.sample import Sample
from tests.support.scoring import group_of, score_all, score_one

MATH = make("math", {})


def rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def right(text, answer, **sample):
    sample = Sample(text, answer=answer, **sample)
    assert MATH.shortcut(sample) in (None, MATH.score(sample))
    return MATH.score(sample)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("7 + 5 = 12.", "12", True),
        ("7 + 5 = 12.", "5", False),
        ("So we get 12-5", "-5", False),
        ("5 - 12 = -7", "-7", True),
        ("5 - 12 = -7", "7", False),
        ("It is...12", "12", True),
        ("The answer is 7 + 5 = 12.", "12", True),
        ("The answer is 7 + 5 = 12.", "7", False),
        ("The answer is 12, since we add 7 and 5.", "12", True),
        ("The answer is 12 or 13.", "12", False),
        ("The answer is 12 or 13.", "13", False),
        ("**Answer:** $1,200 in all, over 3 days", "1200", True),
        ("It costs $5 and then $6.", "6", True),
        ("The change is -$4.", "-4", True),
        ("The area is 48 cm^2", "48", True),
        (r"The side is $2\sqrt{3}$.", "3", False),
        (r"The side is $2\sqrt{3}$.", r"\sqrt{12}", True),
        (r"The side is 2\sqrt{3} long.", "3", False),
        (r"That leaves \frac{3}{4} of it.", "0.75", True),
        ("That makes 2^3", "8", True),
        ("She has 1 1/2 cakes", "1.5", True),
        (r"\boxed{2\frac{1}{2}}", "5/2", True),
        (r"\boxed{0.333333}", r"\frac13", True),
        (r"\boxed{0.33}", r"\frac13", False),
        (r"\boxed{0.0000001}", "0.0000002", False),
        (r"\boxed{50\%}", "0.5", True),
        (r"\boxed{2x}", "2", False),
        (r"\boxed{2\pi}", "2", False),
        (r"\boxed{5 \text{ square feet}}", "5", True),
        (r"\boxed{1 2}", "12", False),
        (r"\boxed{1/0}", "1", False),
        (r"\boxed{x = 5}", "5", True),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", True),
        (r"\boxed{(2, 1)}", "(1,2)", False),
        (r"$\boxed{-2}$ and $\boxed{1}$", "1, -2", True),
        (r"\boxed{12} or \boxed{13}", "13", False),
        (r"\boxed{12}. No, it is \boxed{12", "12", False),
        (r"\boxed{\text{Evelyn}}", "evelyn", True),
        ("<answer>She has 15 apples.</answer>", "15", True),
        ("<answer>Either 14 or 15.</answer>", "15", False),
        ("#### 1. Add them\nWe get 9.", "9", True),
        ("#### 57\n" + "and so it goes on " * 60, "57", True),
        ("#### 57 " + "and so it goes on " * 60, "57", True),
        ("#### 57\nNext question: what is 3 + 4?", "57", True),
        ("<think>It is 12", "12", False),
        ("7", "007", True),
        (r"\boxed{5 million}", "5", False),
        (r"\boxed{5 \text{ million}}", "5 billion", False),
        ("That makes 2.5 million people.", "2500000", True),
        ("The answer is 7 am.", "7 pm", False),
        ("The answer is 7 pm.", "7", True),
        (r"\boxed{7 amps}", "7", True),
        ("The answer is 4:30", "4", False),
        ("The answer is 12 - 5, which is 7", "12", False),
        ("The answer is 12 - 5, which is 7", "7", True),
        ("The answer is 10 or 11 apples", "10", False),
        ("#### 10 11 12 13", "10", False),
        ("#### 10 11", "21", False),
        ("0.00001", 1e-05, True),
        ("4", ["3", "4"], True),
        ("9", "Adding 4 and 5, the answer is 9.", True),
        ("9", None, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_reads_the_one_answer_that_a_text_gives(text, answer, expected):
    assert right(text, answer) is expected


def test_thinking_that_the_prompt_opened_and_the_limit_cut_gives_no_answer():
    assert not right("so 12", "12", prompt_end="<think>\n", finished=False)
    assert right("so 11</think>12", "12", prompt_end="<think>\n", finished=False)


def test_marked_extraction_ignores_free_text():
    marked = make("math", {"extract": "marked"})
    texts = ["The answer is 3", r"\boxed{3}", "#### 3", "<answer>3</answer>"]
    assert [marked.score(Sample(text, answer=3)) for text in texts] == [False, True, True, True]


@given(st.integers(-(10**30), 10**30), st.integers(1, 999))
def test_plain_numbers_are_exact_and_need_no_child(top, bottom):
    assert MATH.shortcut(Sample(f"In all, {top:,}.", answer=top)) == 1
    assert MATH.shortcut(Sample(f"In all, {top + 1:,}.", answer=top)) == 0
    assert MATH.shortcut(Sample(rf"\boxed{{\frac{{{top}}}{{{bottom}}}}}", answer=Fraction(top, bottom))) == 1


@given(st.lists(st.sampled_from([*"019.,/-e$%^{} \n=٣²", r"\boxed{", r"\frac", "####", "answer is"])))
def test_no_text_breaks_the_search_for_an_answer(pieces):
    text = "".join(pieces)
    assert MATH.shortcut(Sample(text, answer="5")) in (0, 1, None)
    assert MATH.shortcut(Sample("5", answer=text)) in (0, 1, None)


def test_a_tower_of_exponents_is_wrong_counted_and_costs_no_other_score(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    texts = ["9", "8", r"\boxed{9^{9^{9^{9}}}}", r"\boxed{3^2}", r"\boxed{2^3}", "9", "9", "1"]
    scores = score_one(tmp_path, {"use": "math", "timeout_s": 3}, texts, answer="9")
    assert scores.rewards == {"math": [1, 0, 0, 1, 0, 1, 1, 0]}
    assert scores.metrics == {"rewards/math/unchecked": [0, 0, 1, 0, 0, 0, 0, 0]}
    assert set(psutil.Process().children(recursive=True)) <= before


def test_the_hard_answer_cases(shared_data, tmp_path):
    cases = rows(shared_data / "answer_cases.jsonl")
    groups = [group_of([case["completion"]], case["answer"]) for case in cases]
    scores = score_all(tmp_path, [{"use": "math", "timeout_s": 3}], groups)
    assert [s.rewards["math"][0] for s in scores] == [case["correct"] for case in cases]


@pytest.mark.parametrize(
    ("file", "column"), [("gsm8k_train", "answer"), ("gsm8k_test", "answer"), ("math500_test", "solution")]
)
def test_accepts_reference_solutions_and_not_those_of_other_problems(shared_data, file, column):
    data = rows(shared_data / f"{file}.jsonl")
    assert sum(MATH.score(Sample(row[column], answer=row["answer"])) for row in data) == len(data)
    assert sum(MATH.score(Sample(data[i][column], answer=data[i + 1]["answer"])) for i in range(60)) <= 3
