"""Carries out one compaction: plans it off the loop, and proposes it to the transcript."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from ..budget.rules import gauge
from ..kernel.threads import Workers
from ..messages import CompressionResult
from ..model.events import CompactionApplied, Event, OutputOffloaded, Trigger
from ..model.setup import Setup
from ..model.view import Snapshot, Summary, messages_in
from ..ports import Session, Store
from ..transcript.actor import Transcript
from ..transcript.changes import Change, offloaded
from ..transcript.commands import Read, Write
from .checkpoint.rebuild import with_current_digest
from .planning import plan
from .planning.plan import Proposal
from .schedule import LEAST_SAVING


class Standby(Struct, frozen=True):
    """Planned while the summariser works, so that a request at the hard limit need not wait for a plan."""

    proposal: Proposal
    setup: Setup
    summary: Summary | None

    def serves(self, snapshot: Snapshot, setup: Setup) -> bool:
        if self.setup.wire is not setup.wire or self.summary != snapshot.summary:
            return False
        compacted = plan.apply(snapshot, setup, self.proposal)
        return compacted is not None and gauge(compacted, setup).fill <= setup.policy.target_ratio


class Folder(Struct):
    transcript: Transcript
    workers: Workers
    clock: Callable[[], float]
    store: Store

    async def stand_by(self, snapshot: Snapshot, setup: Setup) -> Standby:
        proposal = await self.workers.background.run(
            lambda: plan.plan(
                plan.begin(with_current_digest(snapshot, setup, self.store), setup, self.clock())
            )
        )
        return Standby(proposal, setup, snapshot.summary)

    async def fold(
        self, session: Session, seen: Snapshot, trigger: Trigger, standby: Standby | None
    ) -> CompressionResult:
        """Does nothing if another compaction came first, unless this one was asked for by hand."""
        setup, started, now = session.setup, time.perf_counter(), self.clock()
        snapshot = (await self.transcript.ask(Read(session))).snapshot
        if not _is_due(snapshot, seen, setup, trigger):
            return CompressionResult()

        def worthwhile(snapshot: Snapshot) -> Proposal | None:
            return _worthwhile(with_current_digest(snapshot, setup, self.store), setup, now, trigger)

        if trigger == "hard-limit" and standby and standby.serves(snapshot, setup):
            planned: Proposal | None = standby.proposal
        else:
            threads = self.workers.folds if trigger == "threshold" else self.workers.bulk
            planned = await threads.run(worthwhile, snapshot)

        def decide(snapshot: Snapshot, replan: bool) -> Change | None:
            if not planned or not _is_due(snapshot, seen, setup, trigger):
                return None
            proposal = worthwhile(snapshot) if replan else planned
            if not proposal or not (compacted := plan.apply(snapshot, setup, proposal)):
                return None
            applied = CompactionApplied(
                session.name,
                trigger,
                proposal.applied,
                gauge(snapshot, setup).tokens,
                compacted.compacted_to,
                messages_in(snapshot.steps) - messages_in(compacted.steps),
                proposal.rereads,
                time.perf_counter() - started,
            )
            shortened = [offloaded(session.name, entry, slot) for entry, slot in proposal.truncated]
            return Change(rewrite=compacted, events=[*shortened, applied])

        # The second plan is made in the conversation's queue, where no other write can void it.
        for replan in (False, True) if planned else ():
            written = await self.transcript.ask(Write(session, partial(decide, replan=replan), replan))
            if written.change:
                return _result(written.change.events)
        return CompressionResult()


def _is_due(snapshot: Snapshot, seen: Snapshot, setup: Setup, trigger: Trigger) -> bool:
    if trigger == "hard-limit":
        return snapshot.key == seen.key and gauge(snapshot, setup).pressure >= setup.policy.hard_ratio
    return snapshot.key == seen.key and (trigger == "manual" or snapshot.generation == seen.generation)


def _result(events: Sequence[Event]) -> CompressionResult:
    handles, applied = [event.handle for event in events if isinstance(event, OutputOffloaded)], events[-1]
    assert isinstance(applied, CompactionApplied)
    return CompressionResult(
        list(applied.applied_strategies), applied.tokens_saved, applied.messages_removed, handles
    )


def _worthwhile(snapshot: Snapshot, setup: Setup, now: float, trigger: Trigger) -> Proposal | None:
    proposal, gauged = (
        plan.plan(plan.begin(snapshot, setup, now, manual=trigger == "manual")),
        gauge(snapshot, setup),
    )
    if trigger == "hard-limit":  # even a proposal with no edit replaces a forecast that may be wrong
        return proposal if proposal.saved >= 0 else plan.propose(plan.begin(snapshot, setup, now))
    least = 1 if trigger == "manual" else LEAST_SAVING * gauged.span / gauged.ratio
    return proposal if proposal.saved >= least else None
