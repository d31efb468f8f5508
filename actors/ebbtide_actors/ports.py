"""What the actors need from their host."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeVar

from msgspec import Struct

from .model.errors import StoreError
from .model.message import Json
from .model.metadata import Metadata, Update
from .model.setup import Setup

T = TypeVar("T")


class Session(Protocol):
    """One conversation under one handle's settings. Every message about a conversation carries one."""

    @property
    def name(self) -> str: ...

    @property
    def setup(self) -> Setup: ...

    @property
    def metadata(self) -> Update:
        """What the handle was opened with, and so what a conversation that it creates starts with."""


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
    replaced: Sequence[Row] = ()  # in order; they take the place of stored ones
    edits: bytes | None = None
    base: Base | None = None
    truncate: int | None = None
    append_key: str | None = None
    settings: bytes | None = None
    metadata: Metadata | None = None
    fence: Lease | None = None
    is_activity: bool = True
    is_labelled: bool = False  # the conversation has an application's metadata


# A range gives the indices that an earlier write with the same append key got.
Outcome = Literal["written", "stale", "fenced"] | range | StoreError


class Head(Struct, frozen=True):
    key: int  # random, so that a restored backup cannot hand it out again
    format: str
    revision: int
    base_revision: int
    settings_hash: bytes
    trail: bytes = b""  # see `transcript.trail`
    metadata: Metadata = {}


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

    def create(self, name: str, format: str, settings: bytes, metadata: Metadata) -> None:
        """Does nothing if the conversation exists."""

    def commit(self, commits: Sequence[Commit]) -> list[Outcome]: ...

    def fork(
        self,
        source_key: int,
        revision: int,
        new_name: str,
        length: int,
        base: bytes,
        settings: bytes,
        metadata: Metadata,
    ) -> None: ...

    def delete(self, name: str) -> None: ...

    def acquire(self, lease: Lease, seconds: float) -> bool: ...

    def renew(self, leases: Sequence[Lease], seconds: float) -> None: ...

    def release(self, lease: Lease) -> None: ...

    def index_some(self, key: int, least: int = 0) -> bool:
        """Adds a bounded part of the log to the search index. True once under `least` bytes are missing."""
