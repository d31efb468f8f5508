"""The view as it would be had the log stopped earlier."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from ..model.errors import Conflict
from ..model.message import Call
from ..model.metadata import shown
from ..model.reasoning import edited
from ..model.setup import Setup
from ..model.usage import Meter
from ..model.view import Snapshot, Step
from ..ports import Reading, Store
from .codec import encode_base, to_entry
from .commands import Fork
from .edits import NOT_RUN_YET, Builder, CloseCalls, answers
from .records import count_entries


def fork(store: Store, source: Snapshot, command: Fork) -> None:
    setup, length = command.session.setup, command.length
    if command.epoch is not None and not (source.key and source.keeps(length or 0, command.epoch)):
        raise Conflict("the conversation was rewound or deleted while it was being forked")
    copy = source if length in (None, source.length) else rewound(store, source, setup, length or 0)
    copy = structs.replace(copy, meter=Meter(copy.meter.calibration))  # the spend stays with the source
    base, metadata = encode_base(copy, setup.tokenizer), shown(source.metadata) | command.own_metadata
    store.fork(source.key, source.revision, command.new_name, copy.length, base, setup.settings, metadata)


def rewound(store: Store, snapshot: Snapshot, setup: Setup, length: int, asks_anew: bool = False) -> Snapshot:
    """`asks_anew` where the same write will add a user's message."""
    if not isinstance(length, int) or not 0 <= length <= snapshot.length:
        raise ValueError(f"length must be a whole number from 0 to {snapshot.length}, not {length!r}")
    told = [item for item in (*snapshot.superseded, snapshot.summary) if item and item.upto <= length]
    summary = told.pop() if told else None
    meter, limit = snapshot.meter, snapshot.limit
    if not length:
        limit = structs.replace(limit, tokens=None) if limit else None
        meter = structs.replace(meter, calibration=structs.replace(meter.calibration, anchor=None))
    start = structs.replace(snapshot.cut_at(length), length=length, meter=meter, limit=limit)
    start = structs.replace(start, summary=summary, superseded=tuple(told), lessons={})
    if not length:
        return start.with_steps((), digest=b"", folded=0, narrated=0, compacted_to=0, deferred=())
    start = structs.replace(start, deferred=(*snapshot.deferred, *_deferred_again(snapshot, length)))
    steps = tuple(_without_later(snapshot, length))
    tells_too_much = length < max(snapshot.folded, snapshot.narrated)
    # A checkpoint leaves out the current request for as long as a user message follows it.
    lacks_request = snapshot.folded and _holds_request(snapshot.steps) and not _holds_request(steps)
    if tells_too_much or (lacks_request and not asks_anew):
        result = store.read(lambda reading: _rebuilt(reading, start, setup))
        gone = set(start.deferred) - _calls(result.steps)
    else:
        result = start.with_steps(steps)
        gone = _calls(snapshot.steps) - _calls(steps)
    return structs.replace(result, deferred=tuple(call for call in start.deferred if call not in gone))


def _calls(steps: Iterable[Step]) -> set[Call]:
    return {call for step in steps for call in step.calls}


def _holds_request(steps: Iterable[Step]) -> bool:
    return any(step.is_request and not step.digested for step in steps)


def _deferred_again(snapshot: Snapshot, length: int) -> Iterator[Call]:
    """Calls shown as not run yet, whose results are all going."""
    late = [a for step in snapshot.steps if step.kind == "late" for a in step.answers]
    for step in snapshot.steps:
        for call in (step.calls[a.call] for a in step.answers if a.shown == NOT_RUN_YET):
            indices = [a.entry.index for a in late if a.entry and a.result and answers(a.result, call)]
            if indices and min(indices) >= length and call not in snapshot.deferred:
                yield call


def _without_later(snapshot: Snapshot, length: int) -> Iterator[Step]:
    kept = [e.revision for step in snapshot.steps for e in step.all_entries() if e.index < length]
    last_revision = max(kept, default=0)
    for step in snapshot.steps:
        entries = tuple(entry for entry in step.entries if entry.index < length)
        answered = tuple(a for a in step.answers if a.entry is None or a.entry.index < length)
        if step.kind == "note":
            if step.born <= last_revision:
                yield step
        elif (entries, answered) == (step.entries, step.answers):
            yield step
        elif entries:
            real = tuple(answer for answer in answered if answer.entry)
            yield step.changed(
                entries=entries, answers=real, shown=step.shown if entries == step.entries else None
            )


def _rebuilt(reading: Reading, snapshot: Snapshot, setup: Setup) -> Snapshot:
    entries = [
        to_entry(row, setup.wire, snapshot.format) for row in reading.rows(snapshot.key, 0, snapshot.length)
    ]
    count_entries(entries, setup.wire)
    builder = Builder(snapshot.with_steps((), digest=b"", folded=0, narrated=0, compacted_to=0))
    revision = 0
    for entry in entries:
        if entry.stamp.after is not None and entry.revision != revision:  # its request closed the open calls
            builder.edit(CloseCalls(), entry.revision)
        builder.add(entry)
        revision = entry.revision
    rebuilt = builder.finish(snapshot.revision)
    return edited(rebuilt, rebuilt.steps, setup)
