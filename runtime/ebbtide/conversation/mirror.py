"""The list that a log last followed, so that the next one is compared only where it differs."""

from bisect import bisect_left
from itertools import takewhile
from typing import Any

from msgspec import Struct


class Mirror(Struct):
    basis: tuple[int, str]  # the conversation's key, and the list's format
    epoch: int
    items: list[Any]
    ends: list[int | None]  # the log's length after each item; None within a reply of several
    size: int
    # Where an echo starts, and whether it shows that its caller got that reply. A short one without its
    # reasoning may be another caller's that happens to be equal. That matters only if it hides something.
    echoes: list[tuple[int, bool]] = []

    @property
    def first_doubt(self) -> int | None:
        """Where the echoes start that no later one vouches for."""
        doubts = [at for at, _ in takewhile(lambda echo: not echo[1], reversed(self.echoes))]
        return doubts[-1] if doubts else None

    @property
    def length(self) -> int:
        return (self.ends[-1] or 0) if self.ends else 0

    def first(self, items: int) -> "Mirror":
        """A copy with at most that many."""
        items = min(items, len(self.items))
        while items and self.ends[items - 1] is None:
            items -= 1
        size = self.size * items // max(1, len(self.items))
        echoes = self.echoes[: bisect_left(self.echoes, (items,))]
        return Mirror(self.basis, self.epoch, self.items[:items], self.ends[:items], size, echoes)
