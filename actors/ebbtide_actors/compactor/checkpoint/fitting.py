"""Ways to make text fit a number of tokens."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import structs

from ...model.message import Shown
from ...model.setup import Counter
from ...model.tags import clip
from .digest import Quote

T = TypeVar("T")

_SAMPLED_FROM, _WINDOWS, _WINDOW = 8_000, 20, 200  # characters, and how many windows


def first_items(
    items: Sequence[T], render: Callable[[Sequence[T]], str], tokens: float, count: Counter
) -> tuple[Shown, int]:
    """Renders as many of the first items as fit. Counting is the slow part, so a sample finds the size."""
    kept, rate = len(items), 0.0
    while kept and tokens > 0:
        text = render(items[:kept])
        if not rate and len(text) > _SAMPLED_FROM:
            starts = range(0, len(text) - _WINDOW, len(text) // _WINDOWS)
            rate = count("".join(text[at : at + _WINDOW] for at in starts)) / (len(starts) * _WINDOW)
        counted = len(text) * rate
        if counted <= tokens:
            if (counted := count(text)) <= tokens:
                return Shown(text, counted + 1), kept
            rate = counted / len(text)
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
