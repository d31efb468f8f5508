"""The digest: a bounded record of everything folded so far, from which each checkpoint is written.

It is built from log messages, never from an earlier checkpoint's text, so nothing is retold.
These shapes are on users' disks: the order of a struct's fields may not change.
"""

import zlib
from typing import Literal

import msgspec
from msgspec import Struct

from .evidence import Evidence

# A "request" is a person's message, and an "aside" one that came with tool results. An "answer" came through
# a tool. A "proposal" is a reply that lays out a plan, and "chatter" is text between calls.
Voice = Literal[
    "request", "aside", "answer", "operator", "instructions", "plan", "to-do", "proposal", "reply", "chatter"
]
PERSONS: tuple[Voice, ...] = ("request", "aside", "answer")


class Quote(Struct, frozen=True, array_like=True, gc=False):
    index: int
    voice: Voice
    text: str
    source: str = ""  # the call that it came through
    attachments: int = 0


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """A few lines of a text, or one record."""

    position: int
    text: str
    subject: str = ""  # the id of its record


class Note(Struct, array_like=True, gc=False):
    """A call with its result, the text that a call carried, or an application's message."""

    kind: Literal["call", "input", "notice", "instructions"]
    index: int
    at: int  # on the digest's clock
    source: str
    handle: str = ""
    key: str = ""  # the same for the same tool and arguments
    files: tuple[str, ...] = ()  # that the call names
    outcome: str = ""  # only where the caller or the protocol gave one
    told: str = ""  # the result if it is short, or else its telling part
    is_check: bool = False  # it tells of a failure, or of a test run
    times: int = 1
    pieces: tuple[Piece, ...] = ()
    last_piece: int = 0  # the position of the text's last piece, whether or not that is still here


class Before(Struct, frozen=True, array_like=True):
    """What the last step means for a message that follows it."""

    has_results: bool = False
    skill: str = ""  # the call that has just loaded one
    command: str = ""  # an agent without tool calls ends its reply with one, and gets the output as a message


class Digest(Struct, array_like=True):
    upto: int = 0
    clock: int = 0  # counts the steps folded
    goal: Quote | None = None
    quotes: list[Quote] = []
    forgotten: int = 0  # messages of the person's that are no longer among them
    notes: list[Note] = []
    tool_counts: dict[str, int] = {}
    changed: list[str] = []  # files, the latest last
    names: dict[str, float] = {}  # how much each is in use, best first
    heat: dict[str, float] = {}  # the same for files
    reads: list[Evidence] = []
    rereads: int = 0  # in the latest fold
    before: Before = Before()


class _Version1(Struct):
    reads: list[Evidence] = []


def is_outdated(stored: bytes) -> bool:
    """Store format 1 kept JSON with excerpts only. The rest has to come from the log."""
    return stored.startswith(b"{")


def decode(stored: bytes) -> Digest:
    if is_outdated(stored):
        return Digest(reads=msgspec.json.decode(stored, type=_Version1).reads)
    return msgspec.msgpack.decode(zlib.decompress(stored), type=Digest) if stored else Digest()


def encode(digest: Digest) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(digest), 1)
