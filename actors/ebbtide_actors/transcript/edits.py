"""How one write changes a snapshot. The same function serves live writes and loading, so they agree."""

from collections.abc import Sequence
from itertools import chain

from msgspec import Struct, structs

from ..kernel.threads import paced
from ..model.message import Call, Entry, Result, Shown
from ..model.usage import Meter
from ..model.view import Answer, Attempts, Limit, Snapshot, Step, Summary

INTERRUPTED = Shown("[This call was interrupted. Its outcome is unknown; check before repeating it.]", 20)
NOT_RUN = Shown("[This call was not run: it was cut off, refused, or its arguments were not valid JSON.]", 24)
NOT_RUN_YET = Shown("[This call has not run yet. Its result will follow in a later message.]", 20)


class CloseCalls(Struct, frozen=True):
    """Gives every unanswered call a stand-in, because a request is going out."""


class Note(Struct, frozen=True):
    shown: Shown


class Defer(Struct, frozen=True):
    call: Call


class Metered(Struct, frozen=True):
    meter: Meter


class Summarised(Struct, frozen=True):
    summary: Summary


class Attempted(Struct, frozen=True):
    attempts: Attempts


class Limited(Struct, frozen=True):
    limit: Limit


Edit = CloseCalls | Note | Defer | Metered | Summarised | Attempted | Limited


def advance(snapshot: Snapshot, revision: int, entries: Sequence[Entry], edits: Sequence[Edit]) -> Snapshot:
    builder = Builder(snapshot)
    for entry in paced(entries):
        builder.add(entry)
    for edit in edits:
        builder.edit(edit, revision)
    return builder.finish(revision)


def answers(result: Result, call: Call) -> bool:
    if result.call_id == call.id:
        return True
    return result.name == call.name and (not result.call_id or call.anonymous)


def _goes_on(step: Step, entry: Entry) -> bool:
    """Whether `entry` is more of the reply in `step`. A recorded reply is complete unless it paused."""
    if step.kind != "reply" or not entry.message.joins or step.answers or step.shown:
        return False
    last = step.entries[-1].stamp
    return last.paused or last.ticket == entry.stamp.ticket


class Builder:
    """A snapshot being changed. Its work is in proportion to the change."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._steps = list(snapshot.steps)
        self._load = snapshot.load
        self._length = snapshot.length
        self._replied = snapshot.replied
        self._spent_reasoning = snapshot.spent_reasoning
        self._unanswered = snapshot.unanswered
        self._deferred = snapshot.deferred

    def finish(self, revision: int) -> Snapshot:
        return structs.replace(
            self._snapshot,
            revision=revision,
            steps=tuple(self._steps),
            load=self._load,
            length=self._length,
            replied=self._replied,
            spent_reasoning=self._spent_reasoning,
            unanswered=self._unanswered,
            deferred=self._deferred,
        )

    def add(self, entry: Entry) -> None:
        self._length = entry.index + 1
        message = entry.message
        if message.role == "assistant":
            return self._add_reply(entry)
        for slot, result in enumerate(message.results):
            self._add_result(entry, slot, result)
        if message.rest is not None:
            if message.role == "user":
                self._spent_reasoning = self._load.reasoning
            self._insert(len(self._steps), Step(message.role, entry.revision, (entry,)))

    def edit(self, edit: Edit, revision: int) -> None:
        match edit:
            case CloseCalls():
                self._close_calls()
            case Note(shown):
                self._insert(len(self._steps), Step("note", revision, shown=shown))
            case Defer(call):
                self._deferred += (call,)
            case Metered(meter):
                self._snapshot = structs.replace(self._snapshot, meter=meter)
            case Summarised(summary):
                earlier = tuple(filter(None, (*self._snapshot.superseded, self._snapshot.summary)))
                self._snapshot = structs.replace(
                    self._snapshot, summary=summary, superseded=earlier[-2:], attempts=None
                )
            case Attempted(attempts):
                self._snapshot = structs.replace(self._snapshot, attempts=attempts)
            case Limited(limit):
                self._snapshot = structs.replace(self._snapshot, limit=limit)

    def _add_reply(self, entry: Entry) -> None:
        steps, stamp = self._steps, entry.stamp
        position = len(steps)
        if stamp.after is not None:  # what arrived in flight follows the reply
            while position and steps[position - 1].born > stamp.after and steps[position - 1].kind != "reply":
                position -= 1
        self._replied = entry.revision
        self._unanswered += len(entry.message.calls)
        before = steps[position - 1] if position else None
        if before and _goes_on(before, entry):
            self._replace(position - 1, before.changed(entries=(*before.entries, entry)))
        else:
            self._insert(position, Step("reply", entry.revision, (entry,), stripped=stamp.stale))

    def _add_result(self, entry: Entry, slot: int, result: Result) -> None:
        preview = (entry.stamp.previews or {}).get(slot)
        deferred = self._deferred
        if waiting := [call for call in self._deferred if answers(result, call)]:
            answered = next((call for call in waiting if call.id == result.call_id), waiting[0])
            self._deferred = tuple(call for call in self._deferred if call is not answered)
        remaining = self._unanswered
        for position in reversed(range(len(self._steps))):
            if not remaining:
                break
            step = self._steps[position]
            open_calls = step.open_calls
            remaining -= len(open_calls)
            matches = [number for number, call in open_calls if call.id == result.call_id]
            by_name = [] if matches else [number for number, call in open_calls if answers(result, call)]
            if matches := matches or ([] if by_name and self._names_a_call(result, deferred) else by_name):
                self._unanswered -= 1
                answer = Answer(matches[0], entry, slot, preview)
                return self._replace(position, step.changed(answers=(*step.answers, answer)))
        self._insert(len(self._steps), Step("late", entry.revision, (), (Answer(0, entry, slot, preview),)))

    def _names_a_call(self, result: Result, deferred: Sequence[Call]) -> bool:
        """If so, it is no result for another call of the same tool that has no id."""
        calls = chain(deferred, (call for step in reversed(self._steps) for call in step.calls))
        return bool(result.call_id) and any(call.id == result.call_id for call in calls)

    def _close_calls(self) -> None:
        for position in reversed(range(len(self._steps))):
            if not self._unanswered:
                break
            step = self._steps[position]
            stand_ins = tuple(
                Answer(number, None, 0, self._stand_in(call)) for number, call in step.open_calls
            )
            if stand_ins:
                self._unanswered -= len(stand_ins)
                self._replace(position, step.changed(answers=step.answers + stand_ins))

    def _stand_in(self, call: Call) -> Shown:
        return NOT_RUN if call.void else NOT_RUN_YET if call in self._deferred else INTERRUPTED

    def _insert(self, position: int, step: Step) -> None:
        step = step.weighed()
        self._steps.insert(position, step)
        self._load = self._load.plus(step.load)

    def _replace(self, position: int, step: Step) -> None:
        self._load = self._load.plus(step.load).plus(self._steps[position].load, -1)
        self._steps[position] = step
