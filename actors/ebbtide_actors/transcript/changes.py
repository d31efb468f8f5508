"""The writes that callers can ask for. Each is a pure function of the snapshot that it will follow."""

from collections.abc import Collection, Sequence

from msgspec import Struct, structs

from ..budget.rules import result_cap
from ..kernel.threads import paced
from ..model.errors import InvalidMessage
from ..model.events import Event, OutputOffloaded
from ..model.message import Call, Counts, Entry, Message, Result, Shown, Stamp
from ..model.metadata import Metadata, merged
from ..model.previews import preview_on_arrival
from ..model.reasoning import edited, lacks_reasoning
from ..model.setup import Setup
from ..model.view import Snapshot
from ..ports import Head, Lease, Session
from .edits import Defer, Edit, answers

_CACHE_ONLY_PARTS = ("options",)  # a change costs the cache, but voids neither counts nor reasoning


class Arrival(Struct, frozen=True, gc=False):
    """A checked message that has no index yet. Large ones come counted."""

    message: Message
    size: int
    counts: Counts | None = None


class Change(Struct, frozen=True, kw_only=True):
    """Growth (`entries`, `edits`), or a `rewrite` of the whole view that already holds any `entries`."""

    entries: Sequence[Entry] = ()
    edits: Sequence[Edit] = ()
    rewrite: Snapshot | None = None
    replaced: Sequence[Entry] = ()  # with a rewrite: messages of the log in a new form
    metadata: Metadata | None = None
    append_key: str | None = None
    settings: bytes | None = None
    fence: Lease | None = None
    events: Sequence[Event] = ()


class UnknownCall(InvalidMessage):
    """A result answers no call in the view. The log may still hold that call."""

    def __init__(self, position: int, result: Result) -> None:
        named = (result.call_id or result.name)[:80]
        super().__init__(
            f"messages[{position}]: the call id {named!r} answers no tool call in this conversation"
        )
        self.position, self.result = position, result


def opened(head: Head, session: Session) -> Change | None:
    metadata = merged(head.metadata, session.metadata) if session.metadata else head.metadata
    settings = None if head.settings_hash == session.setup.settings_hash else session.setup.settings
    if metadata == head.metadata:
        return None if settings is None else Change(settings=settings)
    return Change(settings=settings, metadata=metadata)


def append(
    snapshot: Snapshot,
    conversation: str,
    setup: Setup,
    arrivals: Sequence[Arrival],
    stamps: Sequence[Stamp],
    folded_calls: Collection[Call] = (),
) -> Change:
    entries: list[Entry] = []
    events: list[Event] = []
    new_calls: list[Call] = []
    for position, (arrival, stamp) in enumerate(paced(zip(arrivals, stamps, strict=True))):
        maker = None if arrival.message.reasoning is None else setup.maker
        stamp = structs.replace(stamp, format=setup.format, maker=maker)
        entry = Entry(snapshot.length + position, snapshot.revision + 1, stamp, arrival.message, arrival.size)
        new_calls += entry.message.calls
        for result in entry.message.results:
            known = any(answers(result, call) for call in reversed(new_calls)) or find_call(snapshot, result)
            if not known and not any(answers(result, call) for call in folded_calls):
                raise UnknownCall(position, result)
        if arrival.counts:
            entry.counts = arrival.counts
            if previews := preview_on_arrival(entry, result_cap(snapshot, setup), setup):
                entry.stamp = structs.replace(stamp, previews=previews)
                events += [offloaded(conversation, entry, slot) for slot in previews]
        entries.append(entry)
    return Change(entries=entries, events=events)


def offloaded(conversation: str, entry: Entry, slot: int) -> OutputOffloaded:
    tokens = entry.counts.results[slot] if slot >= 0 else entry.counts.own
    return OutputOffloaded(conversation, entry.handle(slot), len(entry.message.slot_text(slot)), tokens)


def find_call(snapshot: Snapshot, result: Result) -> Call | None:
    calls = (call for step in reversed(snapshot.steps) for call in step.calls)
    found = next((call for call in calls if answers(result, call)), None)
    return found or next((call for call in snapshot.deferred if answers(result, call)), None)


def defer(snapshot: Snapshot, call_id: str) -> Change | None:
    call = snapshot.pending_call(call_id)
    if call is None or call.void:
        raise InvalidMessage(f"call_id: {str(call_id)[:80]!r} is not a pending call")
    return None if call in snapshot.deferred else Change(edits=[Defer(call)])


def repin(snapshot: Snapshot, setup: Setup, key: str, pin: Shown | None) -> Change | None:
    pins = snapshot.pins | {key: pin} if pin else {k: v for k, v in snapshot.pins.items() if k != key}
    if pins == snapshot.pins:
        return None
    return Change(rewrite=edited(snapshot, snapshot.steps, setup, pins=pins))


def refitted(snapshot: Snapshot, setup: Setup) -> Snapshot:
    """The view under these settings: a changed prefix is an edit of all that follows it."""
    changed = snapshot.fingerprints != setup.fingerprints and any(
        snapshot.fingerprints.get(part) != fingerprint
        for part, fingerprint in setup.fingerprints.items()
        if part not in _CACHE_ONLY_PARTS
    )
    if not changed and not lacks_reasoning(snapshot.steps, setup):
        return snapshot
    return edited(snapshot, snapshot.steps, setup)
