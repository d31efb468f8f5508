"""The view as it would be had the log stopped earlier."""

from collections.abc import Iterator

from msgspec import structs

from ..ports import Reading, Setup
from ..reasoning import after_edit
from ..view import Snapshot, Step
from .edits import Builder
from .records import count_entries, to_entry


def rewound(reading: Reading, snapshot: Snapshot, setup: Setup, length: int) -> Snapshot:
    if not 0 <= length <= snapshot.length:
        raise ValueError(f"length must be between 0 and {snapshot.length}, not {length}")
    summary = snapshot.summary if snapshot.summary and snapshot.summary.upto <= length else None
    meter = snapshot.meter
    if not length:
        meter = structs.replace(meter, calibration=structs.replace(meter.calibration, anchor=None))
    start = structs.replace(snapshot, epoch=snapshot.epoch + 1, length=length, summary=summary, meter=meter)
    if length >= max(snapshot.folded, snapshot.narrated):
        result = start.with_steps(_without_later(snapshot, length) if length else ())
    else:  # the checkpoint tells of messages that are going
        result = _rebuilt(reading, start, setup)
    calls = {call for step in result.steps for call in step.calls}
    gone = {call for step in snapshot.steps for call in step.calls} - calls
    return structs.replace(
        result, deferred=tuple(call for call in snapshot.deferred if length and call not in gone)
    )


def _without_later(snapshot: Snapshot, length: int) -> Iterator[Step]:
    kept = [e.revision for step in snapshot.steps for e in step.all_entries() if e.index < length]
    last_revision = max(kept, default=0)
    for step in snapshot.steps:
        entries = tuple(entry for entry in step.entries if entry.index < length)
        answers = tuple(a for a in step.answers if a.entry is None or a.entry.index < length)
        if step.kind == "note":
            if step.born <= last_revision:
                yield step
        elif (entries, answers) == (step.entries, step.answers):
            yield step
        elif entries:
            real = tuple(answer for answer in answers if answer.entry)
            yield step.changed(
                entries=entries, answers=real, shown=step.shown if entries == step.entries else None
            )


def _rebuilt(reading: Reading, snapshot: Snapshot, setup: Setup) -> Snapshot:
    entries = [to_entry(row, setup.wire) for row in reading.rows(snapshot.key, 0, snapshot.length)]
    count_entries(entries, setup.wire)
    builder = Builder(snapshot.with_steps((), digest=b"", folded=0, narrated=0, compacted_to=0))
    for entry in entries:
        builder.add(entry)
    rebuilt = builder.finish(snapshot.revision)
    return rebuilt.with_steps(after_edit(rebuilt.steps, setup))
