"""Data that the `datasets` library keeps: a saved folder, or a dataset on the hub."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from common.errors import InputError, needs_extra

from .table import MAX_ROW_BYTES, DatasetRow, Table, too_large

_BATCH_BYTES = 2**20


class Dataset(Table):
    def __init__(self, path: str, splits: Sequence[str], subset: str | None, commit: str | None) -> None:
        saved = Path(path).is_dir()
        unknown = "" if saved else f"there is no file or folder '{path}', and "
        try:
            import datasets
        except ImportError:
            raise InputError(f"{unknown}reading '{path}' as a dataset {needs_extra('datasets')}") from None
        try:
            if saved:
                found = datasets.load_from_disk(path)
            else:
                found = datasets.load_dataset(path, subset, revision=commit)
        except Exception as error:  # it raises many kinds, from the network to a missing subset
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"{unknown}the dataset '{path}' cannot be loaded: {cause}") from None
        self.name, self.folder = (Path(path).name, Path(path)) if saved else (path, Path())
        if isinstance(found, dict):
            split = next((split for split in splits if split in found), None)
            if split is None:
                raise InputError(f"{path} has no split '{splits[0]}'; set split to one of {', '.join(found)}")
            found, self.name = found[split], f"{self.name}/{split}"
        self._rows, self.size = found.with_format("arrow"), found.data.nbytes
        if not saved:  # the library keeps a dataset's files in a folder that is named after the commit
            folders = (Path(file["filename"]).parent.name for file in found.cache_files)
            self.commit = next((name for name in folders if re.fullmatch("[0-9a-f]{40}", name)), None)
        # The library's own fingerprint changes with its release and with the place of its cache.
        ends = [self._rows[:8].to_pylist(), self._rows[-8:].to_pylist()]
        self.fingerprint = f"{len(self)} {zlib.crc32(json.dumps(ends, default=str).encode())}"

    def checksum(self) -> int:
        """Hashes the values, so that it does not depend on how Arrow lays them out."""
        encoder, checksum = msgspec.json.Encoder(enc_hook=str), 0
        for batch in self._rows.iter(1 + _BATCH_BYTES * len(self) // max(self.size or 0, 1)):
            for rows in _values(batch):
                checksum = zlib.crc32(encoder.encode_lines(rows), checksum)
        return checksum

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[str, DatasetRow]:
        from .arrow import plain_row, without_images  # imports pyarrow, which text files do not need

        origin, row = f"{self.name}:row {index + 1}", self._rows[index]
        if row.nbytes > MAX_ROW_BYTES and (row := without_images(row)).nbytes > MAX_ROW_BYTES:
            raise too_large(origin)
        return origin, plain_row(row, origin)


def _values(batch: Any) -> Iterator[list[DatasetRow]]:
    """Yields a batch's rows in lists, leaving out those that cannot be read, which no run uses."""
    try:
        yield batch.to_pylist()
    except (ValueError, OverflowError):
        if (half := len(batch) // 2) > 0:
            yield from (*_values(batch[:half]), *_values(batch[half:]))
