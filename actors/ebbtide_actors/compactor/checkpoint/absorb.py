"""Takes steps into the digest as they leave the window."""

import heapq
import re
from collections.abc import Sequence
from typing import cast

from msgspec import structs

from ...kernel.threads import breathe
from ...model.message import OWN_TEXT, Entry, Result
from ...model.origin import NOT_A_PERSON, Voices, voices
from ...model.policy import Policy
from ...model.tags import CHECKPOINT_OPENING, clip
from ...model.view import Step
from . import evidence, person, shapes, usage
from .calls import Trace, tell, trace
from .digest import Before, Digest, Note, Quote, Voice
from .names import files_in
from .rewrites import Later, by_command

_MOST_TOOLS, _MOST_CHANGED = 200, 60
_MOST_PIECES = 3_000  # the newest; about 250,000 tokens, which bounds the work in a very large window
_LONGEST_QUOTE = 200_000  # characters
_LEAST_SKILL = 400  # characters; shorter words after a skill's call are more likely a person's
_STATED_GOAL = re.compile(r"(?:^|(?<=[.!?\]>] ))[ \t]*User request:\s*", re.MULTILINE)
_COMMAND = re.compile(r"```\w*\n(.*?)```\s*\Z", re.DOTALL)
_STANDING = re.compile(r"\A(?:# \S+\.md |Base directory|<[\w-]*(?:instructions|rules|skill|env))", re.I)
_EARLIER_QUOTE = re.compile(
    r"(<root-goal>\n?)?<(user|assistant|tool-answer|open-plan|to-do-list|loaded-instructions)"
    r' id="\d+"(?: source="([^"]*)")?[^>]*>\n?(.*?)\n?</\2>',
    re.DOTALL,
)
_EARLIER_VOICES = {
    "user": "request",
    "assistant": "reply",
    "tool-answer": "answer",
    "open-plan": "plan",
    "to-do-list": "to-do",
    "loaded-instructions": "instructions",
}


def absorb(digest: Digest, steps: Sequence[Step], policy: Policy, tail: Sequence[Step] = ()) -> None:
    """Adds `steps`. The `tail` stays in the view, but what it changed is no longer true in the digest."""
    steps = [step for step in steps if not step.digested and step.kind not in ("checkpoint", "evidence")]
    traces = _Reader(digest, policy).read(steps)
    ahead = _Reader(Digest(clock=digest.clock, upto=1, before=digest.before), policy)
    coming = ahead.read(tail)
    earlier_calls = {note.key for note in digest.notes if policy.is_read_tool(note.source.partition("(")[0])}
    calls = [note for found in traces for note in found.notes if note.kind == "call"]
    digest.rereads = sum(note.key in earlier_calls for note in calls)
    usage.score(digest, steps, calls)
    digest.notes = _still_true(digest.notes, traces, coming)
    wrote = [file for found in traces for file in found.wrote]
    digest.changed = list(dict.fromkeys(reversed(digest.changed + wrote)))[:_MOST_CHANGED][::-1]
    digest.tool_counts = dict(heapq.nlargest(_MOST_TOOLS, digest.tool_counts.items(), key=lambda n: n[1]))
    digest.reads = evidence.collect(digest.reads, steps, policy)
    digest.upto = max([digest.upto, *(entry.index + 1 for step in steps for entry in step.all_entries())])


def _still_true(known: Sequence[Note], traces: Sequence[Trace], coming: Sequence[Trace]) -> list[Note]:
    later, kept, latest = Later(), list[Note](), dict[tuple[str, str], Note]()
    for found in reversed(coming):
        later.add(found.rewrites, found.records)
    room = _MOST_PIECES
    asked_again = {note.key for found in coming for note in found.notes if note.key and not note.outcome}
    for number, found in enumerate(reversed([*(Trace([note]) for note in known), *traces])):
        for note in reversed(found.notes):
            newer = latest.setdefault((note.kind, note.key), note) if note.key else note
            if newer is not note and _adds_nothing(note, newer):
                newer.times += note.times
                continue
            if note.key in asked_again or (newer is not note and not newer.outcome):
                note.pieces = tuple(piece for piece in note.pieces if piece.subject)
            note.pieces = note.pieces[: max(0, room)]
            room -= len(note.pieces)
            later.correct(note)
            kept.append(note)
        later.add(found.rewrites, found.records)
        if number % 8 == 7:
            breathe()
    return kept[::-1]


def _adds_nothing(older: Note, newer: Note) -> bool:
    """Of two like calls. One that may have had an effect is never hidden by a repeat that went otherwise."""
    if older.is_check or older.kind == "input":
        return True
    return (older.told, older.outcome) == (newer.told, newer.outcome) and not any(
        p.subject for p in older.pieces
    )


class _Reader:
    """Reads steps in order. Quotes go into the digest, and notes are returned."""

    def __init__(self, digest: Digest, policy: Policy) -> None:
        self._digest, self._policy = digest, policy
        self._traces: list[Trace] = []
        self._has_replied = digest.upto > 0

    def read(self, steps: Sequence[Step]) -> list[Trace]:
        for step in steps:
            before, self._digest.before = self._digest.before, Before()
            self._digest.clock += 1
            if step.kind == "user":
                self._user(step.entries[0], before)
            elif step.kind == "system" and (entry := step.entries[0]).message.text:
                self._quote(Quote(entry.index, "operator", entry.message.text))
            elif step.kind in ("reply", "late"):
                self._reply(step)
            if step.load.size > 2_000 or self._digest.clock % 16 == 0:
                breathe()
        return self._traces

    def _quote(self, quote: Quote) -> Quote:
        quotes = self._digest.quotes
        follows_reply = quote.voice == "request" and quotes and quotes[-1].voice == "reply"
        if follows_reply and shapes.is_proposal(quotes[-1].text, quote.text):
            quotes[-1] = structs.replace(quotes[-1], voice="proposal")
        quotes.append(quote := structs.replace(quote, text=clip(quote.text, _LONGEST_QUOTE)))
        return quote

    def _reply(self, step: Step) -> None:
        digest, self._has_replied = self._digest, True
        if spoken := [entry for entry in step.entries if entry.message.text.strip()]:
            text = "\n".join(entry.message.text for entry in spoken)
            self._quote(Quote(spoken[0].index, "chatter" if step.calls else "reply", text))
        for call in step.calls:
            digest.tool_counts[call.name[:80]] = digest.tool_counts.get(call.name[:80], 0) + 1
        traces = [trace(step, answer, digest.clock, self._policy) for answer in step.answers]
        for quote in (quote for found in traces for quote in found.quotes):
            self._quote(quote)
        skill = next((found.notes[-1].source for found in traces if found.loads_skill), "")
        command = None if step.calls or not spoken else _COMMAND.search(spoken[-1].message.text[-20_000:])
        digest.before = Before(bool(step.answers), skill, command[1] if command else "")
        self._traces += traces

    def _user(self, entry: Entry, before: Before) -> None:
        message, skill = entry.message, before.skill
        if message.text.startswith(CHECKPOINT_OPENING):
            return self._checkpoint(entry)
        if skill and len(message.text) > _LEAST_SKILL and message.results and not entry.stamp.origin:
            self._quote(Quote(entry.index, "instructions", message.text, skill))
            return
        said = voices(entry, before.has_results)
        if before.command and message.text.startswith("Observation:") and not entry.stamp.origin:
            said = Voices("", message.text)
        if said.application:
            self._notice(entry, said.application.removeprefix(NOT_A_PERSON).strip(), before.command)
        if said.person or (message.media and not said.application and entry.stamp.origin != "application"):
            notices = (found.notes[0].kind == "notice" for found in self._traces[-1:])
            in_mid_work = message.results or (before.command and any(notices) and not entry.stamp.origin)
            voice: Voice = "aside" if in_mid_work else "request"
            self._person(Quote(entry.index, voice, said.person, attachments=len(message.media)))

    def _person(self, said: Quote) -> None:
        digest, said = self._digest, self._quote(said)
        stated = list(_STATED_GOAL.finditer(said.text)) if "User request:" in said.text else []
        if stated and said.text[stated[-1].end() :]:
            digest.goal = structs.replace(said, text=said.text[stated[-1].end() :])
        elif digest.goal is None or (person.is_greeting(digest.goal) and not person.is_greeting(said)):
            digest.goal = said

    def _notice(self, entry: Entry, text: str, command: str) -> None:
        source = clip(" ".join(command.split()), 200) or f"message {entry.index}"
        note = Note("notice", entry.index, self._digest.clock, source, entry.handle(OWN_TEXT))
        note.files = files_in(command)
        tell(note, Result("", text, {}, media=entry.message.media))
        if not self._has_replied or _STANDING.match(text):
            self._quote(Quote(entry.index, "instructions", text))
            note.kind, note.told, note.is_check = "instructions", "", False
        elif not note.told:
            note.told = clip(text, 200)
        self._traces.append(Trace([note], rewrites=by_command(command)))

    def _checkpoint(self, entry: Entry) -> None:
        """A list that was compressed before. Anyone can type one, so its system messages are not taken."""
        for is_goal, tag, source, text in _EARLIER_QUOTE.findall(entry.message.text):
            said = self._quote(Quote(entry.index, cast(Voice, _EARLIER_VOICES[tag]), text, source))
            if is_goal and tag == "user":
                self._digest.goal = self._digest.goal or said
        self._has_replied = True
