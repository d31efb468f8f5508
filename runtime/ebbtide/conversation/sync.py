"""Makes the log follow a list that the caller owns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ebbtide_actors.model.errors import Conflict, InvalidMessage
from ebbtide_actors.model.message import Json
from ebbtide_actors.model.view import Snapshot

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
    if len(stored) <= _COMPARE_INLINE and messages[: len(stored)] == stored:  # strings compare by identity
        shared = len(stored)
    else:
        shared = await session.in_thread(_shared_length, session.wire, messages, stored)
    if shared < len(stored) and not may_rewind:
        raise Conflict(
            f"messages[{shared}] is not what the log holds there; pass rewind=True to follow the list"
        )
    arrivals = await admit(session, messages[shared:], first=shared)

    def unchanged(now: Snapshot) -> bool:
        return (now.key, now.epoch, now.length) == (seen.key, seen.epoch, seen.length)

    if shared < len(stored):
        written = await session.write(
            lambda now: replacement(session, now, shared, arrivals) if unchanged(now) else None, off_loop=True
        )
    elif not arrivals:
        return []
    elif (written := await append(session, arrivals, wanted=unchanged, first=shared)).change:
        grown = stored + [arrival.message.wire for arrival in arrivals]
        _remember(session, seen, grown, size + sum(arrival.size for arrival in arrivals))
    return list(written.indices) if written.change else None


async def _mirror(session: Session, log: LogReader) -> tuple[list[Json], int]:
    """The log as a list, and its bytes. It is kept between calls, so that only what is new is read."""
    snapshot = log.snapshot
    basis, stored, size = session.supervisor.mirrors.get(session.name) or (None, [], 0)
    stored, size = (stored[: snapshot.length], size) if basis == (snapshot.key, snapshot.epoch) else ([], 0)
    if missing := range(len(stored), snapshot.length):
        # Replies that were recorded since are still in the view.
        recent = {e.index: (e.message.wire, e.size) for s in snapshot.steps[-8:] for e in s.all_entries()}
        if all(index in recent for index in missing):
            added = [recent[index] for index in missing]
        else:
            added = [(row.message, row.size) for row in await session.in_thread(log.rows, len(stored))]
        stored += [message for message, _ in added]
        size += sum(weight for _, weight in added)
        _remember(session, snapshot, stored, size)
    return stored, size


def _remember(session: Session, snapshot: Snapshot, stored: list[Json], size: int) -> None:
    mirror = (snapshot.key, snapshot.epoch), stored, size
    session.supervisor.mirrors.put(session.name, mirror, size + _BYTES_PER_MESSAGE * len(stored))


def _shared_length(wire: Wire, messages: Sequence[Any], log: Sequence[Json]) -> int:
    for index, (given, stored) in enumerate(zip(messages, log, strict=False)):
        if given != stored and wire.admit(given, f"messages[{index}]").message.wire != stored:
            return index
    return min(len(messages), len(log))
