"""Makes the log follow a list that the caller owns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import structs

from ebbtide_actors.model.errors import Conflict, InvalidMessage
from ebbtide_actors.model.message import Call, Json, Stamp
from ebbtide_actors.model.reasoning import is_stale
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.ports import Setup
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.actor import Written
from ebbtide_actors.transcript.changes import Arrival, Change, UnknownCall
from ebbtide_actors.transcript.edits import advance
from ebbtide_actors.transcript.records import count_entries
from ebbtide_actors.transcript.rewind import rewound

from ..assembler.request import wire_of
from ..assembler.wire import Wire
from ..recall.log_reader import Archive
from ..supervisor import Host
from .append import admit, append

_COMPARE_INLINE = 3_000  # messages
_BYTES_PER_MESSAGE = 600
_TRIES = 50


async def sync(host: Host, name: str, setup: Setup, messages: Sequence[Any], may_rewind: bool) -> list[int]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidMessage(f"messages: must be a list, not {type(messages).__name__}")
    messages = list(messages)
    for _ in range(_TRIES):
        archive = await host.archive(name, setup)
        seen, (log, size) = archive.snapshot, await _mirror(host, name, archive)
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
            replaced = await host.workers.bulk.run(_replacement, host, name, archive, shared, arrivals)
            if (written := await _rewrite(host, name, setup, seen, replaced)).changed:
                return list(written.indices)
            continue

        def unchanged(now: Snapshot, seen: Snapshot = seen) -> bool:
            return (now.key, now.epoch, now.length) == (seen.key, seen.epoch, seen.length)

        written = await append(host, name, setup, arrivals, wanted=unchanged, first=shared)
        if written.changed:
            log = log + [arrival.message.wire for arrival in arrivals]
            _remember(host, name, seen, log, size + sum(arrival.size for arrival in arrivals))
        if written.changed or not arrivals:
            return list(written.indices)
    raise Conflict("other callers kept changing the conversation; nothing was written")


def _replacement(host: Host, name: str, archive: Archive, length: int, arrivals: Sequence[Arrival]) -> Change:
    """The log cut at `length` and filled again, as one write. Blocks."""
    seen, setup = archive.snapshot, archive.setup
    shorter = host.store.read(lambda reading: rewound(reading, seen, setup, length))
    # Once the view differs from the caller's list, reasoning that was signed elsewhere is void.
    stamps = [Stamp(host.clock(), stale=is_stale(seen, setup, 0))] * len(arrivals)
    folded_calls: list[Call] = []
    while True:
        try:
            change = changes.append(shorter, name, setup, arrivals, stamps, folded_calls)
            break
        except UnknownCall as unknown:
            folded_calls.append(archive.folded_call(unknown, length, before=length))
    count_entries(change.entries, setup.wire)
    return structs.replace(change, rewrite=advance(shorter, seen.revision + 1, change.entries, ()))


async def _rewrite(host: Host, name: str, setup: Setup, seen: Snapshot, change: Change) -> Written:
    """Writes nothing if the conversation has moved since `seen`."""

    def decide(now: Snapshot) -> Change | None:
        return change if (now.key, now.revision) == (seen.key, seen.revision) else None

    written = await host.ask(name, setup, decide, watched=True)
    if written.changed:
        host.compactor.cancel_summary(name)
    return written


async def _mirror(host: Host, name: str, archive: Archive) -> tuple[list[Json], int]:
    """The log as a list, and its bytes. It is kept between calls, so that only what is new is read."""
    snapshot = archive.snapshot
    basis, log, size = host.mirrors.get(name) or (None, [], 0)
    log, size = (log[: snapshot.length], size) if basis == (snapshot.key, snapshot.epoch) else ([], 0)
    if len(log) < snapshot.length:
        # Replies that were recorded since are still in the view.
        recent = {
            e.index: (e.message.wire, e.size) for step in snapshot.steps[-8:] for e in step.all_entries()
        }
        missing = range(len(log), snapshot.length)
        if all(index in recent for index in missing):
            added = [recent[index] for index in missing]
        else:
            added = [(r.message, r.size) for r in await host.workers.readers.run(archive.rows, len(log))]
        log += [message for message, _ in added]
        size += sum(weight for _, weight in added)
        _remember(host, name, snapshot, log, size)
    return log, size


def _remember(host: Host, name: str, snapshot: Snapshot, log: list[Json], size: int) -> None:
    if host.transcript.holds(name):
        basis = snapshot.key, snapshot.epoch
        host.mirrors.put(name, (basis, log, size), size + _BYTES_PER_MESSAGE * len(log))


def _shared_length(wire: Wire, messages: Sequence[Any], log: Sequence[Json]) -> int:
    for index, (given, stored) in enumerate(zip(messages, log, strict=False)):
        if given != stored and wire.admit(given, f"messages[{index}]").message.wire != stored:
            return index
    return min(len(messages), len(log))


async def rewind(host: Host, name: str, setup: Setup, length: int) -> None:
    """Decided in the conversation's queue, so that this process's other writes wait for it."""

    def decide(seen: Snapshot) -> Change | None:
        if length == seen.length and (length or not seen.steps):
            return None
        return Change(rewrite=host.store.read(lambda reading: rewound(reading, seen, setup, length)))

    if (await host.ask(name, setup, decide, watched=True, bulky=True)).changed:
        host.compactor.cancel_summary(name)


async def shortened(host: Host, snapshot: Snapshot, setup: Setup, length: int) -> Snapshot:
    return await host.workers.bulk.run(
        host.store.read, lambda reading: rewound(reading, snapshot, setup, length)
    )
