"""The transcript actor: runs each conversation's commands one at a time against the stored revision.

A command is a pure function from a snapshot to a change. The change is written with compare-and-swap while
its messages are counted; if another process wrote first, the actor catches up and calls the function again.
Once accepted, a command runs to its end whether or not its caller is still waiting.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import anyio
from msgspec import Struct, structs

from ..budget.actor import Changed
from ..kernel.mailbox import Actor, Promise
from ..kernel.memory import Memory, Shelf
from ..kernel.threads import Backoff, Batches, Workers, attempt
from ..model.errors import Conflict, Error, Locked, Stalled
from ..model.events import Event
from ..model.view import Snapshot
from ..ports import Base, Commit, Outcome, Setup, Store, Wire
from . import codec, records, trail
from .changes import Change
from .edits import advance
from .records import Loaded

Decide = Callable[[Snapshot], Change | None]

RACE_SECONDS = 10.0  # for which a command is tried again while other workers keep writing first
_REBASE_AFTER = 16  # writes, or an eighth of the view's steps if that is more
_BYTES_PER_STEP, _BYTES_PER_CONVERSATION = 4_000, 20_000
_COUNT_INLINE, _COUNT_INLINE_ALONE, _COUNT_APART = 400, 3_000, 200_000  # characters
_MANY_ENTRIES = 100


class Written(Struct, frozen=True):
    snapshot: Snapshot
    indices: range = range(0)
    changed: bool = False


class Command(Struct, frozen=True):
    conversation: str
    setup: Setup
    decide: Decide | None
    reply: Promise[Written]
    watched: bool = False  # the budget monitor should hear of the outcome
    opens: bool = False  # the command's settings become the stored ones
    bulky: bool = False  # deciding would hold up the loop


class _Resume(Struct, frozen=True):
    """Slow work has ended."""

    slot: "_Slot"
    then: Callable[["_Slot", Any], None]
    outcome: Any


class Evict(Struct, frozen=True):
    """The conversation should leave memory, once it has no command left."""

    conversation: str


class _Slot:
    """One conversation in memory."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.loaded: Loaded | None = None
        self.queue: deque[Command] = deque()
        self.verified = False  # the snapshot was checked against the store after the first command arrived
        self.waiting = False  # for slow work
        self.leaving = False
        self.change = Change()
        self.backoff: Backoff | None = None  # while the first command meets a locked row
        self.losing_since: float | None = None  # while it loses races
        self.reported: Wire | None = None  # the settings under which the budget monitor knows the snapshot


class Transcript(Actor[Command | Evict | _Resume]):
    def __init__(
        self,
        store: Store,
        workers: Workers,
        memory: Memory,
        publish: Callable[[Event], None],
        changed: Callable[[Changed], None],
        forget: Callable[[str], None],
        outdate: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._store, self._workers = store, workers
        self._publish, self._changed, self._forget, self._outdate = publish, changed, forget, outdate
        self._commits = Batches[Commit, Outcome](workers.writer, store.commit, 48)
        self._counts = Batches[Callable[[], Snapshot], Snapshot | Exception](workers.counter, _count_all, 8)
        self._chance = Random()  # its own, since applications seed the shared one
        self._slots: dict[str, _Slot] = {}
        self._weights = Shelf[str, None](memory, lambda name: self.tell(Evict(name)))

    async def ask(
        self, conversation: str, setup: Setup, decide: Decide | None = None, **flags: bool
    ) -> Written:
        reply: Promise[Written] = Promise()
        self.tell(Command(conversation, setup, decide, reply, **flags))
        return await reply.result()

    @property
    def is_idle(self) -> bool:
        return not any(slot.queue for slot in self._slots.values())

    def holds(self, conversation: str) -> bool:
        return conversation in self._slots

    def peek(self, conversation: str) -> Snapshot | None:
        """The snapshot in memory, which may be out of date."""
        slot = self._slots.get(conversation)
        return slot.loaded.snapshot if slot and slot.loaded else None

    def current(self, conversation: str, setup: Setup) -> Snapshot | None:
        """The snapshot, if asking for it would give the same and tell the budget monitor nothing new."""
        slot = self._slots.get(conversation)
        if not slot or slot.queue or not slot.loaded or slot.reported is not setup.wire:
            return None
        return slot.loaded.snapshot if self._is_current(slot.loaded) else None

    def _is_current(self, loaded: Loaded) -> bool:
        return self._store.is_current(loaded.head.key, loaded.head.revision, loaded.head.trail)

    def handle(self, message: Command | Evict | _Resume) -> None:
        if isinstance(message, _Resume):
            slot = message.slot
            if self._slots.get(slot.name) is not slot:  # from before a restart
                return
            slot.waiting = False
            message.then(slot, message.outcome)
        else:
            name = message.conversation
            slot = self._slots.get(name) or self._slots.setdefault(name, _Slot(name))
            slot.leaving = isinstance(message, Evict)
            if isinstance(message, Command):
                slot.queue.append(message)
        while slot.queue and not slot.waiting:
            self._begin(slot, slot.queue[0])
        if slot.queue:
            return
        if slot.leaving or not slot.loaded:
            self._remove(slot)
        else:
            self._weights.put(slot.name, None, _weight(slot.loaded.snapshot))

    def reset(self, error: Error) -> None:
        for slot in list(self._slots.values()):
            self._remove(slot)
            for command in slot.queue:
                command.reply.fail(error)

    def _begin(self, slot: _Slot, command: Command) -> None:
        loaded = slot.loaded
        if loaded is None or loaded.head.format != command.setup.format:  # loading refuses another format
            return self._refresh(slot, create=command.opens)
        if command.opens and loaded.head.settings_hash != command.setup.settings_hash:
            if not slot.verified:
                return self._refresh(slot, create=True)
            return self._write(slot, loaded, Change(settings=command.setup.settings))
        decide = command.decide and partial(command.decide, loaded.snapshot)
        if decide and command.bulky:
            self._workers.bulk.start(decide, self._resume(slot, self._decided))
        else:
            self._decided(slot, attempt(decide) if decide else None)

    def _decided(self, slot: _Slot, change: Change | Exception | None) -> None:
        loaded = slot.loaded
        assert loaded
        if isinstance(change, Change):
            self._write(slot, loaded, change)  # the write is its own check
        elif slot.verified or isinstance(change, Stalled) or self._is_current(loaded):
            self._finish(slot, change or Written(loaded.snapshot))
        else:
            self._refresh(slot, create=slot.queue[0].opens)

    def _resume(self, slot: _Slot, then: Callable[[_Slot, Any], None]) -> Callable[[Any], None]:
        slot.waiting = True
        return lambda outcome: self.tell(_Resume(slot, then, outcome))

    def _refresh(self, slot: _Slot, create: bool = False) -> None:
        job = partial(_load, self._store, slot.queue[0], slot.loaded, create)
        self._workers.readers.start(job, self._resume(slot, self._refreshed))

    def _refreshed(self, slot: _Slot, loaded: Loaded | Exception) -> None:
        if isinstance(loaded, Exception):
            return self._finish(slot, loaded)
        if slot.loaded and slot.loaded.head.key != loaded.head.key:
            self._forget(slot.name)
        elif not loaded.continues:
            self._outdate(slot.name)
        slot.verified = True
        self._hold(slot, loaded)

    def _write(self, slot: _Slot, loaded: Loaded, change: Change) -> None:
        snapshot, head = loaded.snapshot, loaded.head
        if not head.key:  # only a write creates a conversation
            return self._refresh(slot, create=True)
        setup, revision = slot.queue[0].setup, snapshot.revision + 1
        base, truncate = None, None
        if change.rewrite:
            base = structs.replace(change.rewrite, revision=revision)
            change = structs.replace(change, rewrite=base)
            truncate = base.length - len(change.entries) if base.epoch != snapshot.epoch else None
        elif revision == 1 or revision - head.base_revision > max(_REBASE_AFTER, len(snapshot.steps) // 8):
            base = snapshot  # not the next one, whose messages are still being counted
        commit = Commit(
            key=snapshot.key,
            revision=revision,
            earlier_trail=head.trail,
            trail=trail.extended(head.trail, self._chance),
            rows=[codec.to_row(entry) for entry in change.entries],
            edits=codec.encode_edits(change.edits) if change.edits else None,
            base=Base(base.revision, partial(codec.encode_base, base, setup.tokenizer)) if base else None,
            truncate=truncate,
            append_key=change.append_key,
            settings=change.settings,
            fence=change.fence,
        )
        slot.change = change
        uncounted = [entry for entry in change.entries if not hasattr(entry, "counts")]
        size = sum(entry.size // (4 if entry.stamp.sampled else 1) for entry in uncounted)

        def count() -> Snapshot:
            """The next snapshot, made while the disk is at work."""
            records.count_entries(uncounted, setup.wire)
            return change.rewrite or advance(snapshot, revision, change.entries, change.edits)

        done = self._resume(slot, partial(self._committed, commit))
        counted, committed = _both(done)
        # Alone, the loop would only wait for the disk; in company, its time is what is scarce.
        inline = size <= (_COUNT_INLINE if self._commits.is_busy else _COUNT_INLINE_ALONE)
        self._commits.add(commit, committed)
        has_files = any(entry.message.has_media for entry in uncounted)  # a small one may unpack to a lot
        if has_files or size > _COUNT_APART or len(change.entries) > _MANY_ENTRIES:
            self._workers.bulk.start(count, counted)
        elif inline:
            counted(attempt(count))
        else:
            self._counts.add(count, counted)

    def _committed(
        self, commit: Commit, slot: _Slot, both: tuple[Snapshot | Exception, Outcome | Exception]
    ) -> None:
        assert slot.loaded
        snapshot, (advanced, outcome) = slot.loaded.snapshot, both
        if isinstance(outcome, Exception):
            self._finish(slot, outcome)
        elif isinstance(outcome, range):
            self._finish(slot, Written(snapshot, outcome))
        elif outcome == "fenced":
            self._finish(slot, Conflict("the lease has passed to another worker"))
        elif outcome == "stale":
            self._lost_race(slot)
        else:
            self._advanced(commit, slot, advanced)

    def _lost_race(self, slot: _Slot) -> None:
        slot.losing_since = slot.losing_since or time.monotonic()
        if time.monotonic() - slot.losing_since > RACE_SECONDS:
            self._finish(slot, Conflict("other workers kept changing the conversation; nothing was written"))
        else:
            self._refresh(slot)

    def _advanced(self, commit: Commit, slot: _Slot, snapshot: Snapshot | Exception) -> None:
        if isinstance(snapshot, Exception):
            return self._finish(slot, snapshot)
        assert slot.loaded
        change, head = slot.change, slot.loaded.head
        head = structs.replace(
            head,
            revision=commit.revision,
            trail=commit.trail,
            base_revision=commit.base.revision if commit.base else head.base_revision,
            settings_hash=slot.queue[0].setup.settings_hash if change.settings else head.settings_hash,
        )
        self._hold(slot, Loaded(structs.replace(snapshot, trail=commit.trail), head))
        for event in change.events:
            self._publish(event)
        indices = range(snapshot.length - len(change.entries), snapshot.length)
        self._finish(slot, Written(slot.loaded.snapshot, indices, changed=True))

    def _finish(self, slot: _Slot, outcome: Written | Exception) -> None:
        if isinstance(outcome, Locked):
            slot.backoff = slot.backoff or Backoff()
            if pause := slot.backoff.next_pause():
                self.tasks.start_soon(_after, pause, self._resume(slot, lambda *_: None))
                return
        command = slot.queue.popleft()
        slot.verified, slot.change, slot.backoff, slot.losing_since = False, Change(), None, None
        if isinstance(outcome, Exception):
            command.reply.fail(outcome)
            while slot.queue and isinstance(outcome, Locked | Stalled):  # they have waited as long
                slot.queue.popleft().reply.fail(type(outcome)(*outcome.args))
            return
        if command.watched:
            slot.reported = command.setup.wire
            self._changed(Changed(slot.name, outcome.snapshot, command.setup))
        command.reply.keep(outcome)

    def _hold(self, slot: _Slot, loaded: Loaded) -> None:
        if not slot.loaded or loaded.snapshot is not slot.loaded.snapshot:
            slot.reported = None
        slot.loaded = loaded

    def _remove(self, slot: _Slot) -> None:
        del self._slots[slot.name]
        self._weights.drop(slot.name)
        self._forget(slot.name)


def _weight(snapshot: Snapshot) -> int:
    summaries = (*snapshot.superseded, *([snapshot.summary] if snapshot.summary else []))
    held = snapshot.load.held + len(snapshot.digest) + sum(len(summary.text) for summary in summaries)
    held += sum(len(pin.text) for pin in snapshot.pins.values())
    return held + _BYTES_PER_STEP * len(snapshot.steps) + _BYTES_PER_CONVERSATION


async def _after(seconds: float, wake: Callable[[None], None]) -> None:
    await anyio.sleep(seconds)
    wake(None)


def _count_all(jobs: list[Callable[[], Snapshot]]) -> list[Snapshot | Exception]:
    return [attempt(job) for job in jobs]


def _both(done: Callable[[Any], None]) -> tuple[Callable[[Any], None], Callable[[Any], None]]:
    """Two callbacks; the later one calls `done` with both values, so the actor wakes once."""
    values: dict[int, Any] = {}

    def arrive(place: int, value: Any) -> None:
        values[place] = value
        if len(values) == 2:
            done((values[0], values[1]))

    return partial(arrive, 0), partial(arrive, 1)


def _load(store: Store, command: Command, known: Loaded | None, create: bool) -> Loaded:
    name, setup = command.conversation, command.setup
    look = partial(records.load, name=name, setup=setup, known=known)
    loaded = store.read(look)
    if create and not loaded.head.key:
        store.create(name, setup.format, setup.settings)
        if not (loaded := store.read(look)).head.key:
            raise Conflict("the conversation was deleted as it was being created")
    return loaded
