"""The loop over a summary's pieces, for the runtime and for `ContextManager` alike."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar

from ...model.message import Entry
from ...model.setup import Setup, SummaryJob
from ...model.view import Snapshot, Summary
from . import jobs

T = TypeVar("T")


class Desk(Protocol):
    """Where the loop finds the conversation and the summariser."""

    most_pieces: int
    slot: AbstractAsyncContextManager[object]  # held for each call to the summariser

    async def read(self) -> Snapshot: ...

    def log(self, start: int, stop: int) -> Iterable[Entry]: ...

    async def run(self, function: Callable[..., T], *args: Any) -> T: ...

    async def call(self, job: SummaryJob) -> Any: ...

    async def charge(self, costs: tuple[float, float] | None) -> None: ...

    async def keep(self, summary: Summary) -> None: ...


async def summarise(desk: Desk, setup: Setup, seen: Snapshot, focus: str | None, manual: bool) -> None:
    for number in range(desk.most_pieces):
        async with desk.slot:
            snapshot = await desk.read()
            # Another worker may have done it, and compacted too, while this one waited.
            done = not (manual or number) and (jobs.is_fresh(snapshot) or snapshot.summary != seen.summary)
            earlier, upto = snapshot.summary, jobs.settled_view(snapshot)[1]
            start = earlier.upto if earlier else 0
            is_same = snapshot.key == seen.key and snapshot.keeps(jobs.settled_view(seen)[1], seen.epoch)
            if not is_same or done or (start >= upto and not focus):
                return
            piece = await desk.run(jobs.next_piece, snapshot, setup, earlier, desk.log(start, upto), focus)
            given = await desk.call(piece.job)
        answer = await desk.run(setup.wire.read_summary, given)
        await desk.charge(answer.costs)
        text = await desk.run(jobs.accept, answer, piece, setup)
        await desk.keep(Summary(piece.upto, snapshot.compactions if piece.is_last else -1, text))
        if piece.is_last:
            return
