"""The transcript: runs each conversation's commands one at a time, against the stored revision.

A command is decided on the snapshot in memory, which may be out of date. A write needs no other check, being
a compare-and-swap. Anything else is answered only once the snapshot is known to be current. Either way, a
snapshot that has fallen behind is loaded again, and the command starts over.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

import anyio
from msgspec import Struct

from ..kernel.mailbox import Actor, Promise
from ..kernel.memory import Memory, Shelf
from ..kernel.threads import Backoff, Workers, attempt
from ..messages import Changed, Forget, Truncated
from ..model.errors import Conflict, Error, Locked, Stalled, public
from ..model.events import Event
from ..model.setup import Wire
from ..model.view import Snapshot
from ..ports import Session, Store
from . import records, rewind
from .changes import Change, opened
from .commands import Command, Delete, Drain, Evict, Fork, Open, Read, Wait, Write, Written
from .records import Loaded
from .writer import Result, Writer

RACE_SECONDS = 10.0  # for which a command is tried again while other workers keep writing first


class _Slot:
    """One conversation in memory. The last four fields are about the first command in its queue."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.loaded: Loaded | None = None
        self.reported: Wire | None = None  # the settings under which the budget monitor knows the snapshot
        self.leaving = False
        self.queue: deque[Command] = deque()
        self.waiting = False  # for slow work
        self.verified = False  # the snapshot was loaded after the command arrived
        self.backoff: Backoff | None = None  # while it meets a locked row
        self.losing_since: float | None = None  # while it loses races


class _Resumed(Struct, frozen=True):
    """Slow work has ended. By itself: the pause before another try."""

    slot: _Slot


class _Refreshed(_Resumed, frozen=True):
    loaded: Loaded | Exception


class _Decided(_Resumed, frozen=True):
    change: Change | Exception | None


class _Committed(_Resumed, frozen=True):
    change: Change
    result: Result


class _Done(_Resumed, frozen=True):
    """A fork or a deletion."""

    error: Exception | None


class Transcript(Actor[Command | Evict | Drain | _Resumed]):
    def __init__(
        self,
        store: Store,
        workers: Workers,
        memory: Memory,
        publish: Callable[[Event], None],
        to_budget: Callable[[Changed | Truncated | Forget], None],
    ) -> None:
        super().__init__()
        self._store, self._workers, self._memory = store, workers, memory
        self._publish, self._to_budget, self._writer = publish, to_budget, Writer(store, workers)
        self._slots: dict[str, _Slot] = {}
        self._weights = Shelf[str, None](memory, lambda name: self.tell(Evict(name)))
        self._drains: list[Promise[None]] = []

    def peek(self, session: Session, current: bool = True) -> Snapshot | None:
        """The one way to an actor's state that is no message. It changes nothing, and saves a step two hops.

        With `current`, it gives only a snapshot that `Read` would give too, and that the budget monitor has
        seen under these settings. Without, it gives whatever is in memory.
        """
        slot = self._slots.get(session.name)
        if not slot or not slot.loaded:
            return None
        if current and (
            slot.queue or slot.reported is not session.setup.wire or not self._is_current(slot.loaded)
        ):
            return None
        return slot.loaded.snapshot

    def handle(self, message: Command | Evict | Drain | _Resumed) -> None:
        if isinstance(message, Drain):
            self._drains.append(message.reply)
        elif not isinstance(message, _Resumed):
            name = message.conversation if isinstance(message, Evict | Delete) else message.session.name
            slot = self._slots.get(name) or self._slots.setdefault(name, _Slot(name))
            slot.leaving = isinstance(message, Evict)
            if not isinstance(message, Evict):
                slot.queue.append(message)
            self._run(slot)
        elif self._slots.get(message.slot.name) is message.slot:  # else it is from before a restart
            message.slot.waiting = False
            self._resume(message)
            self._run(message.slot)
        while self._drains and not any(slot.queue for slot in self._slots.values()):
            self._drains.pop().keep(None)

    def reset(self, error: Error) -> None:
        for slot in list(self._slots.values()):
            self._remove(slot)
            for command in slot.queue:
                command.reply.fail(error)
        while self._drains:
            self._drains.pop().fail(error)

    def _run(self, slot: _Slot) -> None:
        while slot.queue and not slot.waiting:
            slot.waiting = True  # until `_finish`, or a message from the slow work
            self._begin(slot, slot.queue[0])
        if not slot.queue and slot.loaded and not slot.leaving:
            self._weights.put(slot.name, None, slot.loaded.snapshot.weight)
        elif not slot.queue:
            self._remove(slot)

    def _begin(self, slot: _Slot, command: Command) -> None:
        bulk, loaded = self._workers.bulk, slot.loaded
        if isinstance(command, Delete):
            return bulk.start(partial(self._store.delete, slot.name), lambda e: self.tell(_Done(slot, e)))
        if isinstance(command, Wait):
            return self._finish(slot, Written(Snapshot()))
        if loaded is None:
            return self._refresh(slot)
        match command:
            case Write(off_loop=False):
                self._decided(slot, attempt(partial(command.decide, loaded.snapshot)))
            case Write():
                bulk.start(partial(command.decide, loaded.snapshot), lambda c: self.tell(_Decided(slot, c)))
            case Read():
                self._decided(slot, None)
            case Open():
                change = attempt(partial(opened, loaded.head, command.session))
                if change is None or slot.verified:
                    self._decided(slot, change)
                else:
                    self._refresh(slot)
            case Fork() if not slot.verified:
                self._refresh(slot)
            case Fork():
                job = partial(rewind.fork, self._store, loaded.snapshot, command)
                bulk.start(job, lambda error: self.tell(_Done(slot, error)))

    def _resume(self, message: _Resumed) -> None:
        slot = message.slot
        match message:
            case _Refreshed(_, Loaded() as loaded):
                if slot.loaded and slot.loaded.head.key != loaded.head.key:
                    self._to_budget(Forget(slot.name))
                if not loaded.continues:
                    self._memory.forget(slot.name)
                self._hold(slot, loaded)
                slot.verified = True
            case _Refreshed(_, Exception() as error) | _Done(_, Exception() as error):
                self._finish(slot, error)
            case _Decided(_, change):
                slot.waiting = True
                self._decided(slot, change)
            case _Committed(_, change, result):
                self._committed(slot, change, result)
            case _Done():
                if isinstance(slot.queue[0], Delete):
                    slot.loaded = None
                    self._to_budget(Truncated(slot.name))
                    self._to_budget(Forget(slot.name))
                self._finish(slot, Written(Snapshot()))

    def _refresh(self, slot: _Slot, create: bool = False) -> None:
        command, slot.waiting = slot.queue[0], True
        assert not isinstance(command, Delete)
        job = partial(
            records.load, self._store, command.session, slot.loaded, create or isinstance(command, Open)
        )
        self._workers.readers.start(job, lambda loaded: self.tell(_Refreshed(slot, loaded)))

    def _decided(self, slot: _Slot, change: Change | Exception | None) -> None:
        command, loaded = slot.queue[0], slot.loaded
        assert loaded and not isinstance(command, Delete)
        if isinstance(change, Change) and loaded.head.key:
            self._writer.write(
                loaded, change, command.session.setup, lambda r: self.tell(_Committed(slot, change, r))
            )
        elif isinstance(change, Change):  # only a write creates a conversation
            self._refresh(slot, create=True)
        elif slot.verified or isinstance(change, Stalled) or self._is_current(loaded):
            self._finish(slot, change or Written(loaded.snapshot))
        else:
            self._refresh(slot)

    def _committed(self, slot: _Slot, change: Change, result: Result) -> None:
        assert slot.loaded
        before = slot.loaded.snapshot
        if isinstance(result, Loaded):
            self._hold(slot, result)
            if result.snapshot.epoch != before.epoch:
                self._to_budget(Truncated(slot.name, result.snapshot.cuts[-1]))
            for event in change.events:
                self._publish(event)
            length = result.snapshot.length
            self._finish(slot, Written(result.snapshot, change, range(length - len(change.entries), length)))
        elif result is not None:
            self._finish(slot, Written(before, None, result) if isinstance(result, range) else result)
        else:
            slot.losing_since = slot.losing_since or time.monotonic()
            if time.monotonic() - slot.losing_since <= RACE_SECONDS:
                return self._refresh(slot)
            self._finish(slot, Conflict("other workers kept changing the conversation; nothing was written"))

    def _finish(self, slot: _Slot, outcome: Written | Exception) -> None:
        slot.waiting = False
        if isinstance(outcome, Locked):
            slot.backoff = slot.backoff or Backoff()
            if pause := slot.backoff.next_pause():
                slot.waiting = True
                self.tasks.start_soon(self._retry, slot, pause)
                return
        command = slot.queue.popleft()
        slot.verified, slot.backoff, slot.losing_since = False, None, None
        if isinstance(outcome, Exception):
            command.reply.fail(public(outcome))
            while slot.queue and isinstance(outcome, Locked | Stalled):  # they have waited as long
                slot.queue.popleft().reply.fail(public(outcome))
            return
        if isinstance(command, Write):
            slot.reported = command.session.setup.wire
            self._to_budget(Changed(command.session, outcome.snapshot))
        command.reply.keep(outcome)

    async def _retry(self, slot: _Slot, pause: float) -> None:
        await anyio.sleep(pause)
        self.tell(_Resumed(slot))

    def _is_current(self, loaded: Loaded) -> bool:
        return self._store.is_current(loaded.head.key, loaded.head.revision, loaded.head.trail)

    def _hold(self, slot: _Slot, loaded: Loaded) -> None:
        if not slot.loaded or loaded.snapshot is not slot.loaded.snapshot:
            slot.reported = None
        slot.loaded = loaded

    def _remove(self, slot: _Slot) -> None:
        del self._slots[slot.name]
        self._memory.forget(slot.name)
        self._to_budget(Forget(slot.name))
