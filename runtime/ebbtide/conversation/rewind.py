"""Cuts the log. It is decided in the conversation's queue, so this process's other writes wait for it."""

from collections.abc import Sequence

from msgspec import structs

from ebbtide_actors.model.message import Call, Json, Stamp
from ebbtide_actors.model.reasoning import is_stale
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.changes import Arrival, Change, UnknownCall
from ebbtide_actors.transcript.edits import advance
from ebbtide_actors.transcript.records import count_entries
from ebbtide_actors.transcript.rewind import rewound

from ..recall.log_reader import LogReader
from .session import Session


async def rewind(session: Session, length: int) -> None:
    def decide(seen: Snapshot) -> Change | None:
        is_cut = length == seen.length and (length or not seen.steps)
        return None if is_cut else replacement(session, seen, length, ())

    await session.write(decide, off_loop=True)


def replacement(session: Session, seen: Snapshot, length: int, arrivals: Sequence[Arrival]) -> Change:
    """The log cut at `length` and filled again, as one write. Blocks."""
    setup, store, folded_calls = session.setup, session.supervisor.store, list[Call]()
    asks_anew = any(arrival.message.role == "user" and arrival.message.rest for arrival in arrivals)
    shorter = rewound(store, seen, setup, length, asks_anew)
    if arrivals and length:  # a caller may do this at every step, and must not be refused anew each time
        shorter = structs.replace(
            shorter, lessons={server: _within(it, length) for server, it in seen.lessons.items()}
        )
    # Once the view differs from the caller's list, reasoning that was signed elsewhere is void.
    stamps = [Stamp(session.supervisor.clock(), stale=is_stale(seen, setup, 0))] * len(arrivals)
    while True:  # each round finds the call of one more result
        try:
            change = changes.append(shorter, session.name, setup, arrivals, stamps, folded_calls)
            break
        except UnknownCall as unknown:
            folded_calls.append(LogReader(store, seen, setup).folded_call(unknown, length, before=length))
    count_entries(change.entries, setup.wire)
    return structs.replace(change, rewrite=advance(shorter, seen.revision + 1, change.entries, ()))


def _within(lesson: Json, length: int) -> Json:
    return lesson | {"pictures_from": length} if lesson.get("pictures_from", 0) > length else lesson
