"""From data files to prompts."""

from typing import Any

from common.config import Config
from common.config.data import Layout
from common.messages import Prompt
from common.tables import open_table

from ..model_info import ModelInfo


def _prompt(layout: Layout, info: ModelInfo, row: dict[str, Any], origin: str) -> Prompt:
    key = layout.prompt_column or next(k for k in ("prompt", "question", "problem", "messages") if k in row)
    content, tokenizer = row[key], info.tokenizer
    if tokenizer.chat_template and layout.chat is not False:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        ids = tokenizer.encode(text, add_special_tokens=False)
    else:
        ids = tokenizer.encode(content)
    columns = {name: value for name, value in row.items() if name != key}
    answer = row.get(layout.answer_column or "answer")
    return Prompt(token_ids=ids, content=content, answer=answer, columns=columns, origin=origin)


class TrainingData:
    def __init__(self, config: Config, info: ModelInfo) -> None:
        self._config, self._info, self._drawn = config, info, 0
        self._rows = [row for source in config.data.train for row in open_table(source.path or "")]
        self.rows = len(self._rows)
        self.skipped: dict[str, int] = {}

    def next(self) -> Prompt | None:
        if not self.rows or (self._config.epochs and self.epoch >= self._config.epochs):
            return None
        origin, row = self._rows[self._drawn % self.rows]
        self._drawn += 1
        return self.prepare(row, origin)

    @property
    def epoch(self) -> float:
        return self._drawn / max(self.rows, 1)

    @property
    def position(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def seek(self, position: dict[str, Any]) -> None:
        self._drawn = position["drawn"]

    def prepare(self, row: dict[str, Any], origin: str) -> Prompt:
        return _prompt(self._config.data.layout(), self._info, row, origin)


def read_held_out(config: Config, info: ModelInfo, name: str) -> tuple[list[Prompt], dict[str, int]]:
    source = config.data.eval[name]
    rows = list(open_table(source.path or ""))[: source.max_prompts or config.evaluation.max_prompts]
    return [_prompt(config.data.layout(source), info, row, origin) for origin, row in rows], {}
