"""`entries` and `history`: parts of the log, read straight from the store. No view is loaded for them."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Json
from ebbtide_actors.ports import Head
from ebbtide_actors.transcript.codec import format_of, stamp_of, to_entry
from ebbtide_actors.transcript.commands import Wait

from ..assembler.convert import history_in
from ..stores.reading import SqlReading
from .session import Session

T = TypeVar("T")

_MARGIN = 128  # messages on either side of a page, within which a converted result finds its call


class Entry(Struct, frozen=True):
    """One message of the log, with what is stored beside it.

    Attributes:
        index: Its place in the log, from 0.
        at: When it arrived, in seconds by the runtime's clock.
        format: The one that it came in.
        message: As it came.
        metadata: What `append` was given.
    """

    index: int
    at: float
    format: str
    message: dict[str, Any]
    metadata: dict[str, str]


async def entries(session: Session, start: int, stop: int | None) -> list[Entry]:
    def look(reading: SqlReading, head: Head, page: range) -> list[Entry]:
        pairs = ((row, stamp_of(row)) for row in reading.rows(head.key, page.start, page.stop))
        return [
            Entry(row.index, s.at, s.format or head.format, row.message, s.metadata or {}) for row, s in pairs
        ]

    return await _read(session, start, stop, look)


async def history(session: Session, start: int, stop: int | None) -> list[Json]:
    wire = session.wire

    def look(reading: SqlReading, head: Head, page: range) -> list[Json]:
        rows = reading.rows(head.key, page.start, page.stop)
        if all(format_of(row, head.format) == wire.format.name for row in rows):
            return [row.message for row in rows]
        before = reading.rows(head.key, page.start - _MARGIN, page.start)
        after = reading.rows(head.key, page.stop, page.stop + _MARGIN)
        around = [to_entry(row, wire, head.format) for row in (*before, *rows, *after)]
        return [message for entry, message in history_in(wire.format, around) if entry.index in page]

    return await _read(session, start, stop, look)


async def _read(
    session: Session, start: int, stop: int | None, look: Callable[[SqlReading, Head, range], list[T]]
) -> list[T]:
    if type(start) is not int or not (stop is None or type(stop) is int):
        raise InvalidMessage("start and stop: must be whole numbers")

    def read(reading: SqlReading) -> list[T]:
        head = reading.head(session.name)
        return look(reading, head, range(reading.length(head.key))[start:stop]) if head else []

    await session.supervisor.command(Wait(session))
    return await session.in_thread(session.supervisor.store.read, read)
