"""The names that people give their columns."""

import re
import unicodedata

# Each is a list of tiers. The first tier with a match decides.
PROMPT_NAMES = (
    ("prompt", "messages", "conversation", "conversations", "question", "problem"),
    ("query", "instruction", "input"),
    ("prompts", "questions", "problems", "text"),
)
ANSWER_NAMES = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "final_answer", "short_answer", "expected_answer", "gold_answer", "gold"),
    ("solution",),
    ("answers", "target", "label", "reference", "output", "response"),
)
IMAGE_NAMES = ("images", "image")
HEADER_NAMES = frozenset(
    (*PROMPT_NAMES[0], *PROMPT_NAMES[1], *ANSWER_NAMES[1], "solution", "completion", "text", "label")
)
"""A row that holds one of these is taken for the header."""
PLURAL_NAMES = ("prompts", "questions", "problems", "answers", "solutions")
"""A header needs two of these names, because one alone may be a title such as `Questions`."""


def fold(name: str) -> str:
    """Normalise a column name for comparison: `Short Answer ` becomes `short_answer`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
