"""The run folder: its lock, its id, and the files that people read."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from common.config import Config, dump_config
from common.config.saved import refuse_foreign_files
from common.errors import InputError
from learner.storage.files import sync, write_file
from learner.storage.jsonl import lines_backwards, records

FORMAT = 1
CODE = "code"
"""Holds a copy of each version of the user's own loss, advantage and optimiser."""
PASS_RATES = "pass_rates.jsonl"
"""Written by a run of no steps, which is what `rollstream eval` starts."""
MAX_SAMPLES_BYTES = 64 * 2**20


def _line(record: dict[str, Any]) -> bytes:
    # A row's answer may hold NaN or infinity, which JSON lacks, so they are written as text.
    return json.dumps(json.loads(json.dumps(record, default=str), parse_constant=str)).encode() + b"\n"


def _cut_after(path: Path, step: int, copy: Path | None = None) -> None:
    """Remove the lines of later steps, and a torn last line. `copy` gets them first."""
    cut = None
    for offset, line in lines_backwards(path):
        try:
            if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                break
        except (ValueError, KeyError, TypeError):
            pass
        cut = offset
    if cut is None:
        return
    if copy:
        with path.open("rb") as source, copy.open("wb") as target:
            source.seek(cut)
            shutil.copyfileobj(source, target)
        sync(copy)
        sync(copy.parent)
    os.truncate(path, cut)
    sync(path)


class FolderInUse(InputError):
    """A learner holds the folder's lock."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.journal = path / "checkpoints", path / "journal"
        self.model, self.adapter, self.models = path / "model", path / "adapter", path / "models"
        self.code = path / CODE
        self._metrics, self._samples = path / "metrics.jsonl", path / "samples.jsonl"
        self._older_samples = path / "samples.1.jsonl"
        # Any thread of the process that holds it may take it again, to record why that process must end.
        self._lock = FileLock(path / ".lock", timeout=0, is_singleton=True, thread_local=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            refuse_foreign_files(path)
            self._lock.acquire()
            self.run_id = self._read_or_make_id()
        except Timeout:
            raise FolderInUse(
                f"Another learner is using {path}. Stop it, or choose another run.dir."
            ) from None
        except OSError as error:
            raise InputError(f"run.dir: cannot use {path}: {error.strerror}") from None

    def _read_or_make_id(self) -> str:
        if not (self.path / "run.json").exists():
            self.write_json("run.json", {"format": FORMAT, "run_id": secrets.token_hex(8)})
        identity = self.read_json("run.json")
        if identity.get("format") != FORMAT:
            raise InputError(f"{self.path / 'run.json'} is damaged, or was written by a newer Rollstream.")
        return str(identity["run_id"])

    def close(self) -> None:
        self._lock.release()

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the file is missing or damaged."""
        try:
            return dict(json.loads((self.path / name).read_text()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def read_lines(self, name: str) -> Iterator[dict[str, Any]]:
        """The whole records of a JSON Lines file. A missing file has none."""
        if (self.path / name).exists():
            with (self.path / name).open("rb") as file:
                yield from records(file)

    def write_json(self, name: str, value: dict[str, Any], *, durable: bool = True) -> None:
        text = json.dumps(value, indent=1, default=str) + "\n"
        write_file(self.path / name, text.encode(), durable=durable)

    def write_lines(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        write_file(self.path / name, b"".join(map(_line, records)))

    def write_config(self, config: Config) -> None:
        write_file(self.path / "config.yaml", dump_config(config).encode())

    def record_changes(self, step: int, changed: dict[str, tuple[Any, Any]]) -> None:
        records = [{"step": step, "key": key, "old": old, "new": new} for key, (old, new) in changed.items()]
        self._append(self.path / "changes.jsonl", records)

    def append_step(self, metrics: dict[str, Any], samples: Iterable[dict[str, Any]]) -> None:
        if self._samples.exists() and self._samples.stat().st_size > MAX_SAMPLES_BYTES:
            self._samples.replace(self._older_samples)
        self._append(self._samples, samples)
        self._append(self._metrics, [metrics])

    def amend_last_step(self, metrics: dict[str, float]) -> None:
        for offset, line in lines_backwards(self._metrics):
            # One write over the old line, padded if need be, so that a kill cannot lose the step.
            amended = _line(json.loads(line) | metrics)
            with self._metrics.open("r+b", buffering=0) as file:
                file.seek(offset)
                file.write(amended[:-1].ljust(len(line) - 1) + b"\n")
            return

    def cut_back(self, step: int) -> None:
        """Remove the metrics and samples of later steps, which a crash kept out of the journal."""
        for path in (self._metrics, self._samples, self._older_samples):
            _cut_after(path, step)

    def move_lines_after(self, step: int, folder: Path) -> None:
        """Move the metrics, samples and changes of later steps to files of the same names in `folder`."""
        for path in (self._metrics, self._samples, self._older_samples, self.path / "changes.jsonl"):
            _cut_after(path, step, folder / path.name)

    @staticmethod
    def _append(path: Path, records: Iterable[dict[str, Any]]) -> None:
        with path.open("ab") as file:
            file.write(b"".join(map(_line, records)))
            file.flush()
            os.fsync(file.fileno())
