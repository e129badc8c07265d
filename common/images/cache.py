"""What was last computed from images, within a limit on the entries' total size."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Forgets the least recently used first. Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size, self._lock = limit, 0, threading.Lock()
        self._entries: OrderedDict[str, tuple[T, int]] = OrderedDict()

    def get(self, digest: str) -> T | None:
        with self._lock:
            if digest not in self._entries:
                return None
            self._entries.move_to_end(digest)
            return self._entries[digest][0]

    def put(self, digest: str, value: T, size: int) -> None:
        with self._lock:
            self._size += size - self._entries.pop(digest, (None, 0))[1]
            self._entries[digest] = value, size
            while self._size > self._limit and len(self._entries) > 1:
                self._size -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._size = 0
