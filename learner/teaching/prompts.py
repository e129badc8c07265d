"""Marks a prompt with its teacher, and builds the teacher's own prompt where it gets a hint."""

from pathlib import Path
from typing import Any

from common.config import Config
from common.config.data import Layout
from common.config.teacher import HINT_TEMPLATE, Teacher
from common.messages import Prompt
from common.teaching import Teaching
from learner.data.columns import Columns, as_text, fill, get
from learner.data.prompts import Messages, PromptMaker, Unusable
from learner.data.tables import DatasetRow
from learner.policy.model_info import ModelInfo


class TaughtMaker(PromptMaker):
    def __init__(
        self, config: Config, info: ModelInfo, layout: Layout, teacher: Teacher, *, held_out: bool
    ) -> None:
        super().__init__(config, info, layout)
        self._teacher, self._held_out = teacher, held_out
        self._hinting = _HintedMaker(config, info, layout, teacher) if teacher.hint_column else None

    def _make(self, row: DatasetRow, origin: str, columns: Columns, folder: Path | None) -> Prompt:
        prompt = super()._make(row, origin, columns, folder)
        try:
            hinted = self._hinting.make(row, origin, columns, folder) if self._hinting else None
        except Unusable as error:
            if self._held_out:  # its rewards can be measured all the same
                return prompt
            raise Unusable(error.reason, f"with the teacher's hint, {error}", error.tokens) from None
        view = {"hinted": hinted.token_ids, "images": hinted.images} if hinted else {}
        return prompt.model_copy(update={"teaching": Teaching(teacher=self._teacher.id, **view)})


class _HintedMaker(PromptMaker):
    def __init__(self, config: Config, info: ModelInfo, layout: Layout, teacher: Teacher) -> None:
        super().__init__(config, info, layout)
        self._column, self._template = teacher.hint_column, teacher.hint_template or HINT_TEMPLATE

    def _content_with_images(
        self, row: DatasetRow, columns: Columns
    ) -> tuple[str | Messages, Any, list[Any]]:
        content, final_turn, images = super()._content_with_images(row, columns)
        if not (hint := _text_of(get(row, self._column))).strip():
            raise Unusable("no_hint", f"the column '{self._column}' is empty or missing")
        if self._is_rendered(content):
            raise Unusable("template_error", "the text is templated already, so the hint has no place")
        if isinstance(content, str):
            return self._with_hint(content, hint), final_turn, images
        if (
            place := max((i for i, turn in enumerate(content) if turn["role"] == "user"), default=None)
        ) is None:
            raise Unusable("bad_messages", "there is no user message to add it to")
        asking = content[place] | {"content": self._with_hint(content[place]["content"], hint)}
        return [*content[:place], asking, *content[place + 1 :]], final_turn, images

    def _with_hint(self, prompt: str, hint: str) -> str:
        return fill(self._template, frozenset({"prompt", "hint"}), {"prompt": prompt, "hint": hint})


def _text_of(value: Any) -> str:
    """A hint may be messages, as in TRL's `completion` column."""
    if isinstance(value, list) and all(isinstance(turn, dict) and "content" in turn for turn in value):
        return "\n\n".join(as_text(turn["content"]) for turn in value)
    return as_text(value)
