"""Calls the summariser: under a lease, a timeout and a runtime-wide limit, one stored piece at a time."""

from collections.abc import Iterator
from functools import partial

import anyio

from ...kernel.leases import Leases
from ...kernel.threads import Workers
from ...model.message import Entry
from ...model.view import Snapshot, Summary
from ...ports import Lease, Setup, Store
from ...transcript.actor import Transcript
from ...transcript.changes import Change
from ...transcript.codec import to_entry
from ...transcript.edits import Summarised
from . import jobs as summaries

_MOST_PIECES = 24  # in one round; the next round goes on from there
_PAGE = 200


class Narrator:
    def __init__(
        self, transcript: Transcript, store: Store, leases: Leases, workers: Workers, calls: int
    ) -> None:
        self._transcript, self._store, self._leases, self._workers = transcript, store, leases, workers
        # First come, first served, and a conversation queues anew for each piece: that is the fairness.
        self._calls = anyio.Semaphore(calls)

    async def narrate(
        self, conversation: str, setup: Setup, seen: Snapshot, focus: str | None, manual: bool
    ) -> None:
        assert setup.summarizer
        async with self._leases.hold(conversation, "compaction") as lease:
            for number in range(_MOST_PIECES):
                async with self._calls:
                    snapshot = (await self._transcript.ask(conversation, setup)).snapshot
                    if (snapshot.key, snapshot.epoch) != (seen.key, seen.epoch):
                        return
                    # Another worker may have done it, and compacted too, while this one waited.
                    done = summaries.is_fresh(snapshot) or snapshot.summary != seen.summary
                    if done and not manual and not number:
                        return
                    earlier, upto = snapshot.summary, summaries.settled_view(snapshot)[1]
                    start = earlier.upto if earlier else 0
                    if start >= upto and not focus:
                        return
                    log = self._log(snapshot.key, setup, start, upto)
                    piece = await self._workers.bulk.run(
                        summaries.next_piece, snapshot, setup, earlier, log, focus
                    )
                    with anyio.fail_after(setup.policy.summary_timeout):
                        answer = await setup.summarizer(piece.job)
                text = await self._workers.bulk.run(summaries.accept, answer, piece, setup)
                summary = Summary(piece.upto, snapshot.generation if piece.is_last else -1, text)
                await self._transcript.ask(conversation, setup, partial(_keep, snapshot, summary, lease))
                if piece.is_last:
                    return

    def _log(self, key: int, setup: Setup, start: int, stop: int) -> Iterator[Entry]:
        for first in range(start, stop, _PAGE):
            rows = self._store.read(lambda reading: reading.rows(key, first, min(stop, first + _PAGE)))  # noqa: B023
            yield from (to_entry(row, setup.wire) for row in rows)


def _keep(read: Snapshot, summary: Summary, lease: Lease, snapshot: Snapshot) -> Change | None:
    if (snapshot.key, snapshot.epoch) != (read.key, read.epoch):
        return None
    return Change(edits=[Summarised(summary)], fence=lease)
