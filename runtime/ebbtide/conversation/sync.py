"""Makes the log follow a list that the caller owns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ebbtide_actors.model.errors import Conflict, InvalidMessage
from ebbtide_actors.model.message import Json
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript.codec import format_of, to_entry

from ..assembler.convert import history_in
from ..assembler.wire import Wire
from ..recall.log_reader import LogReader
from .append import admit, append
from .rewind import replacement
from .session import Session

_COMPARE_INLINE = 3_000  # messages
_BYTES_PER_MESSAGE = 600
_TRIES = 50


async def sync(session: Session, messages: Sequence[Any], may_rewind: bool) -> list[int]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidMessage(f"messages: must be a list, not {type(messages).__name__}")
    messages = list(messages)
    for _ in range(_TRIES):
        if (indices := await _follow(session, messages, may_rewind)) is not None:
            return indices
    raise Conflict("other callers kept changing the conversation; nothing was written")


async def _follow(session: Session, messages: list[Any], may_rewind: bool) -> list[int] | None:
    """None if the log changed meanwhile."""
    log = await session.log()
    seen, (stored, size) = log.snapshot, await _mirror(session, log)
    # Converted messages do not stand one for one for those of the log.
    pairs = await session.in_thread(listed, session, log) if stored is None else None
    stored = [message for _, message in pairs or ()] if stored is None else stored
    if len(stored) <= _COMPARE_INLINE and messages[: len(stored)] == stored:  # strings compare by identity
        shared = len(stored)
    else:
        shared = await session.in_thread(_shared_length, session.wire, messages, stored)
    if shared < len(stored) and not may_rewind:
        raise Conflict(
            f"messages[{shared}] is not what the log holds there; pass rewind=True to follow the list"
        )
    length = shared
    if pairs and shared < len(pairs):
        length = pairs[shared][0]
        shared = next(at for at, (index, _) in enumerate(pairs) if index == length)
    arrivals = await admit(session, messages[shared:], first=shared)

    def unchanged(now: Snapshot) -> bool:
        return (now.key, now.epoch, now.length) == (seen.key, seen.epoch, seen.length)

    if shared < len(stored):
        written = await session.write(
            lambda now: replacement(session, now, length, arrivals) if unchanged(now) else None, off_loop=True
        )
    elif not arrivals:
        return []
    elif (
        written := await append(session, arrivals, wanted=unchanged, first=shared)
    ).change and pairs is None:
        grown = stored + [arrival.message.wire for arrival in arrivals]
        _remember(session, seen, grown, size + sum(arrival.size for arrival in arrivals))
    return list(written.indices) if written.change else None


def listed(session: Session, log: LogReader) -> list[tuple[int, Json]]:
    """The log in the handle's format, each message with the index that it came from. Blocks."""
    rows, format, usual = log.rows(), session.wire.format, log.snapshot.format
    if all(format_of(row, usual) == format.name for row in rows):
        return [(row.index, row.message) for row in rows]
    entries = [to_entry(row, session.wire, usual) for row in rows]
    return [(entry.index, message) for entry, message in history_in(format, entries)]


async def _mirror(session: Session, log: LogReader) -> tuple[list[Json] | None, int]:
    """The log as a list, and its bytes. It is kept between calls, so that only what is new is read.

    None where the log holds another format.
    """
    snapshot, format = log.snapshot, session.setup.format
    basis, stored, size = session.supervisor.mirrors.get(session.name) or (None, [], 0)
    stored, size = (
        (stored[: snapshot.length], size) if basis == (snapshot.key, snapshot.epoch, format) else ([], 0)
    )
    if missing := range(len(stored), snapshot.length):
        # Replies that were recorded since are still in the view.
        recent = {
            e.index: (e.message.wire, e.size, e.stamp.format)
            for s in snapshot.steps[-8:]
            for e in s.all_entries()
        }
        if all(index in recent for index in missing):
            added = [recent[index] for index in missing]
        else:
            added = [
                (row.message, row.size, format_of(row, snapshot.format))
                for row in await session.in_thread(log.rows, len(stored))
            ]
        if any(written != format for _, _, written in added):
            return None, 0
        stored += [message for message, _, _ in added]
        size += sum(weight for _, weight, _ in added)
        _remember(session, snapshot, stored, size)
    return stored, size


def _remember(session: Session, snapshot: Snapshot, stored: list[Json], size: int) -> None:
    mirror = (snapshot.key, snapshot.epoch, session.setup.format), stored, size
    session.supervisor.mirrors.put(session.name, mirror, size + _BYTES_PER_MESSAGE * len(stored))


def _shared_length(wire: Wire, messages: Sequence[Any], log: Sequence[Json]) -> int:
    for index, (given, stored) in enumerate(zip(messages, log, strict=False)):
        if given != stored and wire.admit(given, f"messages[{index}]").message.wire != stored:
            return index
    return min(len(messages), len(log))
