"""Reads data files as tables: rows of plain values, by number, without holding the file in memory.

Start at `open_table` below, which finds the files and picks a reader for each: `json_files`, `delimited`
(CSV and TSV), `arrow` (Parquet) or `hub` (the `datasets` library). `blocks` gives them random access.
"""

import contextlib
import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from common.config.fields import suggestion
from common.config.saved import saved_file
from common.errors import InputError

from .blocks import Store
from .delimited import Delimited
from .hub import Dataset
from .json_files import open_json
from .names import HEADER_NAMES, fold
from .table import MAX_ROW_BYTES, BrokenRow, DatasetRow, Joined, Table
from .text import Text

__all__ = ["MAX_ROW_BYTES", "BrokenRow", "DatasetRow", "Table", "open_table"]

TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("test", "validation", "val", "valid", "dev", "eval")

_JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (*_JSON, ".csv", ".tsv", ".parquet")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


def open_table(
    path: str | Path,
    *,
    split: str | None = None,
    subset: str | None = None,
    held_out: bool = False,
    columns: Collection[str] = (),
    commit: str | None = None,
) -> Table:
    """Open a file, a glob, a folder or a hub id. `columns` are names that help to find a CSV's header."""
    place = Path(path).expanduser()
    splits = [split] if split else HELD_OUT_SPLITS if held_out else TRAINING_SPLITS
    try:
        if place.is_dir():
            if subset and not (place / subset).is_dir():
                raise InputError(f"{place} has no folder for the subset '{subset}'")
            place /= subset or ""
            if (place / "dataset_dict.json").exists() or (place / "state.json").exists():
                return Dataset(str(place), splits, None, None)
            files = _files_in(place, splits, required=bool(split))
        elif place.exists() or re.search(r"[*?[]", str(place)):
            if split or subset:
                raise InputError(f"split and subset are for a folder or a hub id, which {place} is not")
            files = [place] if place.exists() else _matches(place)
        elif isinstance(path, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and not _is_data(place):
            return Dataset(path, splits, subset, commit)
        else:
            raise InputError(f"there is no file {place}{_nearest_file(place)}")

        store, expected = Store(), HEADER_NAMES | {fold(name) for name in columns}
        root = os.path.commonpath([file.absolute().parent for file in files])
        parts = [_open_file(f, str(f.absolute().relative_to(root)), store, expected) for f in files]
    except OSError as error:
        raise InputError(f"cannot read {error.filename or place}: {error.strerror}") from None
    for file, part in zip(files, parts, strict=True):
        if not saved_file(str(file)):  # a program's table lies in the run folder, away from its images
            part.folder = file.parent
    return parts[0] if len(parts) == 1 else Joined(place.name, parts)


def _open_file(path: Path, name: str, store: Store, expected: Collection[str]) -> Table:
    with path.open("rb") as file:
        if path.is_file() and file.peek(4)[:4] == b"PAR1":
            from .arrow import Parquet

            return Parquet(path, name, store)
        text, suffix = Text(file, path, name), _suffix(path)
        if suffix == ".parquet":
            raise InputError(f"{name} is not a Parquet file, though its name says so")
        if suffix not in _SUFFIXES and b"\0" in text.head:
            raise InputError(f"{name} is none of JSON Lines, JSON, Parquet, CSV and TSV")
        with contextlib.closing(text):
            if suffix in _JSON or re.match(rb'\s*(\[\s*)?\{\s*"', text.head):
                return open_json(text, store, suffix)
            return Delimited(text, store, suffix, expected)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_data(path: Path) -> bool:
    return _suffix(path) in _SUFFIXES and path.name not in _NOT_DATA


def _nearest_file(path: Path) -> str:
    others = sorted(other.name for other in path.parent.glob("*") if _is_data(other))
    hint = suggestion(path.name, others, otherwise="")
    return f"; {hint}" if hint else ""


def _matches(pattern: Path) -> list[Path]:
    # The folder may have brackets in its own name.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if files := sorted(root / name for name in found if (root / name).is_file()):
        return files
    raise InputError(f"no file matches {pattern}")


def _files_in(folder: Path, splits: Sequence[str], required: bool) -> list[Path]:
    """The data files of a split, known by a word in their path, as in `data/train-00001.parquet`."""
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if _is_data(path))
    files = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    if not files:
        raise InputError(f"{folder} holds no data files ({', '.join(_SUFFIXES)})")

    def named(split: str) -> list[Path]:
        return [
            file for file in files if re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", str(file), re.I)
        ]

    chosen = next(filter(None, map(named, splits)), [])
    if not chosen and (required or any(map(named, (*TRAINING_SPLITS, *HELD_OUT_SPLITS)))):
        listed = ", ".join(map(str, files[:6]))
        raise InputError(
            f"{folder} has no files of the split '{splits[0]}'; set split, or name one of {listed}"
        )
    if len(subsets := sorted({str(file.parent) for file in chosen})) > 1:
        raise InputError(f"{folder} has that split in {', '.join(subsets[:6])}; set subset, or give a glob")
    return [folder / file for file in chosen or files]
