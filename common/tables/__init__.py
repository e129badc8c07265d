"""Data files as rows of plain values."""

import json
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from .table import BrokenRow, Row, Table

__all__ = ["BrokenRow", "Row", "Table", "open_table", "read_rows"]


class _Lines(Table):
    def __init__(self, path: Path) -> None:
        self.name, self.fingerprint = path.name, str(path.stat().st_size)
        self.lines = [(n, line) for n, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> tuple[str, Row]:
        return f"{self.name}:{self.lines[index][0]}", json.loads(self.lines[index][1])


def open_table(path: str | Path, splits: tuple[str, ...] = (), subset: str | None = None) -> Table:
    if not Path(path).is_file():
        raise InputError(f"there is no file {path}")
    return _Lines(Path(path))


def read_rows(path: str | Path) -> Iterator[tuple[str, Row]]:
    return iter(open_table(path))
