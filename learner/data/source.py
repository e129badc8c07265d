"""One entry of `data.train` or `data.eval`, opened so that any row can be read as a prompt."""

from collections.abc import Iterator

from common.config import Config
from common.config.data import HeldOutSet, Layout, Rows
from common.errors import InputError
from common.messages import Prompt
from learner.data.tables import DatasetRow, Table, open_table
from learner.policy.image_support import could_see, use_images
from learner.policy.model_info import ModelInfo

from .columns import get, placeholders, recognise, require_column
from .generated import ReasoningGym
from .images import has_image_column, has_image_parts
from .makers import maker_for
from .order import shuffled
from .prompts import Unusable
from .verifiers_tasks import VerifiersTasks

MAX_SEARCH_ROWS = 20_000
"""Rows tried before a source counts as having none that fit."""

_READ_WHOLE_ROWS, _READ_WHOLE_BYTES = 50_000, 32 * 2**20
_SAMPLE_ROWS = 32
_MAX_FAILED_FETCHES = 100


def _open(source: Rows, layout: Layout, seed_key: str, commits: dict[str, str]) -> Table:
    """A hub dataset is read at the commit that `commits` records. On first use, that is recorded."""
    held_out = isinstance(source, HeldOutSet)
    if source.path is None:
        return ReasoningGym(source, None if held_out else seed_key)
    named = [layout.prompt_column, layout.answer_column, *placeholders(layout.template or "")]
    columns = [name for name in named if name]
    key = f"datasets/{source.path}"
    table = open_table(
        source.path,
        split=source.split,
        subset=source.subset,
        held_out=held_out,
        columns=columns,
        commit=commits.get(key),
    )
    if table.commit:
        commits.setdefault(key, table.commit)
    return table


class DataSource:
    def __init__(self, config: Config, info: ModelInfo, source: Rows, key: str) -> None:
        """The key is the source's place in the config, such as `data.train.0`."""
        self.key, self._seed = key, config.run.seed
        self._name = source.path or source.reasoning_gym or "verifiers"
        layout = config.data.layout(source)
        if source.path is None:  # the columns named in `data` are those of files
            own = source.model_dump(include={"prompt_column", "answer_column", "reference_column"})
            layout = layout.model_copy(update=own)
        try:
            self.table = (
                VerifiersTasks(config.environment, source)
                if config.environment and source.verifiers is not None
                else _open(source, layout, f"{self._seed} {key}", info.commits)
            )
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        if not len(self.table):
            raise InputError(f"{key}: {source.path} has no rows")

        sample = self._read_sample()
        # A held-out set may lack the training data's references. Its answers then serve.
        optional = isinstance(source, HeldOutSet) and not source.reference_column
        if optional and all(get(row, layout.reference_column) is None for row in sample):
            layout = layout.model_copy(update={"reference_column": None})
        self.maker = maker_for(config, info, layout, source)
        self.columns = recognise(
            layout, sample, self.table.name, self.maker.needs_reference, self.maker.for_agent
        )
        if source.path and layout.image_column:
            require_column(layout, "image_column", sample, self.table.name)
        self.has_images = any(
            has_image_column(row, layout) or has_image_parts(get(row, self.columns.prompt)) for row in sample
        )
        if self.has_images and could_see(config, info):
            use_images(config, info)
            self.maker = maker_for(config, info, layout, source)  # the processor may bring a chat template
        self.shows_images = self.has_images and info.images.processor is not None
        self._bad_images = 0
        self._most_bad_images = min(
            2 * len(self), _MAX_FAILED_FETCHES if config.images.fetch_urls else MAX_SEARCH_ROWS
        )
        self.usable = self._find_usable()

    def __len__(self) -> int:
        return len(self.table)

    def prompt(self, index: int) -> Prompt:
        """Raises `BrokenRow` or `Unusable`, with the row's origin in the message."""
        origin, row = self.table[index]
        try:
            prompt = self.maker.make(row, origin, self.columns, self.table.folder_of(index))
        except Unusable as error:
            self._bad_images += error.reason in ("image_missing", "image_damaged")
            if self._bad_images > self._most_bad_images:  # or the learner would skip rows for ever
                raise InputError(
                    f"{self.key}: the images of {self._bad_images:,} rows in a row are missing or damaged. "
                    f"Restore them. The last was {origin}: {error}"
                ) from None
            raise Unusable(error.reason, f"{origin}: {error}", error.tokens) from None
        self._bad_images = 0
        return prompt.model_copy(update={"source": self._name})

    def shuffled(self, place: int, epoch: int = 0) -> int:
        return shuffled(place, len(self), f"{self._seed} {self.key} {epoch}")

    def spread(self, count: int) -> Iterator[int]:
        """Indices of a sample from the whole table. It does not depend on the run's seed."""
        return (shuffled(place, len(self), "") for place in range(min(count, len(self))))

    def read_whole(self, max_rows: int, max_bytes: int) -> None:
        """Parse every row, to raise at a broken one. A table over these limits is not read."""
        if self.table.size is not None and self.table.size <= max_bytes and len(self) <= max_rows:
            for _ in self.table:
                pass

    def _read_sample(self) -> list[DatasetRow]:
        """Rows to recognise the columns by. A broken row met here stops the start."""
        self.read_whole(_READ_WHOLE_ROWS, _READ_WHOLE_BYTES)
        # The last row is where an interrupted download or export shows.
        return [self.table[index][1] for index in sorted({0, len(self) - 1, *self.spread(_SAMPLE_ROWS)})]

    def _find_usable(self) -> Prompt:
        first = None
        for index in range(len(self)) if len(self) <= MAX_SEARCH_ROWS else self.spread(MAX_SEARCH_ROWS):
            try:
                return self.prompt(index)
            except Unusable as error:
                first = first or error
        tried = "no row" if len(self) <= MAX_SEARCH_ROWS else f"none of {MAX_SEARCH_ROWS:,} rows tried"
        raise InputError(f"{self.key}: {tried} of {self.table.name} can be used; for example {first}")
