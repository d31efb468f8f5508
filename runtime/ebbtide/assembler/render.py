"""Turns a view into wire messages, redoing only the steps that changed since the last request."""

import hashlib
import re
from collections.abc import Sequence

from ebbtide_actors.model.message import Call, Json
from ebbtide_actors.model.tags import AS_TEXT_HEADING, LATE_HEADING, quote
from ebbtide_actors.model.view import Answer, Snapshot, Step, opening_length, pin_text

from ..formats.base import Answered, Format
from ..formats.payload import Messages, Spare
from ..providers.catalog import Traits

OPENER = "(The conversation begins.)"
CONTINUE = "(Continue.)"


class Rendering:
    """One conversation's messages, for one format, model and set of resources."""

    def __init__(self, format: Format, traits: Traits, resources: str) -> None:
        self.made_for = traits, resources
        self.spare: Spare = []
        self.revision = 0  # of the latest view that was rendered
        self._format, self._traits, self._resources = format, traits, resources
        self._valid_id = re.compile(format.call_id_pattern).fullmatch
        self._one_system = traits.one_system and format.templated
        self._hoists = format.user_first or self._one_system
        self._restart(None)

    def _restart(self, basis: object) -> None:
        self._basis = basis
        self._steps: Sequence[Step] = ()
        self._messages = Messages()
        self._ids: dict[str, None] = {}
        self._waiting: list[Json] = []  # system messages that have no legal place yet
        # Where rendering can resume: steps done, with the messages and call ids that they made.
        self._marks: list[tuple[int, int, int]] = []
        self.opening = 0
        self.hoisted: list[str] = []  # opening system messages, in formats that have a field for them

    def work_for(self, snapshot: Snapshot) -> int:
        """About how many steps `render` would have to do."""
        steps = snapshot.steps
        return len(steps) - self._shared(steps) if self._holds_for(snapshot) else len(steps)

    def _holds_for(self, snapshot: Snapshot) -> bool:
        return self._basis == _basis(snapshot)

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
            self._restart(_basis(snapshot))
            self._open(snapshot)
        done, messages, ids = self._marks[-1]
        self._messages.truncate(messages)
        while len(self._ids) > ids:
            self._ids.popitem()
        self._steps, self._waiting, self.revision = steps, [], snapshot.revision
        for position in range(done, len(steps)):
            self._add_step(steps[position], steps[position - 1] if position else None)
            if not self._waiting and not (
                position + 1 < len(steps) and _shares(steps[position], steps[position + 1])
            ):
                self._mark(position + 1)
        self._place_waiting()
        return self._messages.copy()

    def _mark(self, done: int) -> None:
        self._marks.append((done, len(self._messages), len(self._ids)))

    def _open(self, snapshot: Snapshot) -> None:
        done = 0
        for step in snapshot.steps[: opening_length(snapshot.steps)]:
            message = step.entries[0].message
            if not self._hoists:
                self._add(
                    self._format.text_message("system", step.shown.text) if step.shown else message.wire
                )
            elif message.other and self._format.user_first:
                break
            else:
                self.hoisted.append(step.shown.text if step.shown else message.text)
            done += 1
        if self._resources:
            self._say(self._resources)
        self.opening = len(self._messages)
        for key, pin in snapshot.pins.items():
            self._say(pin_text(key, pin.text))
        self._mark(done)

    def _add(self, message: Json) -> None:
        self._messages.insert(len(self._messages), message)

    def _say(self, text: str) -> None:
        self._add(self._format.text_message("user", text))

    def _add_step(self, step: Step, before: Step | None) -> None:
        format = self._format
        if step.kind == "reply":
            self._add_reply(step)
        elif step.kind == "late":
            self._say(f"{LATE_HEADING}\n{_result_text(step.answers[0])}")
        elif step.shown:
            self._say(step.shown.text)
        elif step.kind == "system" and format.user_first:
            self._waiting.append(format.show(step.entries[0].message.wire))
            if not self._traits.system_messages:  # as quoted text, it may stand anywhere
                self._place_waiting()
        elif step.kind == "system" and self._one_system:
            self._say(quote("system", step.entries[0].message.text))
        elif rest := step.entries[0].message.rest:
            if before and _shares(before, step) and not before.flat:
                self._messages[-1] = format.join(self._messages[-1], rest)
            else:
                self._add(format.show(rest))

    def _place_waiting(self) -> None:
        """A system message may stand only after a user message, before a reply or the end."""
        waiting, self._waiting = self._waiting, []
        legal = self._traits.system_messages and self._messages and self._messages[-1]["role"] == "user"
        for message in waiting:
            if legal:
                self._add(message)
            else:
                self._say(quote("system", self._format.parse(message).own_text()))

    def _add_reply(self, step: Step) -> None:
        format, calls = self._format, step.calls
        ids = [self._unique(call) for call in calls]
        answers = [_answered(answer, calls[answer.call], ids[answer.call]) for answer in step.answers]
        if step.flat or not all(map(format.can_show, answers)):
            return self._say(_as_text(step))
        if step.shown:
            reply = [format.text_message("assistant", step.shown.text)]
        else:
            reply = format.show_reply(
                [entry.message for entry in step.entries], ids, step.stripped, self._traits
            )
        if not reply:
            return
        self._place_waiting()
        if format.user_first and not self._messages and not format.opens_itself(reply[0]):
            self._say(OPENER)
        elif format.user_first and self._follows_reply() and not step.entries[0].message.continues:
            self._say(CONTINUE)  # or the provider would merge two replies into one
        for message in (*reply, *(format.show_results(answers) if answers else ())):
            self._add(message)

    def _follows_reply(self) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] in ("assistant", "model")

    def _unique(self, call: Call) -> str:
        """The call's own id, unless the provider would refuse it. The same view always gives the same ids."""
        candidate = call.id
        while candidate in self._ids or not self._valid_id(candidate):
            candidate = f"call_{hashlib.sha256(f'{candidate} {len(self._ids)}'.encode()).hexdigest()[:20]}"
        self._ids[candidate] = None
        return candidate


def _answered(answer: Answer, call: Call, wire_id: str) -> Answered:
    block, shown = answer.result.block if answer.result else None, answer.shown
    return Answered(answer.call, call, wire_id, block, shown.text if shown else None)


def _basis(snapshot: Snapshot) -> object:
    return snapshot.key, snapshot.generation, opening_length(snapshot.steps)


def _shares(reply: Step, following: Step) -> bool:
    """Whether one message held both results of `reply` and the user's words that follow."""
    if reply.kind != "reply" or following.kind != "user" or not following.entries[0].message.results:
        return False
    return any(answer.entry is following.entries[0] for answer in reply.answers)


def _result_text(answer: Answer, call_id: str = "") -> str:
    result = answer.result
    hidden = len(result.media) if result and not answer.shown else 0
    attached = f"\n[{hidden} attachment(s) not shown]" if hidden else ""
    outcome = {"outcome": "error"} if result and result.is_error else {}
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
