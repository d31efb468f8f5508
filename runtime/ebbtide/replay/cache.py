"""Models of a provider's prompt cache, and their prices in units of one uncached input token."""

import re
from itertools import accumulate
from typing import Protocol

from msgspec import Struct

from ..formats import FORMATS
from .prompt import LONG_TTL, SHORT_TTL, Block

READ_PRICE, LONG_WRITE_PRICE, OUTPUT_PRICE = 0.1, 2.0, 5.0
_LOOK_BACK = 20
_USUAL_MINIMUM = 1024
# Apart from `providers` on purpose: a mistake there must show on the bill.
_MINIMUMS = (
    (r"opus-4[-.][56]|haiku-4[-.]5", 4096),
    (r"opus-4[-.]7", 2048),
    (r"opus-5|(sonnet|haiku)-5[-.]5|fable|mythos", 512),
)


class Charge(Struct, frozen=True, gc=False):
    """One call's input. `tokens` includes what was read and written."""

    tokens: int
    read: int = 0
    written: int = 0
    written_long: int = 0  # part of `written`

    def cost(self, write_price: float) -> float:
        writes = (self.written - self.written_long) * write_price + self.written_long * LONG_WRITE_PRICE
        return self.tokens - self.read - self.written + self.read * READ_PRICE + writes


class Cache(Protocol):
    name: str
    write_price: float
    minimum: int

    def charge(self, blocks: list[Block], now: float) -> Charge: ...


class _Prefixes:
    """Numbers each distinct run of blocks."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], int] = {}

    def of(self, blocks: list[Block]) -> list[int]:
        known, prefix, prefixes = self._known, -1, []
        for block in blocks:
            prefix = known.setdefault((prefix, block.identity), len(known))
            prefixes.append(prefix)
        return prefixes


class MarkerCache:
    """Anthropic's: it writes only at markers, and each marker looks back 20 blocks for an earlier write."""

    name = "anthropic-markers"
    write_price = 1.25

    def __init__(self, model: str) -> None:
        matches = (tokens for pattern, tokens in _MINIMUMS if re.search(pattern, model))
        self.minimum = next(matches, _USUAL_MINIMUM)
        self._prefixes = _Prefixes()
        self._entries: dict[int, tuple[float, float]] = {}  # when it was last used, and its TTL

    def charge(self, blocks: list[Block], now: float) -> Charge:
        prefixes, ends = self._prefixes.of(blocks), list(accumulate(block.tokens for block in blocks))
        markers = {at: block.ttl for at, block in enumerate(blocks) if block.ttl and ends[at] >= self.minimum}
        read = 0
        for marker in markers:
            for at in range(marker, max(marker - _LOOK_BACK, -1), -1):
                if ttl := self._live_ttl(prefixes[at], now):
                    self._entries[prefixes[at]] = now, ttl
                    read = max(read, ends[at])
                    break
        for at, ttl in markers.items():
            if not self._live_ttl(prefixes[at], now):
                self._entries[prefixes[at]] = now, ttl
        cached = max([read, *(ends[at] for at in markers)])
        cached_long = max([read, *(ends[at] for at, ttl in markers.items() if ttl == LONG_TTL)])
        return Charge(ends[-1], read, cached - read, cached_long - read)

    def _live_ttl(self, prefix: int, now: float) -> float | None:
        used, ttl = self._entries.get(prefix, (now, None))
        return ttl if ttl and now - used <= ttl else None


class PrefixCache:
    """Automatic: serves the longest prefix used within `ttl`, and writes at no premium."""

    name = "automatic-prefix"
    write_price = 1.0
    minimum = _USUAL_MINIMUM

    def __init__(self, ttl: float = SHORT_TTL) -> None:
        self._prefixes, self._ttl = _Prefixes(), ttl
        self._expiries: dict[int, float] = {}

    def charge(self, blocks: list[Block], now: float) -> Charge:
        prefixes, tokens, read = self._prefixes.of(blocks), 0, 0
        for prefix, block in zip(prefixes, blocks, strict=True):
            tokens += block.tokens
            if tokens >= self.minimum and self._expiries.get(prefix, now - 1) >= now:
                read = tokens
        if tokens < self.minimum:
            return Charge(tokens)
        self._expiries.update(dict.fromkeys(prefixes, now + self._ttl))
        return Charge(tokens, read, tokens - read)


def cache_for(format: str, model: str) -> Cache:
    return MarkerCache(model) if FORMATS[format].marks_blocks else PrefixCache()
