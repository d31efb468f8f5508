"""Between what is in memory and the shapes of `stored`."""

import zlib
from collections.abc import Mapping, Sequence

import msgspec

from ..model.message import Call, Entry, Shown, Stamp
from ..model.setup import Wire
from ..model.usage import Anchor, Calibration, Meter, Sent, Usage
from ..model.view import Answer, Attempts, Limit, Snapshot, Step, Summary, total_load
from ..ports import Head, Row
from . import stored
from .edits import Attempted, CloseCalls, Defer, Edit, Limited, Metered, Note, Summarised
from .stored import pin, unpin

_encode = msgspec.json.Encoder().encode
_decode_stamp = msgspec.json.Decoder(stored.Stamp).decode
_decode_edits = msgspec.json.Decoder(list[stored.Edit]).decode
_decode_base = msgspec.json.Decoder(stored.Base).decode


def to_row(entry: Entry, usual_format: str) -> Row:
    s = entry.stamp
    previews = {slot: _pair(shown) for slot, shown in s.previews.items()} if s.previews else None
    stamp = stored.Stamp(
        *(s.at, s.after, s.ticket, s.output, s.stale, s.sampled, s.paused, previews),
        format=None if s.format == usual_format else s.format,
        origin=s.origin,
        metadata=s.metadata,
        redacted=s.redacted,
        maker=s.maker,
        void=s.void,
        container=s.container,
    )
    return Row(entry.index, entry.revision, _encode(stamp), entry.message.wire, entry.size)


def stamp_of(row: Row) -> stored.Stamp:
    return _decode_stamp(row.stamp)


def format_of(row: Row, usual_format: str) -> str:
    return (b'"format"' in row.stamp and stamp_of(row).format) or usual_format


def to_entry(row: Row, wire: Wire, usual_format: str) -> Entry:
    s = stamp_of(row)
    stamp = Stamp(
        at=s.at,
        after=s.after,
        ticket=s.ticket,
        output=s.output,
        stale=s.stale,
        sampled=s.sampled,
        paused=s.paused,
        previews={slot: _shown(pair) for slot, pair in s.previews.items()} if s.previews else None,
        origin=s.origin,
        metadata=s.metadata,
        redacted=s.redacted,
        format=s.format or usual_format,
        maker=s.maker,
        void=s.void,
        container=s.container,
    )
    return Entry(row.index, row.revision, stamp, wire.parse(row.message, stamp.format), row.size)


def encode_edits(edits: Sequence[Edit]) -> bytes:
    return _encode([_pin_edit(edit) for edit in edits])


def decode_edits(document: bytes) -> list[Edit]:
    return [_unpin_edit(edit) for edit in _decode_edits(document)]


def encode_base(snapshot: Snapshot, tokenizer: str) -> bytes:
    entries = (entry for step in snapshot.steps for entry in step.all_entries())
    counts = {e.index: (e.counts.own, e.counts.reasoning, e.counts.results) for e in entries}
    pinned = pin(
        stored.Snapshot,
        snapshot,
        steps=[_pin_step(step) for step in snapshot.steps],
        deferred=[pin(stored.Call, call) for call in snapshot.deferred],
        pins={key: _pair(shown) for key, shown in snapshot.pins.items()},
        summary=snapshot.summary and pin(stored.Summary, snapshot.summary),
        superseded=[pin(stored.Summary, summary) for summary in snapshot.superseded],
        limit=snapshot.limit and pin(stored.Limit, snapshot.limit),
        meter=_pin_meter(snapshot.meter),
        attempts=snapshot.attempts and pin(stored.Attempts, snapshot.attempts),
    )
    return zlib.compress(_encode(stored.Base(tokenizer, counts, pinned)), 1)


def decode_base(document: bytes) -> stored.Base:
    return _decode_base(zlib.decompress(document))


def to_snapshot(pinned: stored.Snapshot, head: Head, entries: Mapping[int, Entry]) -> Snapshot:
    """`entries` are those that its steps name, counted."""
    steps = tuple(_unpin_step(step, entries).weighed() for step in pinned.steps)
    return unpin(
        Snapshot,
        pinned,
        key=head.key,
        format=head.format,
        steps=steps,
        load=total_load(steps),
        deferred=tuple(unpin(Call, call) for call in pinned.deferred),
        pins={name: _shown(pair) for name, pair in pinned.pins.items()},
        summary=pinned.summary and unpin(Summary, pinned.summary),
        superseded=tuple(unpin(Summary, summary) for summary in pinned.superseded),
        limit=pinned.limit and unpin(Limit, pinned.limit),
        meter=_unpin_meter(pinned.meter),
        attempts=pinned.attempts and unpin(Attempts, pinned.attempts),
    )


def _pair(shown: Shown) -> stored.Shown:
    return shown.text, shown.tokens


def _shown(pair: stored.Shown) -> Shown:
    return Shown(text=pair[0], tokens=pair[1])


def _pin_step(step: Step) -> stored.Step:
    return stored.Step(
        step.kind,
        step.born,
        tuple([entry.index for entry in step.entries]),
        tuple([_pin_answer(answer) for answer in step.answers]),
        _pair(step.shown) if step.shown else None,
        step.stripped,
        step.flat,
        step.digested,
    )


def _pin_answer(answer: Answer) -> stored.Answer:
    index = answer.entry.index if answer.entry else None
    return answer.call, index, answer.slot, _pair(answer.shown) if answer.shown else None


def _unpin_step(step: stored.Step, entries: Mapping[int, Entry]) -> Step:
    answers = (
        Answer(call=call, entry=None if at is None else entries[at], slot=slot, shown=pair and _shown(pair))
        for call, at, slot, pair in step.answers
    )
    return unpin(
        Step,
        step,
        entries=tuple([entries[index] for index in step.entries]),
        answers=tuple(answers),
        shown=step.shown and _shown(step.shown),
    )


def _pin_meter(meter: Meter) -> stored.Meter:
    anchor = meter.calibration.anchor
    return pin(
        stored.Meter,
        meter,
        calibration=pin(stored.Calibration, meter.calibration, anchor=anchor and pin(stored.Anchor, anchor)),
        last_sent=meter.last_sent and pin(stored.Sent, meter.last_sent),
        last_usage=pin(stored.Usage, meter.last_usage),
        total=pin(stored.Usage, meter.total),
    )


def _unpin_meter(meter: stored.Meter) -> Meter:
    anchor = meter.calibration.anchor
    return unpin(
        Meter,
        meter,
        calibration=unpin(Calibration, meter.calibration, anchor=anchor and unpin(Anchor, anchor)),
        last_sent=meter.last_sent and unpin(Sent, meter.last_sent),
        last_usage=unpin(Usage, meter.last_usage),
        total=unpin(Usage, meter.total),
    )


def _pin_edit(edit: Edit) -> stored.Edit:
    match edit:
        case CloseCalls():
            return stored.Edit("CloseCalls")
        case Note(shown):
            return stored.Edit("Note", shown=_pair(shown))
        case Defer(call):
            return stored.Edit("Defer", call=pin(stored.Call, call))
        case Metered(meter):
            return stored.Edit("Metered", meter=_pin_meter(meter))
        case Summarised(summary):
            return stored.Edit("Summarised", summary=pin(stored.Summary, summary))
        case Attempted(attempts):
            return stored.Edit("Attempted", attempts=pin(stored.Attempts, attempts))
        case Limited(limit):
            return stored.Edit("Limited", limit=pin(stored.Limit, limit))


def _unpin_edit(edit: stored.Edit) -> Edit:
    if edit.shown:
        return Note(_shown(edit.shown))
    if edit.call:
        return Defer(unpin(Call, edit.call))
    if edit.meter:
        return Metered(_unpin_meter(edit.meter))
    if edit.summary:
        return Summarised(unpin(Summary, edit.summary))
    if edit.attempts:
        return Attempted(unpin(Attempts, edit.attempts))
    return Limited(unpin(Limit, edit.limit)) if edit.limit else CloseCalls()
