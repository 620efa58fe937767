"""The bounded cache of prepared calls."""

from __future__ import annotations

import random
import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class RandomEvictionCache(Generic[T]):
    """Holds values up to a total weight, and then makes room by dropping random ones.

    Token counts come in cycles. A cache that dropped the least recently used would miss on every
    call once a cycle is one entry too long; this one misses on a share that grows from zero.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.weight = capacity, 0
        self._values: dict[object, T] = {}
        self._entries: list[tuple[object, int]] = []
        self._random = random.Random(0)  # The global generator is the user's.
        self._lock = threading.Lock()
        self.get = self._values.get

    def put(self, key: object, value: T, weight: int) -> None:
        with self._lock:
            if key in self._values:
                return
            while self._entries and self.weight + weight > self.capacity:
                index = self._random.randrange(len(self._entries))
                self._entries[index], self._entries[-1] = self._entries[-1], self._entries[index]
                dropped, freed = self._entries.pop()
                del self._values[dropped]
                self.weight -= freed
            self._values[key] = value
            self._entries.append((key, weight))
            self.weight += weight

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._entries.clear()
            self.weight = 0
