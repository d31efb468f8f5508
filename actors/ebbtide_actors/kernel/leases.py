"""Locks that hold across processes, and that a dead process loses."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from weakref import WeakValueDictionary

import anyio

from ..model.errors import Error, StoreError
from ..ports import Lease, Store
from .mailbox import Promise
from .threads import Workers

SECONDS = 10.0
TURN = "turn"  # the purpose of the lease behind `Conversation.turn`


class _Queue:
    """This process's waiters for one lease."""

    def __init__(self) -> None:
        # A semaphore, because an abandoned generator is closed by another task than the one that entered.
        self.place = anyio.Semaphore(1)
        self.failures: list[str] = []


class Leases:
    def __init__(self, store: Store, workers: Workers) -> None:
        self._store, self._workers = store, workers
        self._held: dict[tuple[str, str], tuple[Lease, int]] = {}  # each with the task that holds it
        self._queues: WeakValueDictionary[tuple[str, str], _Queue] = WeakValueDictionary()

    async def keep_alive(self) -> None:
        while True:
            await anyio.sleep(SECONDS / 4)
            if leases := [lease for lease, _ in self._held.values()]:
                with suppress(Error):  # the next round may still be in time
                    await self._workers.renewals.run(self._store.renew, leases, SECONDS)

    @asynccontextmanager
    async def hold(self, conversation: str, purpose: str) -> AsyncIterator[Lease]:
        """Waits its turn: in order within this process, by polling between processes."""
        lease, place = Lease(conversation, purpose, uuid.uuid4().hex), (conversation, purpose)
        task, thread = anyio.get_current_task().id, self._workers.leases
        if place in self._held and self._held[place][1] == task:
            raise Error(f"this task already holds the conversation's {purpose}, and would wait for itself")
        queue = self._queues.setdefault(place, _Queue())
        failures = len(queue.failures)
        async with queue.place:
            if len(queue.failures) > failures:  # the one ahead has done the waiting
                raise StoreError(queue.failures[-1])
            released: Promise[None] = Promise()
            try:
                await self._acquire(lease, queue)
                self._held[place] = lease, task
                yield lease
            finally:
                self._held.pop(place, None)
                try:
                    thread.start(partial(self._store.release, lease), lambda _: released.keep(None))
                except Error:  # unreleased, it expires
                    released.keep(None)
            await released.result()  # not on the way out with an error or a cancellation

    async def _acquire(self, lease: Lease, queue: _Queue) -> None:
        pause = 0.005
        try:
            while not await self._workers.leases.run(self._store.acquire, lease, SECONDS):
                await anyio.sleep(pause)
                pause = min(pause * 2, 0.2)
        except StoreError as failure:
            queue.failures.append(str(failure))
            raise
