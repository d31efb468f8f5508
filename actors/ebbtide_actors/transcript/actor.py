"""The transcript actor: runs each conversation's commands one at a time against the stored revision.

A command is a pure function from a snapshot to a change. The change is written with compare-and-swap while
its messages are counted; if another process wrote first, the actor catches up and calls the function again.
Once accepted, a command runs to its end whether or not its caller is still waiting.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct, structs

from ..budget.actor import Changed
from ..errors import Conflict, Error
from ..events import Event
from ..mailbox import Actor, Promise
from ..ports import Base, Commit, Outcome, Setup, Store, Wire
from ..threads import Batches, Workers, attempt
from ..view import Snapshot
from . import records
from .changes import Change
from .edits import advance

Decide = Callable[[Snapshot], Change | None]

_REBASE_AFTER = 16  # writes, or an eighth of the view's steps if that is more
_IDLE_SECONDS = 900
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
    creates: bool = True
    bulky: bool = False  # deciding would hold up the loop


class _Resume(Struct, frozen=True):
    """Slow work has ended."""

    slot: "_Slot"
    then: Callable[["_Slot", Any], None]
    outcome: Any


class _Slot:
    """One conversation in memory."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.snapshot: Snapshot | None = None
        self.base_revision = 0
        self.settings: bytes | None = None
        self.queue: deque[Command] = deque()
        self.verified = False  # the snapshot was checked against the store after the first command arrived
        self.waiting = False  # for slow work
        self.change = Change()
        self.weight = 0
        self.used = 0.0
        self.format = ""
        self.reported: Wire | None = None  # the settings under which the budget monitor knows the snapshot


class Transcript(Actor[Command | _Resume]):
    def __init__(
        self,
        store: Store,
        workers: Workers,
        memory: int,
        publish: Callable[[Event], None],
        changed: Callable[[Changed], None],
        forget: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._store, self._workers, self._memory = store, workers, memory
        self._publish, self._changed, self._forget = publish, changed, forget
        self._commits = Batches[Commit, Outcome](workers.writer, store.commit, 48)
        self._counts = Batches[Callable[[], None], Any](workers.counter, _count_all, 8)
        self._slots: OrderedDict[str, _Slot] = OrderedDict()
        self._weight = 0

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
        return slot.snapshot if (slot := self._slots.get(conversation)) else None

    def current(self, conversation: str, setup: Setup) -> Snapshot | None:
        """The snapshot, if asking for it would give the same and tell the budget monitor nothing new."""
        slot = self._slots.get(conversation)
        if not slot or slot.queue or not (snapshot := slot.snapshot) or slot.reported is not setup.wire:
            return None
        return snapshot if self._store.is_current(snapshot.key, snapshot.revision) else None

    def handle(self, message: Command | _Resume) -> None:
        if isinstance(message, Command):
            name = message.conversation
            slot = self._slots.get(name) or self._slots.setdefault(name, _Slot(name))
            self._slots.move_to_end(name)
            slot.used = time.monotonic()
            slot.queue.append(message)
        else:
            slot = message.slot
            if self._slots.get(slot.name) is not slot:  # from before a restart
                return
            slot.waiting = False
            message.then(slot, message.outcome)
        while slot.queue and not slot.waiting:
            self._begin(slot, slot.queue[0])
        self._evict()

    def reset(self, error: Error) -> None:
        slots, self._slots, self._weight = self._slots, OrderedDict(), 0
        for slot in slots.values():
            self._forget(slot.name)
            for command in slot.queue:
                command.reply.fail(error)

    def drop(self, conversation: str) -> None:
        """Lets go of a deleted conversation."""
        if slot := self._slots.get(conversation):
            slot.used, slot.settings = -_IDLE_SECONDS, None
            if not slot.queue:
                self._remove(slot)

    def _begin(self, slot: _Slot, command: Command) -> None:
        snapshot = slot.snapshot
        if snapshot is None or slot.format != command.setup.format:  # loading refuses another format
            return self._refresh(slot)
        if command.opens and slot.settings != command.setup.settings:
            if not slot.verified:
                return self._refresh(slot)
            return self._write(slot, snapshot, Change(settings=command.setup.settings))
        if command.decide and command.bulky:
            self._workers.bulk.start(partial(command.decide, snapshot), self._resume(slot, self._decided))
        else:
            self._decided(slot, attempt(partial(command.decide, snapshot)) if command.decide else None)

    def _decided(self, slot: _Slot, change: Change | Exception | None) -> None:
        snapshot = slot.snapshot
        assert snapshot
        if isinstance(change, Change):
            self._write(slot, snapshot, change)  # the write is its own check
        elif slot.verified or self._store.is_current(snapshot.key, snapshot.revision):
            self._finish(slot, change or Written(snapshot))
        else:
            self._refresh(slot)

    def _resume(self, slot: _Slot, then: Callable[[_Slot, Any], None]) -> Callable[[Any], None]:
        slot.waiting = True
        return lambda outcome: self.tell(_Resume(slot, then, outcome))

    def _refresh(self, slot: _Slot) -> None:
        job = partial(_load, self._store, slot.queue[0], slot.snapshot)
        self._workers.readers.start(job, self._resume(slot, self._refreshed))

    def _refreshed(self, slot: _Slot, loaded: records.Loaded | Exception) -> None:
        if isinstance(loaded, Exception):
            return self._finish(slot, loaded)
        if slot.snapshot and slot.snapshot.key != loaded.snapshot.key:
            self._forget(slot.name)
        slot.base_revision, slot.settings, slot.verified = loaded.base_revision, loaded.settings, True
        slot.format = slot.queue[0].setup.format
        self._hold(slot, loaded.snapshot)

    def _write(self, slot: _Slot, snapshot: Snapshot, change: Change) -> None:
        setup, revision = slot.queue[0].setup, snapshot.revision + 1
        base, truncate = None, None
        if change.rewrite:
            base = structs.replace(change.rewrite, revision=revision)
            change = structs.replace(change, rewrite=base)
            truncate = base.length - len(change.entries) if base.epoch != snapshot.epoch else None
        elif revision == 1 or revision - slot.base_revision > max(_REBASE_AFTER, len(snapshot.steps) // 8):
            base = snapshot  # not the next one, whose messages are still being counted
        commit = Commit(
            key=snapshot.key,
            revision=revision,
            rows=[records.to_row(entry) for entry in change.entries],
            edits=records.encode_edits(change.edits) if change.edits else None,
            base=Base(base.revision, partial(records.encode_base, base, setup.tokenizer)) if base else None,
            truncate=truncate,
            append_key=change.append_key,
            settings=change.settings,
            fence=change.fence,
        )
        slot.change = change
        uncounted = [entry for entry in change.entries if not hasattr(entry, "counts")]
        size = sum(entry.size // (4 if entry.stamp.sampled else 1) for entry in uncounted)
        count = partial(records.count_entries, uncounted, setup.wire)
        done = self._resume(slot, partial(self._committed, commit))
        counted, committed = _both(done)
        # Alone, the loop would only wait for the disk; in company, its time is what is scarce.
        inline = size <= (_COUNT_INLINE if self._commits.is_busy else _COUNT_INLINE_ALONE)
        self._commits.add(commit, committed)
        if inline:
            counted(attempt(count))
        elif size <= _COUNT_APART:
            self._counts.add(count, counted)
        else:
            self._workers.bulk.start(count, counted)

    def _committed(
        self, commit: Commit, slot: _Slot, both: tuple[Exception | None, Outcome | Exception]
    ) -> None:
        failure, outcome = both
        if outcome == "written" and commit.base:
            slot.base_revision = commit.base.revision
        self._conclude(slot, failure if failure and outcome == "written" else outcome)

    def _conclude(self, slot: _Slot, outcome: Outcome | Exception) -> None:
        snapshot, change = slot.snapshot, slot.change
        assert snapshot
        if isinstance(outcome, Exception):
            self._finish(slot, outcome)
        elif isinstance(outcome, range):
            self._finish(slot, Written(snapshot, outcome))
        elif outcome == "fenced":
            self._finish(slot, Conflict("the lease has passed to another worker"))
        elif outcome == "stale":
            self._refresh(slot)
        elif change.rewrite:
            self._advanced(slot, change.rewrite)
        else:
            job = partial(advance, snapshot, snapshot.revision + 1, change.entries, change.edits)
            if len(change.entries) > _MANY_ENTRIES:
                self._workers.bulk.start(job, self._resume(slot, self._advanced))
            else:
                self._advanced(slot, job())

    def _advanced(self, slot: _Slot, snapshot: Snapshot | Exception) -> None:
        if isinstance(snapshot, Exception):
            raise snapshot
        change = slot.change
        slot.settings = change.settings or slot.settings
        self._hold(slot, snapshot)
        for event in change.events:
            self._publish(event)
        if change.settings:  # the command itself is still to run
            return
        indices = range(snapshot.length - len(change.entries), snapshot.length)
        self._finish(slot, Written(snapshot, indices, changed=True))

    def _finish(self, slot: _Slot, outcome: Written | Exception) -> None:
        command = slot.queue.popleft()
        slot.verified, slot.change = False, Change()
        if isinstance(outcome, Exception):
            return command.reply.fail(outcome)
        if command.watched:
            slot.reported = command.setup.wire
            self._changed(Changed(slot.name, outcome.snapshot, command.setup))
        command.reply.keep(outcome)

    def _hold(self, slot: _Slot, snapshot: Snapshot) -> None:
        weight = snapshot.load.held + len(snapshot.digest) + _BYTES_PER_STEP * len(snapshot.steps)
        weight += _BYTES_PER_CONVERSATION
        self._weight += weight - slot.weight
        if snapshot is not slot.snapshot:
            slot.reported = None
        slot.snapshot, slot.weight = snapshot, weight

    def _evict(self) -> None:
        stale = time.monotonic() - _IDLE_SECONDS
        while len(self._slots) > 1:
            oldest = next(iter(self._slots.values()))
            if oldest.queue or (self._weight <= self._memory and oldest.used > stale and oldest.snapshot):
                return
            self._remove(oldest)

    def _remove(self, slot: _Slot) -> None:
        del self._slots[slot.name]
        self._weight -= slot.weight
        self._forget(slot.name)


def _count_all(jobs: list[Callable[[], None]]) -> list[Exception | None]:
    return [attempt(job) for job in jobs]


def _both(done: Callable[[Any], None]) -> tuple[Callable[[Any], None], Callable[[Any], None]]:
    """Two callbacks; the later one calls `done` with both values, so the actor wakes once."""
    values: dict[int, Any] = {}

    def arrive(place: int, value: Any) -> None:
        values[place] = value
        if len(values) == 2:
            done((values[0], values[1]))

    return partial(arrive, 0), partial(arrive, 1)


def _load(store: Store, command: Command, known: Snapshot | None) -> records.Loaded:
    name, setup = command.conversation, command.setup
    look = partial(records.load, name=name, setup=setup, known=known)
    loaded = store.read(look)
    if loaded is None and command.creates:
        store.create(name, setup.format, setup.settings)
        loaded = store.read(look)
    if loaded is None:
        raise Conflict("the conversation has been deleted")
    return loaded
