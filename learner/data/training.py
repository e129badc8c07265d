"""The order in which training prompts are taken."""

import json
import threading
from bisect import bisect
from collections.abc import Callable
from hashlib import blake2b
from itertools import accumulate
from typing import Any

import structlog

from common.config import Config
from common.draw import Draw
from common.errors import InputError
from common.messages import Prompt
from learner.data.tables import BrokenRow, DatasetRow
from learner.data.tables.json_files import plain_copy
from learner.policy.model_info import ModelInfo

from .columns import recognise
from .doubts import doubts_about, log_doubt
from .makers import maker_for
from .prompts import Unusable
from .source import DataSource

log = structlog.get_logger()

MAX_CURRICULUM_ROWS = 100_000_000
"""The curriculum keeps a byte for each."""


class TrainingData:
    """Iterates over the training prompts. Its state is a few counters, which a checkpoint holds."""

    def __init__(self, config: Config, info: ModelInfo, warn: Callable[[str], None] = log_doubt) -> None:
        train = config.data.train
        keys = ["data.train"] if len(train) == 1 else [f"data.train.{index}" for index in range(len(train))]
        self.sources = [DataSource(config, info, *pair) for pair in zip(train, keys, strict=True)]
        for doubt in (doubt for source in self.sources for doubt in doubts_about(source, config)):
            warn(doubt)
        self.rows = sum(map(len, self.sources))
        if config.data.curriculum and self.rows > MAX_CURRICULUM_ROWS:
            raise InputError(
                f"data.curriculum takes at most {MAX_CURRICULUM_ROWS:,} rows; data.train has {self.rows:,}"
            )
        self._first_rows = [0, *accumulate(map(len, self.sources))]
        self.skipped: dict[str, int] = {}
        """Counts of skipped rows, by reason. A row counts again in each epoch."""
        self.before_row: Callable[[], None] = lambda: None
        """Called before each row of a source is read."""
        self._making = threading.Lock()  # submitted rows use the same tokenizer, from another thread
        self.weights = [source.weight or len(rows) for source, rows in zip(train, self.sources, strict=True)]
        self._supervised = [source.supervised for source in train]
        self._weighted = any(source.weight for source in train)
        self._epochs, self._shuffle = config.epochs, config.data.shuffle
        self._drawn = [0] * len(train)
        self._given = [0] * len(train)
        self._passed_over = self._repeated = 0
        """Rows that the curriculum left out, and that it drew out of turn."""
        self._submitted = maker_for(config, info, config.data.layout())
        shares = [round(weight / sum(self.weights), 12) for weight in self.weights]
        order = [config.run.seed, self._shuffle, shares, [s.table.fingerprint for s in self.sources]]
        order += [info.tokenizer.chat_template] if config.model.chat_template else []
        self._fingerprint = blake2b(json.dumps(order).encode(), digest_size=8).hexdigest()
        self._checksums = [source.table.checksum() for source in self.sources]

    def next(self, choose: Callable[[int, int, int], Draw | None] | None = None) -> Prompt | None:
        """The next prompt, or None after the last epoch.

        The curriculum's `choose` gets a row, its part and the number of the pass. None leaves the row out.
        """
        while not self.ended:
            source = self.sources[turn := self.turn()]
            epoch, place = divmod(self._drawn[turn], len(source))
            index = source.shuffled(place, epoch) if self._shuffle else place
            self._drawn[turn] += 1
            chooser = None if self._supervised[turn] else choose  # an example has no rewards to go by
            draw = chooser(self._first_rows[turn] + index, self.part_of(turn), epoch) if chooser else None
            if chooser and not draw:
                self._passed_over += 1
            elif prompt := self._give(turn, index, draw):
                return prompt
            elif choose and epoch >= (self._epochs or 0):  # or more passes would shorten the run
                self._passed_over += 1
        return None

    def again(self, draw: Draw) -> Prompt | None:
        """The prompt of a row, out of turn. None if other settings have made it unusable."""
        turn = bisect(self._first_rows, draw.row) - 1
        prompt = self._give(turn, draw.row - self._first_rows[turn], draw)
        self._repeated += prompt is not None
        return prompt

    def turn(self) -> int:
        """The source furthest behind its share. Weights share out prompts; without them, rows."""
        counts = self._given if self._weighted else self._drawn
        return min(range(len(counts)), key=lambda index: (counts[index] + 0.5) / self.weights[index])

    def part_of(self, source: int) -> int:
        """The curriculum chooses within each part, so sources with weights keep their shares."""
        return source if self._weighted else 0

    def _give(self, turn: int, index: int, draw: Draw | None) -> Prompt | None:
        if (prompt := self._prompt_or_skip(self.sources[turn], index)) is None:
            return None
        self._given[turn] += 1
        return prompt.model_copy(update={"draw": draw}) if draw else prompt

    def _prompt_or_skip(self, source: DataSource, index: int) -> Prompt | None:
        self.before_row()
        try:
            with self._making:
                return source.prompt(index)
        except (Unusable, BrokenRow) as error:  # one bad row, met days in, is no reason to lose the run
            reason = error.reason if isinstance(error, Unusable) else "broken"
            count = self.skipped.get(reason, 0) + 1
            self.skipped = self.skipped | {reason: count}  # a new one, as the main thread may be reading it
            if count <= 3 or count.bit_count() == 1:
                log.warning("row skipped", reason=reason, detail=str(error), so_far=count)
            return None

    @property
    def epoch(self) -> float:
        """An epoch is as many draws as there are rows, so a curriculum does not change a run's length."""
        return (sum(self._drawn) - self._passed_over + self._repeated) / self.rows if self.rows else 0.0

    @property
    def ended(self) -> bool:
        return not self.rows or (self._epochs is not None and self.epoch >= self._epochs)

    @property
    def sampled_rows(self) -> int:
        """Those that are no supervised examples."""
        return sum(len(source) for index, source in enumerate(self.sources) if not self._supervised[index])

    @property
    def passes(self) -> float:
        """Over the sampled rows."""
        drawn = (count for index, count in enumerate(self._drawn) if not self._supervised[index])
        return sum(drawn) / self.sampled_rows

    @property
    def given(self) -> int:
        return sum(self._given)

    @property
    def position(self) -> dict[str, Any]:
        return {
            "fingerprint": self._fingerprint,
            "checksums": self._checksums,
            "drawn": list(self._drawn),
            "given": list(self._given),
            "skipped": dict(self.skipped),
            "passed_over": self._passed_over,
            "repeated": self._repeated,
        }

    def seek(self, position: dict[str, Any]) -> None:
        checksums = position.get("checksums", self._checksums)  # the first release wrote none
        if position["fingerprint"] != self._fingerprint or list(checksums) != self._checksums:
            raise InputError(
                "the training data has changed since this run began (its files, their weights, data.shuffle, "
                "model.chat_template or run.seed), so the run cannot go on where it stopped; put it back, "
                "or use another run.dir"
            )
        self._drawn, self._given = list(position["drawn"]), list(position["given"])
        self.skipped = dict(position["skipped"])
        self._passed_over, self._repeated = position.get("passed_over", 0), position.get("repeated", 0)

    def prepare(self, row: DatasetRow, origin: str) -> Prompt:
        """Make a prompt of a submitted row, by the same rules as for a row in a file."""
        row, maker = plain_copy(row, origin), self._submitted
        layout = maker.layout
        if row.keys() == {"prompt"}:  # a bare prompt has none of the files' column names
            layout = layout.model_copy(update={"prompt_column": None, "answer_column": None})
        try:
            columns = recognise(layout, [row], origin, maker.needs_reference, maker.for_agent)
            with self._making:
                return maker.make(row, origin, columns)
        except Unusable as error:
            raise InputError(f"{origin}: {error}") from None
