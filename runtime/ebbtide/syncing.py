"""Makes the log follow a list that the caller owns."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import anyio

from ebbtide_actors.errors import Conflict, InvalidMessage
from ebbtide_actors.mailbox import Promise
from ebbtide_actors.message import Json
from ebbtide_actors.ports import Setup
from ebbtide_actors.transcript.actor import Command, Written
from ebbtide_actors.transcript.changes import Arrival, Change
from ebbtide_actors.transcript.rewind import rewound
from ebbtide_actors.view import Snapshot

from .appending import admit, append
from .archive import Archive
from .assembler import wire_of
from .host import Host
from .wire import Wire

_COMPARE_INLINE = 3_000  # messages


async def sync(host: Host, name: str, setup: Setup, messages: Sequence[Any], may_rewind: bool) -> list[int]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidMessage(f"messages: must be a list, not {type(messages).__name__}")
    messages = list(messages)
    while True:
        archive = await host.archive(name, setup)
        seen, log = archive.snapshot, await _mirror(host, name, archive)
        if len(log) <= _COMPARE_INLINE and messages[: len(log)] == log:  # shared strings compare by identity
            shared = len(log)
        else:
            shared = await host.workers.bulk.run(_shared_length, wire_of(setup), messages, log)
        if shared < len(log) and not may_rewind:
            raise Conflict(
                f"messages[{shared}] is not what the log holds there; pass rewind=True to follow the list"
            )
        arrivals = await admit(host, setup, messages[shared:], first=shared)
        if shared < len(log):
            await host.workers.bulk.run(archive.check_pairs, arrivals, shared)  # before anything is dropped
            if (indices := await _replace_from(host, name, setup, seen, shared, arrivals)) is not None:
                return indices
            continue

        def unchanged(now: Snapshot, seen: Snapshot = seen) -> bool:
            return (now.key, now.epoch, now.length) == (seen.key, seen.epoch, seen.length)

        try:
            written = await append(host, name, setup, arrivals, wanted=unchanged)
        except InvalidMessage:  # it counts from the first new message, and the caller from the first of all
            await host.workers.bulk.run(archive.check_pairs, arrivals, shared)
            raise
        if written.changed:
            _remember(host, name, seen, log + [arrival.message.wire for arrival in arrivals])
        if written.changed or not arrivals:
            return list(written.indices)


async def _replace_from(
    host: Host, name: str, setup: Setup, seen: Snapshot, length: int, arrivals: Sequence[Arrival]
) -> list[int] | None:
    """None if the conversation moved meanwhile."""
    shorter, cut = await shortened(host, seen, setup, length), Promise[Written]()

    def is_cut(now: Snapshot) -> bool:
        return (now.key, now.epoch, now.length) == (shorter.key, shorter.epoch, length)

    # Both writes are accepted before the caller can be cancelled, so the log is never left cut and unfilled.
    with anyio.CancelScope(shield=True):
        host.check_open()
        host.transcript.tell(Command(name, setup, partial(_rewrite, seen, shorter), cut, watched=True))
        written = await append(host, name, setup, arrivals, wanted=is_cut)
        if not (await cut.result()).changed:
            return list(written.indices) or None
    host.compactor.cancel_summary(name)
    return list(written.indices) if written.changed or not arrivals else None


def _rewrite(seen: Snapshot, shorter: Snapshot, now: Snapshot) -> Change | None:
    return Change(rewrite=shorter) if (now.key, now.revision) == (seen.key, seen.revision) else None


async def _mirror(host: Host, name: str, archive: Archive) -> list[Json]:
    """The log as a list, kept between calls so that only what is new is read."""
    snapshot = archive.snapshot
    basis, log = host.mirrors.get(name, (None, []))
    log = log[: snapshot.length] if basis == (snapshot.key, snapshot.epoch) else []
    if len(log) < snapshot.length:
        # Replies that were recorded since are still in the view.
        recent = {e.index: e.message.wire for step in snapshot.steps[-8:] for e in step.all_entries()}
        missing = range(len(log), snapshot.length)
        if all(index in recent for index in missing):
            log += [recent[index] for index in missing]
        else:
            log += [row.message for row in await host.workers.readers.run(archive.rows, len(log))]
        _remember(host, name, snapshot, log)
    return log


def _remember(host: Host, name: str, snapshot: Snapshot, log: list[Json]) -> None:
    if host.transcript.holds(name):
        host.mirrors[name] = (snapshot.key, snapshot.epoch), log


def _shared_length(wire: Wire, messages: Sequence[Any], log: Sequence[Json]) -> int:
    for index, (given, stored) in enumerate(zip(messages, log, strict=False)):
        if given != stored and wire.admit(given, f"messages[{index}]").message.wire != stored:
            return index
    return min(len(messages), len(log))


async def rewind(host: Host, name: str, setup: Setup, length: int) -> None:
    """Builds the shorter view off the loop, and starts again if the conversation moves meanwhile."""
    while True:
        seen = (await host.ask(name, setup)).snapshot
        if length == seen.length and (length or not seen.steps):
            return
        shorter = await shortened(host, seen, setup, length)
        if (await host.ask(name, setup, partial(_rewrite, seen, shorter), watched=True)).changed:
            return host.compactor.cancel_summary(name)


async def shortened(host: Host, snapshot: Snapshot, setup: Setup, length: int) -> Snapshot:
    return await host.workers.bulk.run(
        host.store.read, lambda reading: rewound(reading, snapshot, setup, length)
    )
