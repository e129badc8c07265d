"""Data in memory as a file: a table as Parquet, and a list of dicts as JSON Lines."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec

from rollstream.own_common import import_common

from .saved import DIGEST_BYTES, Saved, Unsavable

if TYPE_CHECKING:
    from common.images import marks, sources
else:
    marks, sources = map(import_common, ("images.marks", "images.sources"))

_BATCH_ROWS = 1000
_KINDS = "give a datasets.Dataset, a pandas, Polars or Arrow table, a list of dicts, or a path"
_ADVICE = {
    "DatasetDict": 'choose a split, as in dataset["train"]',
    "IterableDataset": "a resume needs rows by number; use list(dataset.take(n)), or do not stream it",
    "LazyFrame": "call collect() on it",
}


def is_a(value: Any, library: str, name: str) -> bool:
    """Imports nothing: if the value is of that class, its library is loaded."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def save_table(data: Any, stem: str) -> Saved:
    # A transform is applied as rows are read, so Arrow's copy lacks it.
    is_dataset = is_a(data, "datasets", "Dataset")
    if isinstance(data, list | tuple) or (is_dataset and data.format["type"] == "custom"):
        return _save_rows(data, stem)
    import pyarrow as pa

    try:
        return _save_batches(_dataset_batches(data) if is_dataset else _table_batches(data), stem)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        reason = "; ".join(map(str, error.args))
        raise Unsavable(f"{reason:.400}. A column needs one type; a list of dicts may mix them") from None


def _dataset_batches(dataset: Any) -> Callable[[], Iterator[Any]]:
    """A batch at a time, since a dataset may be mapped from a file that is larger than memory."""
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    return partial(dataset.with_format("arrow", columns=shown).iter, _BATCH_ROWS)


def _table_batches(data: Any) -> Callable[[], Iterator[Any]]:
    import pyarrow as pa

    if is_a(data, "pandas", "DataFrame"):  # an index without a name only numbers the rows
        table = pa.Table.from_pandas(data, preserve_index=any(data.index.names))
    elif is_a(data, "polars", "DataFrame"):
        table = data.to_arrow()
    elif hasattr(data, "__arrow_c_stream__"):
        table = pa.table(data)
    else:
        kind = type(data).__name__
        raise Unsavable(f"it is a {kind}; {_ADVICE.get(kind, _KINDS)}")
    return lambda: (table.slice(start, _BATCH_ROWS) for start in range(0, len(table), _BATCH_ROWS))


def _save_batches(batches: Callable[[], Iterator[Any]], stem: str) -> Saved:
    """The digest is of the values, so it does not depend on how Arrow lays them out or on its release."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    digest, encoder = hashlib.blake2b(digest_size=DIGEST_BYTES), msgspec.json.Encoder(enc_hook=str)
    if (first := next(batches(), None)) is None or not first.num_columns:
        raise Unsavable("it has no rows")
    if twice := [name for name in first.column_names if first.column_names.count(name) > 1]:
        raise Unsavable(f"two of its columns are called '{twice[0]}'")
    pq.write_table(first, pa.MockOutputStream())  # Parquet lacks a few of Arrow's types
    for batch in batches():
        digest.update(encoder.encode_lines(batch.to_pylist()))

    def write(file: BinaryIO) -> None:
        with pq.ParquetWriter(file, first.schema) as writer:
            for batch in batches():
                writer.write_table(batch)

    return Saved(f"{stem}_{digest.hexdigest()}.parquet", write)


def _save_rows(rows: Iterable[Any], stem: str) -> Saved:
    """Not through Arrow, which would give every row the same keys, and every value of a key one type."""
    lines, digest = [], hashlib.blake2b(digest_size=DIGEST_BYTES)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise Unsavable(f"row {number} is a {type(row).__name__}, not a dict")
        try:
            lines.append(json.dumps(row, default=_plain).encode() + b"\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise Unsavable(f"row {number}: {error}") from None
        digest.update(json.dumps(json.loads(lines[-1]), sort_keys=True).encode())
    return Saved(f"{stem}_{digest.hexdigest()}.jsonl", lambda file: file.writelines(lines))


def _plain(value: Any) -> Any:
    """As the same value in a table would be read."""
    if is_a(value, "pandas.api.typing", "NAType") or is_a(value, "pandas.api.typing", "NaTType"):
        return None
    if marks.is_picture(value) or sources.is_image_file(value):
        return sources.as_data_url(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | PurePath):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}, and a row can hold only what JSON can")
