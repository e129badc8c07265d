"""Where chunks wait for their readers: a hash in Redis, or a folder behind an fsspec URL."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import xxhash
from redis.exceptions import OutOfMemoryError

from ..connection import Connection
from ..errors import InputError, RunError
from ..keys import Keys
from ..messages import BadMessage

T = TypeVar("T")

_CHECKSUM_BYTES = 8
LEAST_TIMEOUT_S = 10


class StoreError(RunError):
    """The place that `weights.url` names did not answer, or refused."""


def _checksum(name: str, data: bytes) -> bytes:
    hasher = xxhash.xxh3_64(name.encode())
    hasher.update(data)
    return hasher.digest()


def _sealed(name: str, data: bytes) -> bytes:
    return _checksum(name, data) + data


class Store(ABC):
    @abstractmethod
    def put(self, name: str, data: bytes) -> None: ...

    def offer(self, name: str, data: bytes) -> bool:
        """Put, but return False where `put` would wait for room, so that the caller can make some."""
        self.put(name, data)
        return True

    @abstractmethod
    def get(self, name: str) -> bytes:
        """The bytes as they were put, or `BadMessage`."""

    @abstractmethod
    def names(self) -> set[str]: ...

    @abstractmethod
    def delete(self, names: Collection[str]) -> None: ...


class _SealedStore(Store):
    """Each chunk lies behind its checksum."""

    def put(self, name: str, data: bytes) -> None:
        self._write(name, _sealed(name, data))

    def get(self, name: str) -> bytes:
        stored = self._read(name)
        if stored is None:
            raise BadMessage(f"chunk {name} is missing")
        data = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(name, data):
            raise BadMessage(f"chunk {name} is damaged")
        return data

    @abstractmethod
    def _write(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def _read(self, name: str) -> bytes | None: ...


class RedisStore(_SealedStore):
    def __init__(self, connection: Connection, key: str) -> None:
        self._call, self._key = connection.call, key

    def offer(self, name: str, data: bytes) -> bool:
        def write(client: Any) -> bool:
            with suppress(OutOfMemoryError):
                client.hset(self._key, name, _sealed(name, data))
                return True
            return False

        return self._call(write)

    def names(self) -> set[str]:
        return {name.decode(errors="replace") for name in self._call(lambda r: r.hkeys(self._key))}

    def delete(self, names: Collection[str]) -> None:
        if names:
            self._call(lambda r: r.hdel(self._key, *names))

    def _write(self, name: str, data: bytes) -> None:
        self._call(lambda r: r.hset(self._key, name, data))

    def _read(self, name: str) -> bytes | None:
        data: bytes | None = self._call(lambda r: r.hget(self._key, name))
        return data


class FileStore(_SealedStore):
    """Writes need not be atomic: Redis names a chunk only once it is whole."""

    def __init__(self, url: str, folder: str, timeout_s: float) -> None:
        import fsspec

        self._url, self._timeout_s = url, max(timeout_s, LEAST_TIMEOUT_S)
        try:
            self._files, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"weights.url: cannot open {url}: {error}") from None
        self._folder = f"{root.rstrip('/')}/{folder}"
        if "file" in self._files.protocol:
            # Only here: on an object store, making a folder could make a bucket.
            self._files = fsspec.filesystem("file", auto_mkdir=True)

    def _call(self, verb: str, call: Callable[[], T]) -> T | None:
        """None if the file is missing. A dead mount never answers, so each call has a thread to hang in."""
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(call())
            except Exception as error:  # each fsspec back end has errors of its own
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not wait([answer], self._timeout_s).done:
            raise StoreError(f"weights.url: cannot {verb} {self._url}: no answer in {self._timeout_s:g} s")
        if isinstance(error := answer.exception(), FileNotFoundError) and verb != "write to":
            return None
        if error:
            raise StoreError(f"weights.url: cannot {verb} {self._url}: {error}") from error
        return answer.result()

    def names(self) -> set[str]:
        paths = self._call("list", lambda: self._files.ls(self._folder, detail=False))
        return {path.rpartition("/")[2] for path in paths or ()}

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            self._call("delete from", partial(self._files.rm_file, f"{self._folder}/{name}"))

    def _write(self, name: str, data: bytes) -> None:
        self._call("write to", lambda: self._files.pipe_file(f"{self._folder}/{name}", data))

    def _read(self, name: str) -> bytes | None:
        return self._call("read from", lambda: bytes(self._files.cat_file(f"{self._folder}/{name}")))


class Channel:
    """The keys and stores of one run's weights."""

    def __init__(self, connection: Connection, keys: Keys, url: str | None, timeout_s: float) -> None:
        def store(kind: str) -> Store:
            if url is None:
                return RedisStore(connection, keys.weights(kind))
            return FileStore(url, f"{keys.run_id}/{kind}", timeout_s)

        self.connection = connection
        self.differences = store("differences")
        self.snapshot = store("snapshot")
        self.latest = keys.weights("latest")
        """A stream of one entry, the last announcement, so that readers can block on it."""
        self.requests = keys.weights("requests")
        """A list of snapshot requests."""
        self.pinned = keys.weights("pinned")
        """The manifest of the snapshot that is being served."""
        self.ready = keys.weights("ready")
        """A set: the names of the snapshot's chunks that are in the store now."""

    def last_entry(self) -> tuple[bytes, bytes]:
        """The id and bytes of the last announcement, which are empty if there is none."""
        entries = self.connection.call(lambda r: r.xrevrange(self.latest, count=1))
        return (entries[0][0], entries[0][1].get(b"data", b"")) if entries else (b"0", b"")
