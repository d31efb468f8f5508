"""Carries out one compaction: plans it off the loop, and proposes it to the transcript."""

import time
from collections.abc import Callable

from msgspec import Struct

from ..budget.rules import gauge
from ..kernel.threads import Workers
from ..model.events import CompactionApplied, Trigger
from ..model.view import Snapshot, Summary, messages_in
from ..ports import Setup
from ..transcript.actor import Transcript
from ..transcript.changes import Change, offloaded
from .planning import plan
from .planning.plan import CompressionResult, Proposal

LEAST_SAVING = 0.03  # of the budget; less does not pay for rewriting the cache


class Standby(Struct, frozen=True):
    """Planned while the summariser works, so that a request at the hard limit need not wait for a plan."""

    proposal: Proposal
    setup: Setup
    summary: Summary | None

    def serves(self, snapshot: Snapshot, setup: Setup) -> bool:
        if self.setup.wire is not setup.wire or self.summary != snapshot.summary:
            return False
        compacted = plan.apply(snapshot, setup, self.proposal)
        return compacted is not None and gauge(compacted, setup).pressure <= setup.policy.target_ratio


class Folder:
    def __init__(self, transcript: Transcript, workers: Workers, clock: Callable[[], float]) -> None:
        self._transcript, self._workers, self._clock = transcript, workers, clock

    async def stand_by(self, snapshot: Snapshot, setup: Setup) -> Standby:
        proposal = await self._workers.background.run(plan.plan, snapshot, setup, self._clock())
        return Standby(proposal, setup, snapshot.summary)

    async def fold(
        self, name: str, seen: Snapshot, setup: Setup, trigger: Trigger, standby: Standby | None
    ) -> CompressionResult:
        """Does nothing if another compaction came first, unless this one was asked for by hand."""
        started, result = time.perf_counter(), CompressionResult()
        # A fold that must happen is planned in the conversation's queue, where no other write can void it.
        in_queue = trigger in ("hard-limit", "manual")
        proposal: Proposal | None = None
        if not in_queue:
            snapshot = (await self._transcript.ask(name, setup)).snapshot
            if (snapshot.key, snapshot.generation) != (seen.key, seen.generation):
                return result
            proposal = await self._workers.bulk.run(_worthwhile, snapshot, setup, self._clock(), trigger)

        def decide(snapshot: Snapshot) -> Change | None:
            nonlocal proposal, result
            before = gauge(snapshot, setup)
            relieved = trigger == "hard-limit" and before.pressure < setup.policy.hard_ratio
            if snapshot.key != seen.key or relieved:
                return None
            if trigger == "hard-limit" and standby and standby.serves(snapshot, setup):
                proposal = standby.proposal
            compacted = proposal and plan.apply(snapshot, setup, proposal)
            if in_queue and not compacted:
                proposal = _worthwhile(snapshot, setup, self._clock(), trigger)
                compacted = proposal and plan.apply(snapshot, setup, proposal)
            if not proposal or not compacted:
                return None
            after = compacted.compacted_to
            removed = messages_in(snapshot.steps) - messages_in(compacted.steps)
            shortened = [offloaded(name, entry, slot) for entry, slot in proposal.truncated]
            handles, seconds = [event.handle for event in shortened], time.perf_counter() - started
            result = CompressionResult(list(proposal.applied), before.tokens - after, removed, handles)
            applied = CompactionApplied(
                name, trigger, proposal.applied, before.tokens, after, removed, proposal.rereads, seconds
            )
            return Change(rewrite=compacted, events=[*shortened, applied])

        if not (in_queue or proposal):
            return result
        written = await self._transcript.ask(name, setup, decide, watched=True, bulky=in_queue)
        return result if written.changed else CompressionResult()


def _worthwhile(snapshot: Snapshot, setup: Setup, now: float, trigger: Trigger) -> Proposal | None:
    proposal, reading = plan.plan(snapshot, setup, now, trigger == "manual"), gauge(snapshot, setup)
    if trigger == "hard-limit":  # even a proposal with no edit replaces a forecast that may be wrong
        return proposal if proposal.saved >= 0 else plan.propose(plan.begin(snapshot, setup, now))
    least = 1 if trigger == "manual" else LEAST_SAVING * reading.budget / reading.ratio
    return proposal if proposal.saved >= least else None
