"""The usual practice, to compare with: summarise at 85% of the window and keep the last 10%.

The summary is 3,000 tokens from an uncached call, and is credited with 1,000 tokens of the best names.
The cache is perfect for five minutes: from the provider's minimum on, it needs no markers and never misses.
"""

from collections import defaultdict

from msgspec import Struct

from ebbtide_actors.model.message import Message
from ebbtide_actors.model.setup import Counter

from .cache import OUTPUT_PRICE, Charge
from .names import Names, names_used
from .prompt import SHORT_TTL, Block, size

TRIGGER, KEEP = 0.85, 0.10
_SUMMARY_TOKENS = 3_000
_USE_WEIGHT = 4  # a name in a call's arguments, against one that was only shown
_HALF_LIFE = 60  # messages


class _Item(Struct, frozen=True, gc=False):
    tokens: int
    names: Names
    used: Names
    opens_step: bool


class Baseline:
    def __init__(self, window: int, head: list[Block], count: Counter, cache_minimum: int) -> None:
        self._window, self._count, self._minimum = window, count, cache_minimum
        self._head, self._head_names = size(head), _union(head)
        # In a small window a summary of full size would itself set off the next one.
        self._summary_tokens = min(_SUMMARY_TOKENS, int(KEEP * window))
        self._kept: list[_Item] = []
        self._summary = _Item(0, frozenset(), frozenset(), True)
        self._scores: defaultdict[str, float] = defaultdict(float)
        self._last_role = ""
        self._cached, self._cached_at = 0, 0.0
        self.compactions = 0

    def add(self, message: Message, blocks: list[Block]) -> None:
        continues = message.results or message.role == self._last_role == "assistant"
        used = frozenset[str]().union(*names_used([message]))
        item = _Item(size(blocks), _union(blocks), used, not continues)
        self._last_role = message.role
        if message.role == "system" and not self._kept:
            self._head, self._head_names = self._head + item.tokens, self._head_names | item.names
        else:
            self._kept.append(item)

    def request(self, now: float) -> tuple[Charge, float]:
        """The next request's input, and the cost of the summary that it had to wait for."""
        summary_cost = self._summarise() if self._size() >= TRIGGER * self._window else 0.0
        is_live = now - self._cached_at <= SHORT_TTL and self._cached >= self._minimum
        tokens, read = self._size(), self._cached if is_live else 0
        self._cached, self._cached_at = tokens, now
        return Charge(tokens, read, tokens - read if tokens >= self._minimum else 0), summary_cost

    def shown(self) -> list[Names]:
        return [self._head_names, self._summary.names, *(item.names for item in self._kept)]

    def _size(self) -> int:
        return self._head + self._summary.tokens + sum(item.tokens for item in self._kept)

    def _summarise(self) -> float:
        cut = self._cut()
        if not cut:
            return 0.0
        folded, self._kept = self._kept[:cut], self._kept[cut:]
        read = self._summary.tokens + sum(item.tokens for item in folded)
        self._summary = _Item(self._summary_tokens, self._best_names(folded), frozenset(), True)
        self._cached = min(self._cached, self._head)
        self.compactions += 1
        return read + self._summary_tokens * OUTPUT_PRICE

    def _cut(self) -> int:
        """Keeps as many whole steps as fit, and the last one in any case."""
        cut, tokens = 0, 0
        for at in reversed(range(len(self._kept))):
            tokens += self._kept[at].tokens
            if cut and tokens > KEEP * self._window:
                break
            if self._kept[at].opens_step:
                cut = at
        return cut

    def _best_names(self, folded: list[_Item]) -> Names:
        """Ranked by use and recency, leaving out what the kept messages show anyway."""
        scores, fade = self._scores, 0.5 ** (1 / _HALF_LIFE)
        for name in scores:
            scores[name] *= fade ** len(folded)
        for age, item in enumerate(reversed(folded)):
            for name in item.names:
                scores[name] += fade**age * (_USE_WEIGHT if name in item.used else 1)
        candidates = scores.keys() - self._head_names.union(*(item.names for item in self._kept))
        best, room = [], self._summary_tokens // 3
        for name in sorted(candidates, key=lambda name: (-scores[name], name)):
            room -= self._count(f" {name}")
            if room < 0:
                break
            best.append(name)
        return frozenset(best)


def _union(blocks: list[Block]) -> Names:
    return frozenset[str]().union(*(block.names for block in blocks))
