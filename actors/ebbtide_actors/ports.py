"""What the actors need from their host."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

from .model.errors import StoreError
from .model.message import Counts, Json, Message
from .model.policy import Policy
from .model.view import Snapshot

T = TypeVar("T")
Counter = Callable[[str], int]


class SummaryJob(Struct, frozen=True):
    """One call to a summariser: `params` for the conversation's own model, or `text` for any other."""

    params: Json
    text: str
    format: str
    max_tokens: int


Summarizer = Callable[[SummaryJob], Awaitable[Any]]


class RejectedSummary(Exception):
    """The summariser's answer must not enter the view. The argument says why."""


class Wire(Protocol):
    """One wire format, under one conversation's settings."""

    def parse(self, message: Json) -> Message: ...

    def count(self, message: Message, sampled: bool = False) -> Counts: ...

    def summary_job(self, view: Snapshot | None, prompt: str, text: str, max_tokens: int) -> SummaryJob:
        """A request that adds `prompt` to `view`, or that holds `prompt` alone."""

    def summary_text(self, answer: Any) -> str:
        """Raises `RejectedSummary` for a reply that was cut off or that calls a tool."""


class CacheProfile(Struct, frozen=True):
    mode: Literal["explicit", "automatic", "prefix"] = "prefix"
    key: str = ""
    minimum: int = 1024
    lifetime: float | None = None  # seconds after which an entry is known to be gone
    offers_hour: bool = False
    takes_ttl: bool = False


class Setup(Struct, frozen=True, kw_only=True, eq=False):
    """A conversation's settings, as the actors need them. Conversations with equal settings share one."""

    format: str
    model: str
    provider: str = ""
    policy: Policy
    wire: Wire
    count: Counter
    tokenizer: str
    window: int
    budget: int
    reserve: int = 0
    ratio: float = 1.0  # the model family's tokens for one of ours
    max_size: int = 1 << 60
    max_media: int = 1 << 30
    prefix: dict[str, int] = {}  # tokens of the system prompt, the tools and the resources
    frame: dict[str, str] = {}  # their digests, in the order in which providers cache them
    binds_reasoning: bool = False  # signed reasoning is void once anything before it changes
    needs_reasoning: bool = False  # an open tool round must start with reasoning
    forgets_reasoning: bool = False  # the provider drops reasoning at each new user turn
    can_recall: bool = False
    cache: CacheProfile = CacheProfile()
    summarizer: Summarizer | None = None
    settings: bytes = b""  # as stored, for `Runtime.get`
    settings_hash: bytes = b""


def hash_settings(settings: bytes) -> bytes:
    """Stands for stored settings, so that telling whether they have changed does not cost their size."""
    return hashlib.sha256(settings).digest()[:16]


class Row(Struct, frozen=True, gc=False):
    index: int
    revision: int
    stamp: bytes
    message: Json
    size: int


class Lease(Struct, frozen=True):
    conversation: str
    purpose: str
    holder: str


class Base(Struct, frozen=True):
    """A whole snapshot, so that loading need not replay the log."""

    revision: int
    encode: Callable[[], bytes]  # called off the loop


class Commit(Struct, frozen=True, kw_only=True):
    """One atomic write. It takes the conversation from `revision - 1` to `revision`, or does nothing."""

    key: int
    revision: int
    earlier_trail: bytes = b""
    trail: bytes = b""
    rows: Sequence[Row] = ()
    edits: bytes | None = None
    base: Base | None = None
    truncate: int | None = None
    append_key: str | None = None
    settings: bytes | None = None
    fence: Lease | None = None


# A range gives the indices that an earlier write with the same append key got.
Outcome = Literal["written", "stale", "fenced"] | range | StoreError


class Head(Struct, frozen=True):
    key: int  # random, so that a restored backup cannot hand it out again
    format: str
    revision: int
    base_revision: int
    settings_hash: bytes
    trail: bytes = b""  # see `transcript.trail`


class Reading(Protocol):
    """One consistent look at the store."""

    def head(self, name: str) -> Head | None: ...

    def document(self, key: int, name: Literal["base", "settings"]) -> bytes | None: ...

    def rows(self, key: int, start: int, stop: int | None = None) -> list[Row]: ...

    def journal(self, key: int, after: int) -> list[tuple[int, bytes]]: ...


class Store(Protocol):
    """Every method but `is_current` blocks, and is called from worker threads."""

    def is_current(self, key: int, revision: int, trail: bytes) -> bool:
        """True only if that is known at once to be the stored revision."""

    def read(self, look: Callable[[Reading], T]) -> T: ...

    def create(self, name: str, format: str, settings: bytes) -> None:
        """Does nothing if the conversation exists."""

    def commit(self, commits: Sequence[Commit]) -> list[Outcome]: ...

    def acquire(self, lease: Lease, seconds: float) -> bool: ...

    def renew(self, leases: Sequence[Lease], seconds: float) -> None: ...

    def release(self, lease: Lease) -> None: ...

    def index_some(self, key: int) -> bool:
        """Adds a bounded part of the log to the search index. True once nothing is missing."""
