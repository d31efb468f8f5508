"""One bound over everything that a runtime keeps only to save work."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_IDLE_SECONDS = 900


class Memory:
    """Weighs the items on all of its shelves, and lets the least recently used go first."""

    def __init__(self, bound: int) -> None:
        self._bound, self._weight = bound, 0
        self.shelves: list[Shelf[Any, Any]] = []
        self._items: OrderedDict[tuple[Shelf[Any, Any], Hashable], tuple[int, float]] = OrderedDict()

    def use(self, shelf: "Shelf[K, Any]", key: K, weight: int | None = None) -> None:
        before = self._items.pop((shelf, key), (0, 0.0))[0]
        weight = before if weight is None else weight
        self._items[shelf, key] = weight, time.monotonic()
        self._weight += weight - before

    def release(self, shelf: "Shelf[K, Any]", key: K) -> None:
        self._weight -= self._items.pop((shelf, key), (0, 0.0))[0]

    def forget(self, conversation: str) -> None:
        """Drops all that is kept under a conversation's name."""
        for shelf in self.shelves:
            shelf.drop(conversation)

    def trim(self) -> None:
        """Spares each shelf's latest item, or a conversation larger than the bound would evict itself."""
        idle, excess, leaving = time.monotonic() - _IDLE_SECONDS, self._weight - self._bound, []
        for (shelf, key), (weight, used) in self._items.items():
            if excess <= 0 and used > idle:
                break
            if key != shelf.latest or used <= idle:
                leaving.append((shelf, key))
                excess -= weight
        for shelf, key in leaving:
            shelf.evict(key)


class Shelf(Generic[K, V]):
    """A cache of one kind of thing. Weights are about bytes."""

    def __init__(self, memory: Memory, evicted: Callable[[K], None] | None = None) -> None:
        self._memory, self._evicted = memory, evicted
        self._values: dict[K, V] = {}
        self.latest: K | None = None
        memory.shelves.append(self)

    def get(self, key: K) -> V | None:
        if key in self._values:
            self.latest = key
            self._memory.use(self, key)
        return self._values.get(key)

    def put(self, key: K, value: V, weight: int) -> None:
        self._values[key], self.latest = value, key
        self._memory.use(self, key, weight)
        self._memory.trim()

    def drop(self, key: K) -> None:
        self._values.pop(key, None)
        self._memory.release(self, key)

    def evict(self, key: K) -> None:
        self.drop(key)
        if self._evicted:
            self._evicted(key)
