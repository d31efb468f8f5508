"""Deletes idle conversations in the background. To the actors it is one more worker on the store."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import anyio
from msgspec import Struct

from ebbtide_actors.kernel.logs import log
from ebbtide_actors.kernel.threads import Threads
from ebbtide_actors.model.errors import Error
from ebbtide_actors.model.metadata import UNNAMED, Metadata

from .catalogue import Listing, Query
from .store import SqlStore

UNNAMED_SECONDS = 86_400
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 60.0  # seconds between two sweeps
_ROWS_AT_ONCE, _ROWS_BESIDE = 200, 10  # in a transaction, and in a conversation beside its messages
_REST = 2  # times as long as a transaction took, so that other writers always find the store free


class Sweeper(Struct, frozen=True):
    store: SqlStore
    thread: Threads
    clock: Callable[[], float]
    retention: float | None
    removed: Callable[[str], None]

    async def run(self) -> None:
        while True:
            try:
                await self._sweep(UNNAMED_SECONDS, UNNAMED)
                if self.retention:
                    await self._sweep(self.retention, {})
            except Error as error:
                log(logging.WARNING, "idle conversations could not be deleted", reason=str(error))
            await anyio.sleep(
                min(max((self.retention or UNNAMED_SECONDS) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            )

    async def _sweep(self, seconds: float, metadata: Metadata) -> None:
        idle_since, after = self.clock() - seconds, None
        while page := await self.thread.run(
            self.store.listings, Query(metadata=metadata, idle_since=idle_since, after=after)
        ):
            after = page[-1].updated_at, page[-1].id
            for names in _batches(page):
                started = time.monotonic()
                for name in await self.thread.run(self.store.expire, names, idle_since):
                    self.removed(name)
                await anyio.sleep(_REST * (time.monotonic() - started))
        if after:
            await self.thread.run(self.store.empty_log)


def _batches(page: Sequence[Listing]) -> Iterator[list[str]]:
    """Each is one transaction, for which other writes wait."""
    names, rows = list[str](), 0
    for listing in page:
        names.append(listing.id)
        if (rows := rows + listing.messages + _ROWS_BESIDE) >= _ROWS_AT_ONCE:
            yield names
            names, rows = [], 0
    yield from [names] * bool(names)
