"""The interface that all readers share."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from common.errors import InputError

MAX_ROW_BYTES = 16 * 2**20

DatasetRow = dict[str, Any]


class BrokenRow(InputError):
    """One row cannot be read. The rows around it can."""


def too_large(origin: str, hint: str = "") -> BrokenRow:
    return BrokenRow(f"{origin}: the row is over the limit of {MAX_ROW_BYTES // 2**20} MiB{hint}")


class Table(ABC):
    """A sequence of (origin, row) pairs. The origin says where the row is, as in `train.csv:12`."""

    name: str
    fingerprint: str
    """Hash of the data. Checkpoints hold it, so the same file must give the same hash in every release."""
    size: int | None = None
    """Bytes of data. None where rows are made on demand."""
    commit: str | None = None
    """The commit that was read, for a dataset on the hub."""
    folder = Path()
    """Where its file lies. For a table without one, the working folder."""

    def folder_of(self, index: int) -> Path:
        """Where the relative paths of this row's images start."""
        return self.folder

    def checksum(self) -> int | None:
        """Hash of all rows, for a table whose fingerprint covers only some. It may take long."""
        return None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> tuple[str, DatasetRow]:
        """Raises `BrokenRow` if this row cannot be parsed."""

    def __iter__(self) -> Iterator[tuple[str, DatasetRow]]:
        return (self[index] for index in range(len(self)))


class Joined(Table):
    """Several files, one after another."""

    def __init__(self, name: str, parts: Sequence[Table]) -> None:
        self.name, self._parts = name, parts
        self.fingerprint = " ".join(part.fingerprint for part in parts)
        self.size = sum(part.size or 0 for part in parts)
        self._starts = [0, *accumulate(len(part) for part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def folder_of(self, index: int) -> Path:
        return self._parts[bisect_right(self._starts, index) - 1].folder

    def __getitem__(self, index: int) -> tuple[str, DatasetRow]:
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]
