"""`rollstream score`: the rewards on ready completions."""

import asyncio
import json
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import structlog

from actors.replies.marks import EVERY_FAMILY
from actors.rewards import TEXT_ONLY
from actors.scoring.scorer import Scorer
from common.config import Config
from common.errors import InputError, RunError
from common.messages import Prompt, Scores
from learner.data.columns import Columns, as_text, find_key, get, parse_nested, recognise
from learner.data.images import has_image_column, has_image_parts
from learner.data.prompts import PromptMaker, Unusable
from learner.data.tables import DatasetRow, Table, open_table
from learner.policy.image_support import could_see, settled, use_images
from learner.policy.model_info import ModelInfo, load_model_info

log = structlog.get_logger()

COMPLETION = "completion"
_ROWS_TO_RECOGNISE = 1000


def score(config: Config, file: Path) -> None:
    """Print a line of JSON per row. A failed reward is null there, and fails the command at the end."""
    config = config.for_ready_text
    if not config.rewards and not config.algorithm.needs.chain_split:
        raise InputError("the config has no rewards to run; add one, such as `rewards: [{use: math}]`")
    table = open_table(file)
    if not len(table):
        raise InputError(f"{file} has no rows")
    if not any("data_source" in row for _, row in islice(table, _ROWS_TO_RECOGNISE)):
        rewards = [reward.model_copy(update={"sources": []}) for reward in config.rewards]
        config = config.model_copy(update={"rewards": rewards})  # nothing tells these rows' source
    info = _model_info(config)
    rows = _Reader(config, info, table)
    scorer = Scorer(settled(config, info), info.files()) if info else Scorer(config, None)
    if failed := asyncio.run(_print_scores(scorer, rows)):
        counts = ", ".join(f"'{name}' on {count} of {len(table)} rows" for name, count in failed.items())
        raise RunError(f"rewards failed: {counts}; the reasons are logged above")


def _model_info(config: Config) -> ModelInfo | None:
    if not config.algorithm.needs.chain_split and all(reward.use in TEXT_ONLY for reward in config.rewards):
        return None  # loading a tokenizer takes seconds
    try:
        return load_model_info(config.model)
    except InputError as error:
        log.warning("no tokenizer: prompts stay as written and completion_ids are empty", reason=str(error))
        return None


async def _print_scores(scorer: Scorer, rows: "_Reader") -> Counter[str]:
    failed: Counter[str] = Counter()
    running: deque[tuple[str, asyncio.Task[Scores]]] = deque()

    async def print_oldest() -> None:
        origin, task = running.popleft()
        scores = await task
        for error in scores.errors:
            failed[error.reward] += 1
            log.error("reward failed", reward=error.reward, row=origin, traceback=error.traceback)
        line: dict[str, Any] = {name: values[0] for name, values in scores.rewards.items()}
        if scores.chain_lengths:
            line["chain_length"] = scores.chain_lengths[0]
        print(json.dumps(line), flush=True)

    await scorer.start()
    try:
        for prompt, completion in rows:
            # Under a template that opens the thinking, a ready completion may still be the reply alone.
            sampled = isinstance(prompt.content, str) and bool(EVERY_FAMILY.opening(prompt.content[-200:]))
            scoring = asyncio.create_task(scorer.score_texts(prompt, [completion], sampled))
            running.append((prompt.origin, scoring))
            if len(running) >= scorer.capacity * rows.group_size:
                await print_oldest()
        while running:
            await print_oldest()
    finally:
        for _, task in running:
            task.cancel()
        await scorer.close()
    return failed


class _Reader:
    """Reads rows as training would, except that the prompt is optional and no row is skipped."""

    def __init__(self, config: Config, info: ModelInfo | None, table: Table) -> None:
        self._table, self.group_size = table, config.sampling.group_size
        rows = [row for _, row in islice(table, _ROWS_TO_RECOGNISE)]
        layout = config.data.layout(next(iter(config.data.train), None))
        shown = (has_image_column(row, layout) or any(map(has_image_parts, row.values())) for row in rows)
        if info and could_see(config, info) and any(shown):
            use_images(config, info)
        self._maker = PromptMaker(config, info, layout) if info else None
        # The file need not have the training data's columns: the usual names will do.
        names = {name: getattr(layout, name) for name in ("prompt_column", "answer_column")}
        absent = [key for key, name in names.items() if all(get(row, name) is None for row in rows)]
        layout = layout.model_copy(update=dict.fromkeys(absent))
        try:
            self._columns = recognise(layout, rows, table.name, reference=False)
        except InputError:
            log.info("the file has no prompts, so rewards get empty ones")
            layout = layout.model_copy(update={"template": None, "prompt_column": COMPLETION})
            answer = recognise(layout, [{COMPLETION: "", **row} for row in rows], table.name, False).answer
            self._columns, self._maker = Columns(None, frozenset(), answer, None), None

    def __iter__(self) -> Iterator[tuple[Prompt, str]]:
        for origin, row in self._table:
            key = find_key(row, COMPLETION)
            if key is None or row[key] is None:
                raise InputError(
                    f"{origin}: the row has no '{COMPLETION}'; its columns are {list(row)!s:.300}"
                )
            completion = row[key]
            prompt = self._prompt({name: value for name, value in row.items() if name != key}, origin)
            if isinstance(completion, list):  # chat messages, as TRL's rewards get them
                last = completion[-1] if completion else None
                if not (isinstance(last, dict) and isinstance(last.get("content"), str)):
                    raise InputError(f"{origin}: '{COMPLETION}' must be text, or messages with a content")
                completion = last["content"]
                if isinstance(prompt.content, str):
                    prompt = prompt.model_copy(
                        update={"content": [{"role": "user", "content": prompt.content}]}
                    )
            yield prompt, as_text(completion)

    def _prompt(self, row: DatasetRow, origin: str) -> Prompt:
        if self._maker:
            try:
                return self._maker.make(row, origin, self._columns, self._table.folder)
            except Unusable as problem:
                log.warning("training would skip this row", row=origin, reason=str(problem))
        content, answer = parse_nested(get(row, self._columns.prompt)), get(row, self._columns.answer)
        if not (isinstance(content, list) and content and all(isinstance(turn, dict) for turn in content)):
            content = as_text(get(row, self._columns.prompt))
        elif content[-1].get("role") == "assistant":
            *content, last = content
            answer = last.get("content") if answer in (None, "") else answer
        columns = {name: value for name, value in row.items() if name != self._columns.prompt}
        return Prompt(token_ids=[], content=content, answer=answer, columns=columns, origin=origin)
