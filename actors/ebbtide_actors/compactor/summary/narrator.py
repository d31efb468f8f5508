"""Calls the summariser for the runtime: under a lease, a timeout and a runtime-wide limit."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
from msgspec import Struct, field

from ...kernel.leases import Leases
from ...kernel.threads import Threads
from ...model.message import Entry
from ...model.setup import RejectedSummary, SummaryJob
from ...model.view import Attempts, Snapshot, Summary
from ...ports import Lease, Session, Store
from ...transcript.actor import Transcript
from ...transcript.changes import Change
from ...transcript.codec import to_entry
from ...transcript.commands import Read, Write
from ...transcript.edits import Attempted, Metered, Summarised
from .rounds import T, summarise

_PAGE = 200
_FIRST_REST, _LONGEST_REST = 600.0, 86_400.0  # seconds
_ABANDONED = "earlier runtimes left their summaries unfinished; await chat.settle() before closing one"


class Narrator(Struct):
    transcript: Transcript
    store: Store
    leases: Leases
    threads: Threads
    # First come, first served, and a conversation queues anew for each piece: that is the fairness.
    calls: anyio.Semaphore
    clock: Callable[[], float]
    identity: str = field(default_factory=lambda: secrets.token_hex(4))

    async def narrate(self, session: Session, seen: Snapshot, focus: str | None, manual: bool) -> None:
        async with self.leases.hold(session.name, "compaction") as lease:
            await summarise(
                _Desk(self, session, seen, lease, manual, self.calls), session.setup, seen, focus, manual
            )


class _Desk(Struct):
    narrator: Narrator
    session: Session
    seen: Snapshot
    lease: Lease
    manual: bool
    slot: AbstractAsyncContextManager[object]
    most_pieces: int = 24  # in one round; the next round goes on from there
    epoch: int = 0  # of the piece in hand

    async def read(self) -> Snapshot:
        snapshot = (await self.narrator.transcript.ask(Read(self.session))).snapshot
        self.epoch = snapshot.epoch
        return snapshot

    def log(self, start: int, stop: int) -> Iterator[Entry]:
        for first in range(start, stop, _PAGE):
            rows = self.narrator.store.read(lambda r: r.rows(self.seen.key, first, min(stop, first + _PAGE)))  # noqa: B023
            yield from (to_entry(row, self.session.setup.wire, self.seen.format) for row in rows)

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        return await self.narrator.threads.run(function, *args)

    async def call(self, job: SummaryJob) -> Any:
        assert self.session.setup.summarizer
        await self._note_attempt()
        with anyio.fail_after(self.session.setup.policy.summary_timeout):
            return await self.session.setup.summarizer(job)

    async def _note_attempt(self) -> None:
        """Stored before the call, because a runtime that closes during it cannot say so afterwards."""
        now, identity = self.narrator.clock(), self.narrator.identity

        def decide(snapshot: Snapshot) -> Change | None:
            before = snapshot.attempts
            if before and not self.manual and before.runtime != identity and _rests(before, now):
                raise RejectedSummary(_ABANDONED)
            attempts = Attempts(before.count + 1 if before else 1, now, identity)
            return Change(edits=[Attempted(attempts)]) if snapshot.key == self.seen.key else None

        await self.narrator.transcript.ask(Write(self.session, decide))

    async def charge(self, costs: tuple[float, float] | None) -> None:
        def decide(now: Snapshot) -> Change | None:
            meter = now.meter.charged(costs)
            return Change(edits=[Metered(meter)]) if now.key == self.seen.key and meter != now.meter else None

        await self.narrator.transcript.ask(Write(self.session, decide))

    async def keep(self, summary: Summary) -> None:
        def decide(now: Snapshot) -> Change | None:
            same = now.key == self.seen.key and now.keeps(summary.upto, self.epoch)
            return Change(edits=[Summarised(summary)], fence=self.lease) if same else None

        await self.narrator.transcript.ask(Write(self.session, decide))


def _rests(attempts: Attempts, now: float) -> bool:
    """One lost summary may be a restart. From the second on it is a habit, and each costs a whole request."""
    rest = min(_FIRST_REST * 4 ** min(attempts.count - 2, 8), _LONGEST_REST)
    return attempts.count > 1 and bool(now - attempts.at < rest)
