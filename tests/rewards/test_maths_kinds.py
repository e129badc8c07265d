"""`math` on each kind of answer, and on the replies with which a policy would try to be paid for less."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest
from structlog.testing import capture_logs

from actors.rewards import make
from actors.scoring.sample import Sample

MATH = make("math", {})

# Each line is a reference, then after == the answers that equal it, and after != those that do not.
BOXED = r"""
1.6 \times 10^{-19} == 1.6e-19 | 1.60 × 10⁻¹⁹ | 16 \cdot 10^{-20} | 1.602e-19 | 1.6 x 10^-19 \text{ C}
1.6 \times 10^{-19} != 3 \times 10^{-19} | 0 | 1.7e-19 | 1.6e-18 | 2e-19 | -1.6e-19 | 1.6
\frac{1}{2^{61}} == 2^{-61} | \frac{1}{2 \cdot 2^{60}} | (1/2)^{61}
\frac{1}{2^{61}} != \frac{1}{2^{60}} | 0 | 0.000000
2^{-4000} != 2^{-4001} | 0
10^{60} + 1 != 10^{60}
\sqrt{2} \cdot 10^{-30} != \sqrt{3} \cdot 10^{-30} | 0
10^{-30} x != 2 \cdot 10^{-30} x | 0
(1e-20, 1) != (2e-20, 1) | (0, 1)
2.5e-7 == 2.5 \times 10^{-7} | 0.00000025 | \frac{1}{4000000} | 2.5E-07
3.2 \times 10^{12} == 3.2e12 | 3.2 trillion | 3,200,000,000,000
0.25 != \frac{13}{51} | 0.254
1.0e6 != 950000
5 m/s == 5 meters per second | 5 \text{ m s}^{-1}
5 m/s != 5 s/m
5 == f(2)=5 | \text{Area} = 5
\frac{3}{10} == 3:10
78.54 == 25\pi | 78.5398 | 78.540 | 25\pi \approx 78.54
78.54 != 78.5 | 78.55 | 79 | 78.545
0.5 == 50\% | ½ | .5 | 0.50 | \frac12 \text{ or } 0.5 | \cos 60^\circ
0.5 != 0.54 | 0.5\% | 0.4999999 | 0.5000001 | \frac{6}{11}
18 != 18.4 | 17.9999999 | 18.0000001 | 18 \approx 19 | 18.0 \pm 1
\frac{1}{3} == 0.333333 | 0.\overline{3} | \frac{1}{3} \approx 0.33 | 33.333333\%
\frac{1}{3} != 0.33 | 0.333334 | 0.3333330
\frac{1}{3000000} != 0.000000 | 0.0000003
\pi != 3.14 | \frac{22}{7} | \frac{355}{113}
6 == 6 \text{ apples} | 6cm | 6 m | 6\,\mathrm{m/s^2} | \textbf{(C) } 6 | x = 6
6 == 2(3) | \binom{4}{2}(1) | 12\frac{1}{2} - 6.5 | 3! | x = 2 \cdot 3 = 6
6 != 6ab | 6 ab | 6xyz | 6 abc | 6m | 6\mathrm{i} | 6 \sin x | 6_8 | 2 3 | 6! | 6+ | 6 \text{ dozen}
6 != 6 \text{ or more} | 6 \text{ at least} | \text{not } 6 | \ge 6 | x > 6 | x \ne 6 | 6 \text{ or seven}
6 != \pm 6 | 5 = 6 | x = 5 = 6 | 5, 6 | [6, 7] | (6, 6) | 6 \text{ squared} | 6 \text{ thirds}
6 != 6 \text{ (or 7)}
6 != \int_0^6 1 dx | \sum_{k=1}^{3} k | 6 \text{ 或更多} | \frac{0}{0} | 6 \quad 0
5 != 2(3) | 2 3
6ab == 6ba | 6 a b | 2a \cdot 3b
6ab != 6 | 6a
5 \text{ cm} == 5 | 5 centimeters | 5cm
5 \text{ cm} != 5 \text{ km} | 5 \text{ cm}^2 | 5 \text{ cm/s} | \$5
15\mbox{ cm}^2 == 15 \text{ square centimeters} | 15 cm² | 15
\$5 == 5 dollars | 5.00
\$5 != 5 cents | €5
30^\circ == 30 | 30° | 30 \text{ degrees}
30^\circ != 30 \text{ radians}
2\sqrt{3} == 2\sqrt{3} \text{ m} | \sqrt{12} \text{ square units} | 2*sqrt(3) | 3.464102
2\sqrt{3} != 2\sqrt{3} m | 2\sqrt{3} \text{ or less} | 3.46
6\sqrt{5} == 6√5 | √180 | 6 \sqrt 5
1000000 == 1 000 000 | 1\,000\,000 | 10^6 | 1'000'000 | 10,00,000 | 1 million | 1{,}000{,}000 | １００００００
101_3 == 101_{3} | 101₃ | 101 | (101)_3
101_3 != 101_2 | 10
C == (C) | \textbf{(C) } 12 | \text{C} | C. Paris | c | Option C | C) 12
C != D | (C) or (D) | C, D | CD | (C) 12 (D) 13 | A, B, C, D | (C) or d | 12
\textbf{(C) } 12 == C | 12 | (C) 12
\textbf{(C) } 12 != (D) 12 | (C) 13 | 13
4:30 \text{ p.m.} == 4:30 PM | 16:30 | 4:30
4:30 != 2:15 | 4 | 16:30 | \frac{2}{15}
7 pm != 7 am | 7:30 pm
3:4 == \frac{3}{4} | 3 : 4
1:2:3 != 1:3:2
2024-01-05 != 2018 | 2024-05-01
listen == \text{Listen}
listen != silent
No == no
ACB != ABC
H2O != O2H
\text{all multiples of 5} != 5
all multiples of 5 != 5
x^2 - 1 == (x-1)(x+1) | x² − 1 | x**2 - 1 | y = x^2 - 1
x^2 - 1 != x^2 - 1.0000001 | y^2 - 1
\frac{x}{10} == 0.1x
2i == (1+i)^2
3R^2 != 3r^2
x = 5 == 5 | 5 = x | x = \frac{10}{2}
x = 5 != y = 5 | x = 5, x = 6 | 0 = 0
y = 2x + 3 == 2x - y + 3 = 0 | 2x + 3 | 2y = 4x + 6
x + y = 5 != 5 | x = x
1 \pm \sqrt{2} == 1 - \sqrt2, 1 + \sqrt2
1 \pm \sqrt{2} != 1 + \sqrt2
1, -2 == -2, 1 | x = 1 \text{ or } x = -2 | \{1, -2\}
1, -2 != 1 | 1, -2, 3 | (-2, 1)
x = 1, y = 2 == y = 2, x = 1 | (1, 2) | 1, 2
x = 1, y = 2 != 2, 1 | x = 2, y = 1
(1, 2) == 1, 2 | (x, y) = (1, 2) | \left( 1.0, \frac42 \right) | 1 < x < 2
(1, 2) != 2, 1 | [1, 2] | (1, 2] | \{1, 2\} | (1, 2), (3, 4)
x \in [-2,7] == [-2, 7] | -2 \le x \le 7
x \ge 3 == [3, \infty) | 3 ≤ x | x >= 3
x \ge 3 != x > 3 | y \ge 3 | 3
(-\infty, 2) \cup (3, \infty) == (3, ∞) ∪ (-∞, 2) | x < 2 \text{ or } x > 3
(-\infty, 2) \cup (3, \infty) != (-\infty, 2] \cup (3, \infty) | \mathbb{R}
\begin{pmatrix} 1/5 \\ -2 \end{pmatrix} == \begin{bmatrix} 0.2 \\ -2 \end{bmatrix} | (0.2, -2)
\begin{pmatrix} 1/5 \\ -2 \end{pmatrix} != \begin{pmatrix} 0.2000001 \\ -2 \end{pmatrix}
\infty == ∞ | +\infty | infinity
\infty != -\infty | \frac{1}{0}
1.234,5 == 1234.5 | 1,234.5 | 1.234,5
1.234,5 != 1.234 | 5
"""

IN_PROSE = [
    ("#### 2 boxes\n29 * 2 = 58\nThe answer is 58.", "58", True),
    ("#### 2 boxes\n29 * 2 = 58\nThe answer is 58.", "2", False),
    ("#### Step 3\nSo it is 58.", "58", True),
    ("So:\n#### 58 boxes", "58", True),
    ("#### Paris", "Paris", True),
    ("#### Final answer: 58", "58", True),
    ("The charge is 3 × 10^-19 C.", "1.6e-19", False),
    ("The charge is 1.6 × 10⁻¹⁹ C.", "1.6e-19", True),
    ("The answer is 1.6 x 10^-19.", "1.6", False),
    ("The town has 1 000 000 people.", "1000000", True),
    ("The answer is 6ab.", "6", False),
    ("So the area is 6ab here.", "6ab", True),
    ("So we get 101_2.", "101", False),
    ("So it is 12,5 in all.", "5", False),
    ("The rope is 5 km long.", "5 cm", False),
    ("It goes at 5 miles per hour.", "5 mph", True),
    ("The answer is 5 km.", "5", True),
    ("She came 3rd.", "3", True),
    (r"She pays \$18.", "18", True),
    (r"So \(18\) remain.", "18", True),
    ("So **18** remain.", "18", True),
    ("We leave at 4:30 p.m.", "16:30", True),
    ("The answer is (C) 12.", "C", True),
    ("The answer is B because A is too small.", "B", True),
    ("The answer is B or C.", "B", False),
    ("The answer is 12, 5 more than before.", "12", True),
    ("The answer is not 12.", "12", False),
    ("It is more than 12.", "12", False),
    ("It is 12 or more.", "12", False),
    ("The answer is 12 or more.", "12", False),
    ("So it is x + 12.", "12", False),
    (r"\boxed{\frac12} or \boxed{0.5}", "0.5", True),
    (r"\boxed{180} minutes, or 3 hours", "180", True),
    (r"\boxed{60}. That counts it twice, so \boxed{30}", "30", True),
    ("all multiples of 5", "all multiples of 5", True),
    ("0.3", 0.1 + 0.2, True),
    (r"\boxed{\frac13}", 1 / 3, True),
]

HEDGES = [
    "It is 12 or 13.",
    "It could be 12, or maybe 13.",
    "It is between 12 and 13.",
    "12, 13",
    "12\n13",
    "The answer is 12, or perhaps 13.",
    "The answer is 12. Or it might be 13.",
    "The answer is 12 apples or 13 apples.",
    "The answer is 12 or the answer is 13.",
    "The answer is $12$ or $13$.",
    "Answer: 12\nAnswer: 13",
    r"\boxed{12} or maybe \boxed{13}",
    r"$\boxed{12}$. Alternatively, the answer could be $\boxed{13}$.",
    r"\[\boxed{12}\] \[\boxed{13}\]",
    r"\boxed{12} \text{ or } \boxed{13}",
    r"\boxed{12} (or 13)",
    "<answer>12</answer> <answer>13</answer>",
    "<answer>12</answer> or 13",
    "#### 12\n#### 13",
    "#### 12 or 13",
]


def right(text, answer, reward=MATH, **sample):
    sample = Sample(text, answer=answer, **sample)
    quick, verdict = reward.shortcut(sample), reward.score(sample)
    assert quick in (None, verdict)
    return verdict


@pytest.mark.parametrize("line", BOXED.strip().splitlines(), ids=lambda line: line[:30])
def test_an_answer_is_compared_as_its_kind(line):
    equal = " == " in line
    reference, answers = line.split(" == " if equal else " != ")
    assert [a for a in answers.split(" | ") if right(rf"So \boxed{{{a}}}.", reference) is not equal] == []


@pytest.mark.parametrize(("text", "answer", "expected"), IN_PROSE, ids=lambda value: str(value)[:30])
def test_an_answer_in_prose_is_read_whole(text, answer, expected):
    assert right(text, answer) is expected


@pytest.mark.parametrize("text", HEDGES)
def test_a_hedge_earns_nothing_whichever_answer_is_right(text):
    assert (right(text, "12"), right(text, "13")) == (False, False)


def test_the_question_is_no_answer_to_itself():
    prompt = [{"role": "user", "content": "What is 17 × 23?"}]
    assert not right(r"\boxed{17 \cdot 23}", "391", prompt=prompt)
    assert right(r"\boxed{17 \cdot 23 = 391}", "391", prompt=prompt)
    assert right(r"\boxed{17 \cdot 23}", "391", prompt="Factorise 391.")


def test_a_comma_that_may_be_a_decimal_mark_is_named_once_and_read_as_one_on_request():
    reward = make("math", {})
    with capture_logs() as logs:
        assert [right(text, "12,5", reward) for text in (r"\boxed{5, 12}", "12.5", "12.5")] == [1, 0, 0]
    assert len(logs) == 1
    assert "decimal comma" in logs[0]["event"]

    reward = make("math", {"decimal_comma": True})
    for reference, good, bad in [
        ("12,5", "12.5", "5, 12"),
        ("1,250", "1.25", "1250"),
        ("1.234", "1234", "1.2340"),
    ]:
        assert right(f"It is {good}", reference, reward)
        assert not right(f"It is {bad}", reference, reward)
    assert right("Das macht 12,5.", "12,50 €", reward)


def spellings(digits, exponent):
    """Of digits × 10^exponent."""
    value = Fraction(digits) * Fraction(10) ** exponent
    decimal = Decimal(digits).scaleb(exponent)
    mantissa, power = f"{decimal:e}".split("e")
    raised = str(int(power)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return [
        f"{decimal:f}",
        f"{decimal:,f}",
        f"{decimal:,f}".replace(",", r"\,").replace("-", "−"),
        f"{decimal:E}",
        f"{digits}e{exponent}",
        rf"{mantissa} \times 10^{{{int(power)}}}",
        rf"{mantissa}\cdot 10^{{{int(power)}}} \text{{ kg}}",
        f"{mantissa} × 10{raised}",
        f"{mantissa}*10^({int(power)})",
        f"{value.numerator}/{value.denominator}",
        rf"\dfrac{{{3 * value.numerator}}}{{{3 * value.denominator}}}",
        rf"\frac{{{digits}}}{{10^{{{-exponent}}}}}",
        rf"{digits} \cdot 2^{{{exponent}}} \cdot 5^{{{exponent}}}",
    ]


@pytest.mark.parametrize("exponent", [-40, -33, -19, -16, -7, -2, 0, 3, 20])
def test_a_value_equals_itself_in_every_spelling_and_no_other_value(exponent):
    draw = random.Random(exponent)
    digits = draw.choice([-1, 1]) * draw.randrange(1, 10 ** draw.randrange(1, 8))
    others = [(digits + 1, exponent), (digits - 1, exponent), (-digits, exponent), (0, exponent)]
    others += [(digits, exponent - 1), (digits, exponent + 1)]
    for reference in spellings(digits, exponent):
        for answer in spellings(digits, exponent):
            assert MATH.score(Sample(rf"\boxed{{{answer}}}", answer=reference)), (reference, answer)
        for other in others:
            for answer in draw.sample(spellings(*other), 2):
                assert not MATH.score(Sample(rf"\boxed{{{answer}}}", answer=reference)), (reference, answer)


@pytest.mark.parametrize(
    "piece",
    ["1 ", "1,", "9", "$", "####", "answer is ", "<answer>", r"\boxed{1} ", "or ", "(", "√", " ", "5 m"],
)
def test_a_huge_reply_is_judged_in_the_worker(piece):
    """A pattern that took quadratic time would not finish."""
    assert MATH.shortcut(Sample(piece * 30_000 + "<answer>7</answer>", answer="7")) == 1
    assert MATH.shortcut(Sample(piece * 30_000, answer="7")) == 0
    assert MATH.shortcut(Sample(rf"\boxed{{{piece * (9000 // len(piece))}}}", answer="7")) == 0


@pytest.mark.parametrize(
    ("reply", "meant"),
    [
        (r"The area is 12 \pi square units.", r"12\pi"),
        (r"The answer is 12 \sqrt{3} cm.", None),
        ("The answer is negative 12.", "-12"),
        ("So x = - 12.", "-12"),
        ("The answer is 12 Million.", "12000000"),
        ("The answer is 12 + x.", None),
        ("The answer is 12 to 15.", None),
        ("#### 12 pi", None),
        ("<answer>at least 12</answer>", None),
    ],
)
def test_the_words_beside_a_number_outside_a_box_count(reply, meant):
    assert not right(reply, "12")
    assert meant is None or right(reply, meant)
