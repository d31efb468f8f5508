"""Ways to make text fit a number of tokens."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import structs

from ...model.message import Shown
from ...model.setup import Counter
from ...model.tags import clip
from .digest import Quote

T = TypeVar("T")


def first_items(
    items: Sequence[T], render: Callable[[Sequence[T]], str], tokens: float, count: Counter
) -> tuple[Shown, int]:
    """Renders as many of the first items as fit. Sizes are tried first, since counting is the slow part."""
    kept = len(items)
    while kept and tokens > 0:
        text = render(items[:kept])
        counted = len(text) // 4 if len(text) > tokens * 6 else count(text)
        if counted <= tokens:
            return Shown(text, counted + 1), kept
        kept = min(kept - 1, int(kept * tokens / counted * 0.99 + 0.5))
    return Shown("", 0), 0


def ceiling(sizes: Sequence[float], excess: float) -> float:
    """The size to which cutting all larger parts frees `excess`."""
    ordered, total = sorted(sizes, reverse=True), 0.0
    for number, size in enumerate(ordered, 1):
        total += size
        level = (total - excess) / number
        if number == len(ordered) or level >= ordered[number]:
            return level
    return 0


def shortened(quote: Quote, tokens: float, cost: Callable[[Quote], int]) -> tuple[Quote, int]:
    """Its start and its end, and their cost. That is over `tokens` only where the tags alone are."""
    length = min(len(quote.text), int(max(0, tokens) * 8))
    while True:
        short = structs.replace(quote, text=clip(quote.text, length))
        if (counted := cost(short)) <= tokens or not length:
            return short, counted
        length = max(0, min(length - 1, int(length * tokens / counted * 0.98)))
