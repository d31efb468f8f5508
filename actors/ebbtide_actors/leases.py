"""Locks that hold across processes, and that a dead process loses."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

import anyio

from .errors import Error
from .ports import Lease, Store
from .threads import Threads

SECONDS = 10.0


class Leases:
    def __init__(self, store: Store, threads: Threads) -> None:
        self._store, self._threads = store, threads
        self._held: set[Lease] = set()
        self._queues: WeakValueDictionary[tuple[str, str], anyio.Semaphore] = WeakValueDictionary()

    async def keep_alive(self) -> None:
        while True:
            await anyio.sleep(SECONDS / 4)
            if self._held:
                with suppress(Error):  # the next round may still be in time
                    await self._threads.run(self._store.renew, list(self._held), SECONDS)

    @asynccontextmanager
    async def hold(self, conversation: str, purpose: str) -> AsyncIterator[Lease]:
        """Waits its turn: in order within this process, by polling between processes."""
        lease = Lease(conversation, purpose, uuid.uuid4().hex)
        # A semaphore, because an abandoned generator is closed by another task than the one that entered.
        async with self._queues.setdefault((conversation, purpose), anyio.Semaphore(1)):
            try:
                pause = 0.005
                while not await self._try(lease):
                    await anyio.sleep(pause)
                    pause = min(pause * 2, 0.2)
                self._held.add(lease)
                yield lease
            finally:
                self._held.discard(lease)
                with anyio.CancelScope(shield=True), suppress(Error):  # unreleased, it expires
                    await self._threads.run(self._store.release, lease)

    async def _try(self, lease: Lease) -> bool:
        with anyio.CancelScope(shield=True):  # or the release could overtake it
            acquired = await self._threads.run(self._store.acquire, lease, SECONDS)
        return acquired
