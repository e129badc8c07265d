"""What the learner and the teachers agree on."""

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from .images.message import Images
from .segments import TokenIds

TEACHER_LOGPS = "teacher_logps"
"""A segment's array, in float32: each token's log-prob under the teacher, at temperature 1."""


class Teaching(BaseModel):
    """Who teaches a prompt."""

    model_config = ConfigDict(frozen=True)

    teacher: str
    """The `id` of its settings. It is empty for the student itself."""
    hinted: TokenIds | None = None
    """The prompt with the row's hint, which the teacher reads in place of the student's."""
    images: Images = ()
    """Those of that prompt."""


def vocabulary_fault(student: Mapping[str, int], teacher: Mapping[str, int]) -> str | None:
    """How two tokenizers' vocabularies differ, if they do. Only ids travel, so each must mean the same."""
    if student == teacher:
        return None
    number, _ = min((number, token) for token, number in student.items() ^ teacher.items())
    ours, theirs = (
        next((f"{token!r:.40}" for token, each in side.items() if each == number), "unused")
        for side in (student, teacher)
    )
    return (
        f"has another vocabulary than the student: it has {len(teacher):,} tokens and the student "
        f"{len(student):,}, and the id {number} is {theirs} for it and {ours} for the student. A teacher "
        "scores the student's token ids, so choose one with the same tokenizer."
    )
