"""The view: what the model sees, as a run of steps.

A step is the unit that compaction moves. A reply and the results of its calls are one step, so no cut
can part them. Steps and snapshots are immutable; an unchanged step is the same object in the next snapshot.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, Literal

from msgspec import Struct, structs

from .message import Call, Entry, Json, Result, Shown
from .metadata import Metadata
from .origin import voices
from .usage import Meter

# "late" is a result whose call is no longer open. The last three are text of ours.
Kind = Literal["system", "user", "reply", "late", "note", "checkpoint", "evidence"]

FRAMING = 4  # tokens that a provider puts round a message or a result
_BYTES_PER_STEP, _BYTES_PER_VIEW = 4_000, 20_000
_CUTS_KEPT = 64
_LABEL = 30  # tokens of the tag round a call or result that is shown as text


class Load(Struct, frozen=True, gc=False):
    """What something takes of each limit. `held` is its bytes in this process."""

    tokens: int = 0
    reasoning: int = 0  # part of `tokens`
    size: int = 0
    media: int = 0
    held: int = 0

    def plus(self, other: "Load", sign: int = 1) -> "Load":
        return Load(
            self.tokens + sign * other.tokens,
            self.reasoning + sign * other.reasoning,
            self.size + sign * other.size,
            self.media + sign * other.media,
            self.held + sign * other.held,
        )


class Answer(Struct, frozen=True, gc=False):
    """What stands in the view for one call: its result, a preview of that, or a stand-in."""

    call: int  # position among the step's calls
    entry: Entry | None
    slot: int = 0
    shown: Shown | None = None

    @property
    def result(self) -> Result | None:
        return self.entry.message.results[self.slot] if self.entry else None

    @property
    def text(self) -> str:
        return self.shown.text if self.shown else self.result.text if self.result else ""

    @property
    def load(self) -> Load:
        if self.shown:
            return Load(self.shown.tokens + FRAMING, 0, len(self.shown.text))
        assert self.entry
        result = self.entry.message.results[self.slot]
        size = len(result.text) + sum(len(media.data) for media in result.media)
        return Load(self.entry.counts.results[self.slot] + FRAMING, 0, size, len(result.media))


class Step(Struct, frozen=True, gc=False):
    kind: Kind
    born: int  # the revision that added it
    entries: tuple[Entry, ...] = ()
    answers: tuple[Answer, ...] = ()
    shown: Shown | None = None  # stands in for the entries
    stripped: bool = False  # its reasoning is gone for good
    flat: bool = False  # a reply shown as labelled user text
    digested: bool = False  # the checkpoint already accounts for it
    load: Load = Load()

    @property
    def calls(self) -> tuple[Call, ...]:
        if len(self.entries) == 1:
            return self.entries[0].message.calls
        return tuple(call for entry in self.entries for call in entry.message.calls)

    @property
    def open_calls(self) -> list[tuple[int, Call]]:
        answered = {answer.call for answer in self.answers}
        return [(position, call) for position, call in enumerate(self.calls) if position not in answered]

    @property
    def is_request(self) -> bool:
        """Whether a person asks here. Words that come with tool results add to the request under way."""
        if self.kind != "user" or self.entries[0].message.results:
            return False
        return bool(voices(self.entries[0], follows_result=True).person)

    @property
    def is_lasting(self) -> bool:
        """Whether it changes the provider's state, and so outlives a fold."""
        return any(entry.message.lasting for entry in self.all_entries())

    @property
    def has_reasoning(self) -> bool:
        return not self.stripped and any(entry.message.reasoning is not None for entry in self.entries)

    def is_from(self, format: str, maker: str) -> bool:
        """Whether a model of this maker can read the step's reasoning."""
        return all(e.stamp.format == format and e.stamp.maker in (None, maker) for e in self.entries)

    @property
    def mark(self) -> tuple[Any, ...]:
        """Equal for the same step in two snapshots, unless something was added to it."""
        slots = tuple(answer.slot for answer in self.answers)
        return self.kind, self.born, slots, tuple(entry.index for entry in self.all_entries())

    def all_entries(self) -> Iterator[Entry]:
        yield from self.entries
        yield from (answer.entry for answer in self.answers if answer.entry)

    def changed(self, **changes: Any) -> "Step":
        return structs.replace(self, **changes).weighed()

    def weighed(self) -> "Step":
        tokens = reasoning = size = media = held = output = 0
        for entry in self.entries:
            tokens += entry.counts.own + FRAMING
            reasoning += entry.counts.reasoning
            output += entry.stamp.output
            size += entry.size
            media += len(entry.message.media)
            held += entry.size * (2 if entry.message.calls else 1)
            for result in entry.message.results:  # these are weighed as answers
                size -= len(result.text) + sum(len(item.data) for item in result.media)
        if not self.has_reasoning:
            reasoning = 0
        elif output:
            reasoning = max(0, output - tokens)
        if self.shown:
            tokens, size, media = self.shown.tokens + FRAMING, len(self.shown.text), 0
        if self.flat or self.kind == "late":
            tokens += _LABEL * (1 + len(self.answers))
        load = Load(tokens + reasoning, reasoning, size, media, held + (size if self.shown else 0))
        for answer in self.answers:
            load = load.plus(answer.load)
            if answer.entry:
                load = load.plus(Load(held=answer.entry.size // len(answer.entry.message.results)))
        return structs.replace(self, load=load)


class Summary(Struct, frozen=True):
    """A model's narrative of the log up to, and not including, message `upto`."""

    upto: int
    compactions: int  # before the one that it was written for; -1 if more pieces were to follow
    text: str


class Attempts(Struct, frozen=True):
    """The calls of a summariser since the last summary that was stored."""

    count: int
    at: float  # of the latest, as is the next
    runtime: str


class Limit(Struct, frozen=True):
    """What an overflow taught about one model."""

    model: str
    window: int  # stating another window starts afresh
    maximum: int | None = None  # the window that the provider stated
    tokens: int | None = None  # a guess at the budget, where it stated none
    size: int | None = None
    refused: tuple[int, int] | None = (
        None  # the last such request: its checksum, and the compactions before it
    )


class Snapshot(Struct, frozen=True, kw_only=True):
    key: int = 0  # the store's identity for this life of the conversation; 0 while it is not stored
    format: str = ""  # that it was created in, and so of every message that names no other
    revision: int = 0  # counts writes
    trail: bytes = b""  # their marks; see `transcript.trail`
    metadata: Metadata = {}
    length: int = 0  # of the log
    epoch: int = 0  # counts rewinds and redactions
    cuts: tuple[int, ...] = ()  # for the latest of them, how many messages stayed as they were
    generation: int = 0  # counts edits of the view other than growth
    edited: int = 0  # the revision of the latest such edit
    replied: int = 0  # the revision of the latest reply
    steps: tuple[Step, ...] = ()
    load: Load = Load()
    spent_reasoning: int = 0  # reasoning before the latest user message
    unanswered: int = 0
    deferred: tuple[Call, ...] = ()
    pins: dict[str, Shown] = {}
    fingerprints: dict[str, str] = {}  # a digest of each part of the prefix that the view was built under
    digest: bytes = b""  # the compactor's record of all that was folded
    folded: int = 0  # the checkpoint covers the log up to here
    narrated: int = 0  # and its summary up to here
    summary: Summary | None = None  # the latest, shown or not
    superseded: tuple[Summary, ...] = ()  # the ones before it, for a rewind to fall back on
    attempts: Attempts | None = None
    compactions: int = 0
    compacted_to: int = 0
    limit: Limit | None = None
    lessons: dict[str, Json] = {}  # by server and model, the rules that refusals taught
    meter: Meter = Meter()

    def with_steps(self, steps: Iterable[Step], **changes: Any) -> "Snapshot":
        """The next generation, with other steps."""
        steps = tuple(steps)
        said = max((at for at, step in enumerate(steps) if step.kind == "user"), default=0)
        load, spent = total_load(steps), sum(step.load.reasoning for step in steps[:said])
        unanswered = sum(len(step.calls) - len(step.answers) for step in steps if step.kind == "reply")
        return structs.replace(
            self,
            steps=steps,
            load=load,
            spent_reasoning=spent,
            unanswered=unanswered,
            generation=self.generation + 1,
            edited=self.revision + 1,
            **changes,
        )

    def cut_at(self, length: int) -> "Snapshot":
        return structs.replace(self, epoch=self.epoch + 1, cuts=(*self.cuts[1 - _CUTS_KEPT :], length))

    def keeps(self, length: int, epoch: int) -> bool:
        """Whether the first `length` messages are still those of that epoch."""
        since = self.epoch - epoch
        return since == 0 or (0 < since <= len(self.cuts) and min(self.cuts[-since:]) >= max(length, 1))

    @property
    def weight(self) -> int:
        """About its bytes in memory."""
        summaries = (*self.superseded, *([self.summary] if self.summary else []))
        texts = sum(len(item.text) for item in summaries) + sum(len(pin.text) for pin in self.pins.values())
        return self.load.held + len(self.digest) + texts + _BYTES_PER_STEP * len(self.steps) + _BYTES_PER_VIEW

    def pending_call(self, call_id: str) -> Call | None:
        return next((call for call in self.pending_calls() if call.id == call_id), None)

    def pending_calls(self) -> list[Call]:
        found: list[Call] = []
        for step in reversed(self.steps):
            if len(found) >= self.unanswered:
                break
            found[:0] = [call for _, call in step.open_calls]
        return [call for call in self.deferred if call not in found] + found


def pin_text(key: str, text: str) -> str:
    """A message of its own with nothing after the text, so there is no tag to escape and it stays exact."""
    return f"Pinned note ({' '.join(key.split())}), in force for the whole conversation:\n{text}"


def pin_tokens(key: str, text: str, count: Callable[[str], int]) -> int:
    return count(pin_text(key, text)) + FRAMING


def total_load(steps: Iterable[Step]) -> Load:
    return reduce(Load.plus, (step.load for step in steps), Load())


def messages_in(steps: Iterable[Step]) -> int:
    return len({entry.index for step in steps for entry in step.all_entries()})


def opening_length(steps: tuple[Step, ...]) -> int:
    return next((position for position, step in enumerate(steps) if step.kind != "system"), len(steps))
