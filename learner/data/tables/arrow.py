"""Reads Parquet files, and converts Arrow's values to those that JSON can hold."""

import base64
import json
import math
import zlib
from datetime import date, time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.errors import InputError
from common.images.sources import OVERSIZED

from .blocks import BlockTable, Store
from .names import IMAGE_NAMES, fold
from .table import MAX_ROW_BYTES, BrokenRow, DatasetRow, too_large

_BATCH_BYTES = 2**18
_MAX_BATCH_ROWS = 4096


def plain_row(one_row: Any, origin: str) -> DatasetRow:
    """Convert a table or record batch that has one row."""
    try:
        values = one_row.to_pylist()[0]
        return {field.name: _plain(values[field.name], field.type) for field in one_row.schema}
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise BrokenRow(f"{origin}: a value cannot be read: {error!s:.200}") from None


def without_images(one_row: Any) -> Any:
    """For a row that is too large. If its images make it so, it is then skipped as any with a large image."""
    for index, field in enumerate(one_row.schema):
        is_image = fold(field.name) in IMAGE_NAMES or "binary" in str(field.type)
        if is_image and one_row.column(index).null_count == 0:
            one_row = one_row.set_column(index, field.name, pa.array([OVERSIZED]))
    return one_row


def _plain(value: Any, kind: Any) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(kind, pa.BaseExtensionType):
        return json.loads(value) if kind.extension_name == "arrow.json" else _plain(value, kind.storage_type)
    if pa.types.is_struct(kind):
        # A column has one struct type, so each row is padded with the keys of all the others.
        return {
            field.name: _plain(item, field.type) for field in kind if (item := value[field.name]) is not None
        }
    if pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, float) and kind == pa.float32():
        return float(pa.scalar(value, kind).cast(pa.string()).as_py())  # 78.54, not 78.54000091552734
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    return value if isinstance(value, str | int | float) else str(value)


class Parquet(BlockTable):
    """Parquet decodes a whole row group to reach one row, so it is cut into small batches once."""

    def __init__(self, path: Path, name: str, store: Store) -> None:
        super().__init__(name, store)
        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                for group in range(file.num_row_groups):
                    info = file.metadata.row_group(group)
                    rows = _BATCH_BYTES * info.num_rows // max(info.total_byte_size, 1)
                    for batch in file.iter_batches(
                        min(rows + 1, _MAX_BATCH_ROWS), [group], use_threads=False
                    ):
                        self._add_batch(batch.replace_schema_metadata())
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{name} is a damaged or incomplete Parquet file: {error!s:.200}") from None
        # Hash the file itself, so that a new release of Arrow does not look like new data.
        checksum = 0
        with path.open("rb") as raw:
            while data := raw.read(2**20):
                checksum = zlib.crc32(data, checksum)
        self.fingerprint = str(checksum)

    def _add_batch(self, batch: Any) -> None:
        if any(map(pa.types.is_dictionary, batch.schema.types)):  # or each batch carries a whole dictionary
            columns = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
            batch = pa.record_batch(columns, names=batch.schema.names)
        if batch.nbytes > 4 * _BATCH_BYTES and len(batch) > 1:
            self._add_batch(batch[: len(batch) // 2])
            self._add_batch(batch[len(batch) // 2 :])
        elif batch.nbytes > MAX_ROW_BYTES and (batch := without_images(batch)).nbytes > MAX_ROW_BYTES:
            raise too_large(f"{self.name}:row {len(self) + 1}")
        else:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            self._add(sink.getvalue().to_pybytes(), len(batch))

    def _split(self, data: bytes, line: int) -> Any:
        return pa.ipc.open_stream(data).read_next_batch()

    def _row(self, records: Any, within: int, index: int) -> tuple[str, DatasetRow]:
        origin = f"{self.name}:row {index + 1}"
        return origin, plain_row(records.slice(within, 1), origin)
