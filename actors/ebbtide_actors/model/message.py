"""A message with its wire format read off, and its place in the log."""

import re
import zlib
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

Json = dict[str, Any]
MediaKind = Literal["image", "pdf", "audio", "video", "text", "file"]
Role = Literal["system", "user", "assistant"]
Origin = Literal["person", "application"]

OWN_TEXT = -1  # the slot of a message's own text, beside its results' slots 0, 1, ...
_HANDLE = re.compile(r"trh_([0-9a-f]{2,8})[0-9a-f]{6}")


class Media(Struct, frozen=True, gc=False):
    kind: MediaKind
    data: str = ""  # base64 or a data URL; empty where the provider fetches it
    detail: str = ""
    mime: str = ""
    url: str = ""


class Call(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str  # JSON, or a custom tool's free text
    kind: str = ""  # for formats with several kinds of call
    anonymous: bool = False  # the provider gave no id, so `id` is ours
    extras: str = ""  # JSON: fields that say whose call it is, some of which its result must repeat
    void: bool = False  # it was cut off, refused or malformed, so it must not run

    def parsed_arguments(self) -> Any:
        try:
            return msgspec.json.decode(self.arguments or "{}")
        except (msgspec.DecodeError, RecursionError):
            return self.arguments

    def plain_arguments(self) -> str:
        """The arguments without JSON's escapes, which would stick to the words after them."""
        return "\n".join(leaves(self.parsed_arguments()))


class Result(Struct, frozen=True, gc=False):
    call_id: str
    text: str
    block: Json  # as it stands on the wire
    is_error: bool = False
    media: tuple[Media, ...] = ()
    name: str = ""  # pairs a result that has no id
    rigid: bool = False  # its shape has no place for a preview


class Message(Struct, frozen=True, gc=False):
    role: Role
    wire: Json
    rest: Json | None  # the wire message without its results, if anything else is in it
    text: str = ""
    other: str = ""  # further content that takes tokens, such as unknown blocks
    reasoning: str | None = None
    sealed: int = 0  # characters of signed or encrypted reasoning
    calls: tuple[Call, ...] = ()
    results: tuple[Result, ...] = ()
    media: tuple[Media, ...] = ()
    joins: bool = False  # is one reply with an assistant message directly before it
    continues: bool = False  # depends on the reply before it, so no cut may part them
    lasting: bool = False  # changes the provider's state, so it is never folded
    blocks: tuple[str, ...] = ()  # JSON: the part of `other` that means something to another provider
    open_uses: tuple[str, ...] = ()  # ids of server tools' calls whose results are still to come
    closed_uses: tuple[str, ...] = ()  # and of those from earlier replies that it answers
    awaits_server: bool = False  # a tool of the provider's is still running, or made one of its calls

    @property
    def has_media(self) -> bool:
        return bool(self.media) or any(result.media for result in self.results)

    def slot_text(self, slot: int) -> str:
        return self.own_text() if slot == OWN_TEXT else self.results[slot].text

    def own_text(self) -> str:
        calls = (f"{call.name} {call.arguments}" for call in self.calls)
        return "\n".join(filter(None, (self.text, self.other, *calls)))

    def searchable_text(self) -> str:
        calls = (f"{call.name} {call.plain_arguments()}" for call in self.calls)
        results = (result.text for result in self.results)
        return "\n".join(filter(None, (self.text, *calls, *results, self.other, self.reasoning)))


class Shown(Struct, frozen=True, gc=False):
    """Text of ours that stands in the view."""

    text: str
    tokens: int


class Stamp(Struct, frozen=True, gc=False):
    """What is stored beside a message."""

    at: float
    after: int | None = None  # for a reply: the revision that its request held
    ticket: int = 0
    output: int = 0  # for a reply: its reported size in our tokens, hidden reasoning included
    stale: bool = False  # its reasoning was signed against a view that has since been edited
    sampled: bool = False  # its results are counted from a sample
    paused: bool = False  # the model expects it sent back with nothing after it
    previews: dict[int, Shown] | None = None
    origin: Origin | None = None  # where the caller said who wrote it
    metadata: dict[str, str] | None = None
    redacted: bool = False
    format: str = ""
    maker: str | None = None  # of its reasoning, which no other maker can read
    void: tuple[int, ...] = ()  # the positions of calls that must not run
    container: str | None = None  # in which the provider runs this reply's code


class Counts(Struct, frozen=True, gc=False):
    own: int
    reasoning: int
    results: tuple[int, ...]


class Entry:
    """One message of the log. Its identity stands for its content."""

    __slots__ = ("__weakref__", "counts", "index", "message", "revision", "size", "stamp")
    counts: Counts  # set before the entry joins a view

    def __init__(self, index: int, revision: int, stamp: Stamp, message: Message, size: int) -> None:
        if stamp.void or any(call.anonymous for call in message.calls):
            calls = tuple(
                structs.replace(
                    call, id=f"call_{index}_{at}" if call.anonymous else call.id, void=at in stamp.void
                )
                for at, call in enumerate(message.calls)
            )
            message = structs.replace(message, calls=calls)
        self.index, self.revision, self.stamp, self.message, self.size = index, revision, stamp, message, size

    def handle(self, slot: int) -> str:
        """Says where the text is. The checksum keeps a handle from naming what a rewind put there later."""
        checksum = zlib.crc32(self.message.slot_text(slot).encode(), slot + 1) & 0xFFFFFF
        return f"trh_{self.index:02x}{checksum:06x}"

    def text_by_handle(self, handle: str) -> str | None:
        slots = (*range(len(self.message.results)), OWN_TEXT)
        named = [slot for slot in slots if self.handle(slot) == handle]
        # An application may hold a handle from before a redaction. Its checksum must not be kept.
        named = named or (list(slots) if self.stamp.redacted and len(slots) <= 2 else [])
        return self.message.slot_text(named[0]) if named else None


def index_in_handle(handle: str) -> int | None:
    match = _HANDLE.fullmatch(handle)
    return int(match[1], 16) if match else None


def leaves(value: Any) -> Iterator[str]:
    """The scalars of a JSON value, in order, as text."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            stack.extend(reversed(item.values()))
        elif isinstance(item, list):
            stack.extend(reversed(item))
        elif item is not None:
            yield str(item)
