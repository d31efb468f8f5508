"""What subscribers receive. Events hold counts and names, never message text."""

from typing import Literal

from msgspec import Struct

from .usage import Usage

Level = Literal["ok", "warning", "compact", "hard"]
Trigger = Literal["threshold", "hard-limit", "cache-expired", "manual"]


class Event(Struct, frozen=True):
    """The base of all events. `conversation` is the id."""

    conversation: str


class BudgetLevelChanged(Event, frozen=True):
    """The forecast, `tokens` of `budget`, has moved from the level `previous` to `level`."""

    level: Level
    previous: Level
    tokens: int
    budget: int


class CompactionStarted(Event, frozen=True):
    """Preparation for a compaction has started, at `tokens`."""

    trigger: Trigger
    tokens: int


class CompactionApplied(Event, frozen=True):
    """A compaction has changed the view.

    Attributes:
        trigger: "threshold", "hard-limit", "cache-expired" or "manual".
        applied_strategies: Those that found work.
        tokens_before: The forecast before it.
        tokens_after: And after it.
        messages_removed: How many left the view.
        rereads: Reads that repeated one folded earlier. Many of them mean that the window is too small.
        seconds: The time that it took to plan.
    """

    trigger: Trigger
    applied_strategies: tuple[str, ...]
    tokens_before: int
    tokens_after: int
    messages_removed: int
    rereads: int
    seconds: float

    @property
    def tokens_saved(self) -> int:
        """Before, less after."""
        return self.tokens_before - self.tokens_after


class CompactionFailed(Event, frozen=True):
    """A summary or a compaction failed. Requests still fit. The next try is after `retry_after` seconds."""

    reason: str
    retry_after: float = 0.0


class OutputOffloaded(Event, frozen=True):
    """A text of `size` characters is shown as a preview. `handle` reads it whole."""

    handle: str
    size: int
    tokens: int


class RequestAssembled(Event, frozen=True):
    """`request` is returning, after `seconds`, with `messages` messages for `model` at `provider`.

    `tokens` is the forecast, of `budget`. `cache_mode` is the mode of `request.cache`.
    """

    model: str
    provider: str
    tokens: int
    budget: int
    messages: int
    cache_mode: str
    seconds: float


class UsageRecorded(Event, frozen=True):
    """A reply came from `model` at `provider` with `usage`, `seconds` after its request.

    `forecast` is the input that was expected. `cost` is in dollars, or None where it is unknown.
    """

    model: str
    provider: str
    usage: Usage
    forecast: int
    cost: float | None
    seconds: float


class CacheMissed(Event, frozen=True):
    """`cause` is "expired", "compacted", "unknown", or the first part of the request that changed."""

    cause: str


class PassedThrough(Event, frozen=True):
    """The gateway sent a request on as it came, for `reason`. `conversation` is its name, if any."""

    reason: str


class Lagged(Event, frozen=True):
    """The subscriber fell behind and lost its oldest events."""

    missed: int
