"""The shapes in which snapshots, edits and stamps are stored. Every name and order here is on users' disks.

The structs in memory may change freely. Values are copied by the names in this file, so a field that was
renamed there fails at once, and never loads as a default.
"""

from typing import Any, Literal, TypeVar

from msgspec import Struct, structs

from ..model.view import Kind

T = TypeVar("T")
S = TypeVar("S", bound=Struct)


def pin(shape: type[S], value: object, **converted: Any) -> S:
    """`value` in its stored shape."""
    copied = {name: getattr(value, name) for name in shape.__struct_fields__ if name not in converted}
    return shape(**copied, **converted)


def unpin(kind: type[T], stored: Struct, **converted: Any) -> T:
    return kind(**structs.asdict(stored) | converted)


Shown = tuple[str, int]  # text, tokens
Counts = tuple[int, int, tuple[int, ...]]  # the message's own tokens, its reasoning's, each result's
Answer = tuple[int, int | None, int, Shown | None]  # call, the result's message, its slot there, stand-in


class Stamp(Struct, omit_defaults=True, gc=False):
    at: float
    after: int | None = None
    ticket: int = 0
    output: int = 0
    stale: bool = False
    sampled: bool = False
    paused: bool = False
    previews: dict[int, Shown] | None = None
    format: str | None = None  # where it is not the one that the conversation was created in
    origin: Literal["person", "application"] | None = None  # where the caller said who wrote the message
    metadata: dict[str, str] | None = None
    maker: str | None = None
    void: tuple[int, ...] = ()
    container: str | None = None
    redacted: bool = False


class Step(Struct, omit_defaults=True, gc=False):
    kind: Kind
    born: int
    entries: tuple[int, ...] = ()
    answers: tuple[Answer, ...] = ()
    shown: Shown | None = None
    stripped: bool = False
    flat: bool = False
    digested: bool = False


class Call(Struct):
    id: str
    name: str
    arguments: str
    kind: str
    anonymous: bool
    extras: str = ""
    void: bool = False


class Summary(Struct, rename={"compactions": "generation"}):
    upto: int
    compactions: int
    text: str


class Attempts(Struct):
    count: int
    at: float
    runtime: str


class Limit(Struct):
    model: str
    window: int
    maximum: int | None
    tokens: int | None
    size: int | None
    refused: tuple[int, int] | None = None


class Usage(Struct, omit_defaults=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


class Sent(Struct, rename={"fingerprints": "frame"}):
    ticket: int
    at: float
    revision: int
    length: int
    epoch: int
    generation: int
    compactions: int
    fingerprints: dict[str, str]
    counted: int
    spent_reasoning: int
    forecast: int
    reserve: int
    lifetime: float | None


class Anchor(Struct):
    generation: int
    counted: int
    spent_reasoning: int
    reported: int


class Calibration(Struct):
    basis: str
    counted: float
    reported: float
    anchor: Anchor | None


class Meter(Struct):
    calibration: Calibration
    last_sent: Sent | None
    last_usage: Usage
    total: Usage
    cost: float | None
    uncached_cost: float | None
    reports: int
    long_ttl_gain: float


class Snapshot(Struct, rename={"fingerprints": "frame"}):
    revision: int
    length: int
    epoch: int
    generation: int
    edited: int
    replied: int
    steps: list[Step]
    spent_reasoning: int
    unanswered: int
    deferred: list[Call]
    pins: dict[str, Shown]
    fingerprints: dict[str, str]
    digest: bytes
    folded: int
    narrated: int
    summary: Summary | None
    superseded: list[Summary]
    compactions: int
    compacted_to: int
    limit: Limit | None
    meter: Meter
    lessons: dict[str, dict[str, Any]] = {}
    attempts: Attempts | None = None
    cuts: tuple[int, ...] = ()


class Base(Struct):
    tokenizer: str
    counts: dict[int, Counts]
    snapshot: Snapshot


class Edit(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Each type but the first has one of the other fields."""

    type: Literal["CloseCalls", "Note", "Defer", "Metered", "Summarised", "Attempted", "Limited"]
    shown: Shown | None = None
    call: Call | None = None
    meter: Meter | None = None
    summary: Summary | None = None
    limit: Limit | None = None
    attempts: Attempts | None = None
