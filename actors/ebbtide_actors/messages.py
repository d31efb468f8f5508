"""What is said to the budget monitor, the cache planner and the compactor.

    transcript ─Changed, Truncated, Forget─▶ budget monitor ─Threshold, Truncated, Forget─▶ compactor
    callers ─Admit, Measure, Refused─▶ budget monitor ─Admitted, Measured, Forget─▶ cache planner
    callers ─Compact, Settle, Stop─▶ compactor

All news of a conversation passes through the budget monitor, so the others hear it in one order.
"""

from typing import Any

from msgspec import Struct

from .kernel.mailbox import Question
from .model.events import Event, Level, Trigger
from .model.usage import CachePlan, Calibration, Gauge, Meter, Overflow, Report, Sent
from .model.view import Limit, Snapshot
from .ports import Session

Growth = tuple[int, int]  # how far a view has grown: the log's length, and the revision of its last step


class Changed(Struct, frozen=True):
    session: Session
    snapshot: Snapshot


class Threshold(Changed, frozen=True):
    """The conversation is past the warning mark, or has just come back under it."""

    level: Level
    tokens: int


class Truncated(Struct, frozen=True):
    """Messages were removed from the log, or changed, from `length` on."""

    conversation: str
    length: int = 0


class Forget(Struct, frozen=True):
    """The conversation has left memory."""

    conversation: str


class Planned(Struct, frozen=True):
    gauged: Gauge
    cache: CachePlan
    sent: Sent


class CompactFirst(Struct, frozen=True):
    trigger: Trigger
    growth: Growth | None = None


class Admit(Question[Planned | CompactFirst], frozen=True):
    """May this view be sent? `refusals` are the earlier answers for the same request."""

    session: Session
    snapshot: Snapshot
    refusals: list[CompactFirst]


class Admitted(Admit, frozen=True):
    gauged: Gauge


class Lessons(Struct, frozen=True):
    calibration: Calibration
    output: int  # the reply's size in our tokens
    long_ttl_gain: float
    events: list[Event]
    limit: Limit | None  # where the server has cut the request without saying so


class Measure(Question[Lessons], frozen=True):
    """What does this usage teach? The answer is stored in the same write as the reply."""

    session: Session
    meter: Meter  # as it stood when the request was made
    sent: Sent
    report: Report


class Measured(Measure, frozen=True):
    calibration: Calibration
    output: int
    limit: Limit | None


class Refused(Question[tuple[Calibration, Limit, bool]], frozen=True):
    """What does this overflow teach, and would a smaller request help?"""

    session: Session
    snapshot: Snapshot
    sent: Sent
    overflow: Overflow
    checksum: int  # of the request


class CompressionResult(Struct, frozen=True):
    """What one compaction did.

    Attributes:
        applied_strategies: Those that found work.
        tokens_saved: Before, less after.
        messages_removed: How many left the view.
        truncated_outputs: The handles of shortened results; for `ContextManager`, their files.
        messages: The new list, from `ContextManager` and `ProgressiveCompressor` only.
    """

    applied_strategies: list[str] = []
    tokens_saved: int = 0
    messages_removed: int = 0
    truncated_outputs: list[str] = []
    messages: list[dict[str, Any]] = []


class Compact(Question[CompressionResult], frozen=True):
    session: Session
    snapshot: Snapshot
    trigger: Trigger
    focus: str | None = None


class Settle(Question[bool], frozen=True):
    """Answered once the conversation has no task; with True if it had one."""

    conversation: str


class Stop(Struct, frozen=True):
    """The runtime is closing, so nothing more starts in the background."""
