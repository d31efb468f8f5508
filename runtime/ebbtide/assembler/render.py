"""Turns a view into wire messages, redoing only the steps that changed since the last request."""

import re
from collections.abc import Sequence

from msgspec import Struct, structs

from ebbtide_actors.model.message import Call, Entry, Json
from ebbtide_actors.model.tags import AS_TEXT_HEADING, LATE_HEADING, quote
from ebbtide_actors.model.view import Answer, Snapshot, Step, opening_length, pin_text

from ..formats.base import Answered, Format, Replayed, Server
from ..formats.payload import Messages, Spare
from . import mend
from .convert import Converter
from .turns import Mark, Turns


class Target(Struct, frozen=True):
    """All that a rendering depends on, beside the view."""

    format: Format
    server: Server
    name: str = ""  # of the server and model, under which a view keeps their lessons
    resources: str = ""
    system: str = ""  # for a server that has no role for it
    stated: Json = {}  # the caller's own rules, which no lesson overrides

    def taught(self, snapshot: Snapshot) -> Server:
        lesson = snapshot.lessons.get(self.name)
        return (
            structs.replace(self.server, demands=self.server.demands.but(lesson | self.stated))
            if lesson
            else self.server
        )


class Rendering:
    """One conversation's messages, for one target."""

    def __init__(self, target: Target) -> None:
        self.target, self._format = target, target.format
        self.spare: Spare = []
        self.revision = 0  # of the latest view that was rendered
        self._restart(Snapshot())
        self._basis: object = None

    def _basis_of(self, snapshot: Snapshot) -> object:
        # A lesson starts a generation, so within one the demands in hand are still right.
        pictures = snapshot.load.media and mend.pictures_of(snapshot, self.server.demands)
        usual = self._usual_pictures
        return snapshot.key, snapshot.generation, opening_length(snapshot.steps), pictures or usual

    def _restart(self, snapshot: Snapshot) -> None:
        self.server = self.target.taught(snapshot)
        demands, format = self.server.demands, self._format
        self._usual_pictures = mend.pictures_of(Snapshot(), demands)
        self._basis = self._basis_of(snapshot)
        self._converter = Converter(format, mend.pictures_of(snapshot, demands))
        self._is_valid_id = re.compile(
            f"(?=(?:{format.call_id_pattern})$)(?:{demands.call_id_pattern})"
        ).fullmatch
        self._cited_from = snapshot.edited if snapshot.compactions else 0
        self._steps: Sequence[Step] = ()
        self._turns = Turns(format, demands.alternating_roles)
        self._ids: dict[str, None] = {}
        self._waiting: list[Entry] = []  # system messages that have no legal place yet
        # Where rendering can resume: steps done, with the messages and call ids that they made.
        self._marks: list[tuple[int, Mark, int]] = []
        self.opening = 0
        self.hoisted: list[str] = []  # opening system messages, where they join the system prompt

    def work_for(self, snapshot: Snapshot) -> int:
        """About how many steps `render` would have to do."""
        steps = snapshot.steps
        return len(steps) - self._shared(steps) if self._holds_for(snapshot) else len(steps)

    def _holds_for(self, snapshot: Snapshot) -> bool:
        return self._basis == self._basis_of(snapshot)

    def _shared(self, steps: Sequence[Step]) -> int:
        shared = min(len(steps), len(self._steps))
        while shared and steps[shared - 1] is not self._steps[shared - 1]:
            shared -= 1
        return shared

    def render(self, snapshot: Snapshot) -> Messages:
        steps = snapshot.steps
        shared = self._shared(steps)
        while self._marks and self._marks[-1][0] > shared:
            self._marks.pop()
        if not self._marks or not self._holds_for(snapshot):
            self._restart(snapshot)
            self._open(snapshot)
        done, mark, ids = self._marks[-1]
        self._turns.resume(mark)
        while len(self._ids) > ids:
            self._ids.popitem()
        self._steps, self._waiting, self.revision = steps, [], snapshot.revision
        for position in range(done, len(steps)):
            self._add_step(steps[position], steps[position - 1] if position else None)
            is_half = position + 1 < len(steps) and _shares(steps[position], steps[position + 1])
            if not (self._waiting or self._turns.open_uses or is_half):
                self._mark(position + 1)
        self._place_waiting()
        return self._turns.messages.copy()

    def _mark(self, done: int) -> None:
        self._marks.append((done, self._turns.mark(), len(self._ids)))

    def _open(self, snapshot: Snapshot) -> None:
        format, demands, turns, done = self._format, self.server.demands, self._turns, 0
        hoists = format.user_first or demands.one_system_message or not demands.system_role
        for step in snapshot.steps[: opening_length(snapshot.steps)]:
            entry = step.entries[0]
            is_own, text = (
                entry.stamp.format == format.name,
                step.shown.text if step.shown else entry.message.text,
            )
            if is_own and hoists and (entry.message.lasting or (entry.message.other and not text)):
                break
            if hoists:
                self.hoisted += [text] * bool(text)
            elif is_own and not step.shown:
                turns.add("system", entry.message.wire)
            elif text:
                turns.add("system", format.text_message("system", text))
            done += 1
        if not demands.system_role:
            for text in filter(None, (self.target.system, *self.hoisted)):
                turns.say(quote("system", text))
        if self.target.resources:
            turns.say(self.target.resources)
        self.opening = len(turns.messages)
        for key, pin in snapshot.pins.items():
            turns.say(pin_text(key, pin.text))
        self._mark(done)

    def _add_step(self, step: Step, before: Step | None) -> None:
        format, turns = self._format, self._turns
        if step.kind == "reply":
            self._add_reply(step)
        elif step.kind == "late":
            turns.say(f"{LATE_HEADING}\n{_result_text(step.answers[0])}")
        elif step.shown:
            turns.say(step.shown.text)
        elif step.kind == "system":
            self._add_system(step.entries[0])
        elif self._converter.must_convert(entry := step.entries[0]):
            turns.user(format.show(self._converter.user(entry)))
        elif rest := entry.message.rest:
            turns.user(format.show(rest), bool(before and _shares(before, step)))

    def _add_system(self, entry: Entry) -> None:
        demands, is_own = self.server.demands, entry.stamp.format == self._format.name
        is_item = is_own and "role" not in entry.message.wire  # no message at all, such as an approval
        if not is_item and (demands.one_system_message or not demands.system_role):
            self._quote_system(entry)
        elif not self._format.user_first:
            if message := entry.message.wire if is_own else self._converted_system(entry):
                self._turns.add("system", message)
        elif self.server.traits.system_messages and self._format.marks_blocks:
            self._waiting.append(entry)
        else:
            self._quote_system(entry)

    def _converted_system(self, entry: Entry) -> Json | None:
        return self._format.text_message("system", text) if (text := self._converter.text([entry])) else None

    def _quote_system(self, entry: Entry) -> None:
        if text := self._converter.text([entry]):
            self._turns.say(quote("system", text))

    def _place_waiting(self) -> None:
        """A system message may stand only after a user message, before a reply or the end."""
        waiting, self._waiting = self._waiting, []
        is_legal = self._turns.last in ("user", "results")
        for entry in waiting:
            is_own = entry.stamp.format == self._format.name
            if not is_legal:
                self._quote_system(entry)
            elif (
                message := self._format.show(entry.message.wire) if is_own else self._converted_system(entry)
            ):
                self._turns.abandon_uses()
                self._turns.add("system", message)

    def _add_reply(self, step: Step) -> None:
        format, server, turns, entries = self._format, self.server, self._turns, step.entries
        afresh = self._must_rewrite(entries)
        calls = [mend.mended(call, self._unique(call), server.tools, afresh) for call in step.calls]
        attached: list[Json] = []
        answers = [self._answered(answer, calls[answer.call], afresh, attached) for answer in step.answers]
        if step.flat or len(calls) > server.demands.max_calls or not all(map(format.can_show, answers)):
            return turns.say(_as_text(step))
        if step.shown:
            reply = [format.text_message("assistant", step.shown.text)]
        else:
            messages = [entry.message for entry in entries]
            if afresh:
                messages = list(map(format.parse, self._converter.reply(entries, calls)))
                calls = [call for message in messages for call in message.calls]
            readable = server.demands.takes_reasoning and step.is_from(format.name, server.traits.maker)
            stripped = not afresh and (step.stripped or not readable)
            replayed = Replayed(messages, calls, stripped, step.born < self._cited_from)
            reply = format.show_reply(replayed, server) if messages else []
        if not reply:
            return
        self._place_waiting()
        turns.reply(reply, () if afresh or step.shown else messages)
        if answers:
            turns.add("results", *format.show_results(answers, server))
        for message in self._converter.attachments(attached):
            turns.user(message)

    def _must_rewrite(self, reply: Sequence[Entry]) -> bool:
        for entry in reply:
            if entry.stamp.format != self._format.name:
                return True
            if entry.message.other and self._turns.last != "none" and self._format.must_lead(entry.message):
                return True
        # To a chat template, each text of a reply in several items would be a turn of its own.
        return self.server.demands.alternating_roles and sum(bool(entry.message.text) for entry in reply) > 1

    def _answered(self, answer: Answer, call: Call, afresh: bool, attached: list[Json]) -> Answered:
        entry, text = answer.entry, answer.shown.text if answer.shown else None
        block = answer.result.block if answer.result else None
        if entry and (afresh or self._converter.must_convert(entry)):
            if text is None and self._format.can_show(Answered(answer.call, call, call.id, None, "")):
                block, after = self._converter.result(entry, answer.slot, call)
                attached += after
            else:
                block, text = None, answer.text
        return Answered(answer.call, call, call.id, block, text)

    def _unique(self, call: Call) -> str:
        id = mend.usable_id(call, self._ids, len(self._ids), self._is_valid_id)
        self._ids[id] = None
        return id


def _shares(reply: Step, following: Step) -> bool:
    """Whether one message held both results of `reply` and the user's words that follow."""
    if reply.kind != "reply" or following.kind != "user" or not following.entries[0].message.results:
        return False
    return any(answer.entry is following.entries[0] for answer in reply.answers)


def _result_text(answer: Answer, call_id: str = "") -> str:
    result = answer.result
    hidden = len(result.media) if result and not answer.shown else 0
    attached = f"\n[{hidden} attachment(s) not shown]" if hidden else ""
    outcome = {"outcome": "error" if result.is_error else "", "name": result.name} if result else {}
    return quote(
        "tool-result", answer.text + attached, call=call_id or (result.call_id if result else ""), **outcome
    )


def _as_text(step: Step) -> str:
    calls = step.calls
    said = step.shown.text if step.shown else "\n".join(filter(None, (e.message.text for e in step.entries)))
    lines = [AS_TEXT_HEADING, *([quote("assistant", said)] if said else [])]
    if not step.shown:
        lines += [quote("tool-call", call.arguments, name=call.name, call=call.id) for call in calls]
    return "\n".join((*lines, *(_result_text(answer, calls[answer.call].id) for answer in step.answers)))
