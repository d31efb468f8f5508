"""The compactor: starts the tasks that each conversation's schedule calls for, and compacts on demand."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
import anyio.lowlevel
from msgspec import Struct

from ..budget.rules import gauge, require_room
from ..kernel.mailbox import Actor, Promise
from ..messages import Compact, Forget, Settle, Stop, Threshold, Truncated
from ..model.errors import Error, WindowTooSmall
from ..model.events import CompactionFailed, CompactionStarted, Event
from .apply import Folder, Standby
from .checkpoint.names import warm
from .planning import plan
from .schedule import Demanded, Ended, Pressure, Schedule, Signal, Summarised, Task, rest_seconds, step
from .summary import jobs
from .summary.narrator import Narrator

_WORTH_INDEXING = 200_000  # bytes; a search adds less than that in a few milliseconds


class _Work:
    """One conversation's schedule, and what its tasks need."""

    def __init__(self, cause: Threshold | Compact) -> None:
        self.name, self.key = cause.session.name, cause.snapshot.key
        self.schedule = Schedule()
        self.cause: Compact | None = None  # what the latest threshold would have compacted
        self.standby: Standby | None = None
        self.running, self.forgotten = 0, False
        self.settlers: list[Promise[bool]] = []
        self.folding, self.summarising = anyio.Lock(), anyio.CancelScope()
        self.summarising_upto = 0
        self.announced = -1  # the compactions before the one announced, which may take many generations


class _Folded(Struct, frozen=True):
    """Messages have left the window, so they are worth indexing."""

    length: int


class _Report(Struct, frozen=True):
    """From one of the tasks."""

    work: _Work
    signal: Ended | Summarised
    outcome: Standby | _Folded | BaseException | None


Message = Threshold | Truncated | Forget | Compact | Settle | Stop | _Report


class Compactor(Actor[Message]):
    def __init__(self, folder: Folder, narrator: Narrator, publish: Callable[[Event], None]) -> None:
        super().__init__()
        self._folder, self._narrator, self._publish = folder, narrator, publish
        self._background, self._store, self._clock = folder.workers.background, narrator.store, folder.clock
        self._work: dict[str, _Work] = {}
        self._stopping = False

    def handle(self, message: Message) -> None:
        match message:
            case Threshold():
                work = self._work_for(message)
                work.cause = Compact(message.session, message.snapshot, "threshold")
                self._signal(work, _pressure(message))
            case Compact():
                work = self._work_for(message)
                self._signal(work, Demanded(message.snapshot.generation), message)
                self._spawn(work, Task.DEMAND, partial(self._on_demand, work, message))
            case _Report():
                self._reported(message)
            case Truncated(name, length) if name in self._work and length < self._work[name].summarising_upto:
                self._work[name].summarising.cancel()
            case Forget(name) if name in self._work:
                self._work[name].forgotten, self._work[name].cause = True, None
                self._signal(self._work[name], None)
            case Settle(name) if name in self._work and self._work[name].running:
                self._work[name].settlers.append(message.reply)
            case Settle():
                message.reply.keep(False)
            case Stop():
                self._stopping = True

    def reset(self, error: Error) -> None:
        works, self._work = self._work, {}
        for work in works.values():
            work.summarising.cancel()
            for settler in work.settlers:
                settler.fail(error)

    def _work_for(self, cause: Threshold | Compact) -> _Work:
        work = self._work.get(cause.session.name)
        if work is None or work.key != cause.snapshot.key:  # the id may have been deleted and used again
            work = self._work[cause.session.name] = _Work(cause)
        work.forgotten = False
        return work

    def _signal(self, work: _Work, signal: Signal, demand: Compact | None = None) -> None:
        work.schedule, due = step(work.schedule, signal, self._clock())
        for task in () if self._stopping else due:
            if cause := demand if demand and task is Task.ANNOUNCE else work.cause:
                self._start(work, task, cause)
        while work.settlers and not work.running:
            work.settlers.pop().keep(True)
        if work.forgotten and not work.running and self._work.get(work.name) is work:
            del self._work[work.name]

    def _start(self, work: _Work, task: Task, cause: Compact) -> None:
        snapshot, setup = cause.snapshot, cause.session.setup
        match task:
            case Task.ANNOUNCE if cause.trigger != "threshold" or work.announced != snapshot.compactions:
                work.announced = snapshot.compactions
                self._publish(CompactionStarted(work.name, cause.trigger, gauge(snapshot, setup).tokens))
            case Task.SUMMARY:
                work.summarising, work.summarising_upto = anyio.CancelScope(), jobs.settled_view(snapshot)[1]
                self._spawn(work, task, partial(self._summarise, work, cause, work.summarising))
            case Task.STANDBY:
                self._spawn(work, task, partial(self._folder.stand_by, snapshot, setup))
            case Task.WARM:
                self._spawn(work, task, partial(self._background.run, warm, snapshot.steps))
            case Task.FOLD:
                self._spawn(work, task, partial(self._fold, work, cause))

    def _spawn(self, work: _Work, task: Task, job: Callable[[], Awaitable[Standby | _Folded | None]]) -> None:
        ended = Ended(task, work.schedule.generation)

        async def run() -> None:
            try:
                self.tell(_Report(work, ended, await job()))
            except Exception as error:
                self.tell(_Report(work, ended, error))

        work.running += 1
        self.tasks.start_soon(run)

    def _reported(self, report: _Report) -> None:
        work, outcome, ended = report.work, report.outcome, isinstance(report.signal, Ended)
        work.running -= ended
        if isinstance(outcome, BaseException):
            rest = 0.0 if ended else rest_seconds(work.schedule.failures)
            self._publish(CompactionFailed(work.name, jobs.reason(outcome), rest))
        elif isinstance(outcome, Standby):
            work.standby = outcome
        elif isinstance(outcome, _Folded):
            work.standby = None
            if not self._stopping:
                self._spawn(work, Task.INDEX, partial(self._index, work.key, outcome.length))
        self._signal(work, report.signal)

    async def _index(self, key: int, length: int) -> None:
        with suppress(Exception):  # search catches up by itself
            for _ in range(length):  # each round adds at least one message
                if await self._background.run(self._store.index_some, key, _WORTH_INDEXING):
                    return

    async def _summarise(self, work: _Work, cause: Compact, scope: anyio.CancelScope) -> None:
        failure, manual = None, cause.trigger == "manual"
        with scope:
            try:
                await self._narrator.narrate(cause.session, cause.snapshot, cause.focus, manual)
            except (Exception, anyio.get_cancelled_exc_class()) as error:
                await anyio.lowlevel.checkpoint_if_cancelled()  # else the summariser cancelled only itself
                failure = error
        self.tell(_Report(work, Summarised(cause.snapshot.generation, failure is not None, manual), failure))

    async def _on_demand(self, work: _Work, demand: Compact) -> _Folded | None:
        try:
            if demand.trigger == "manual" and demand.session.setup.summarizer:
                draft = plan.begin(demand.snapshot, demand.session.setup, self._clock(), manual=True)
                if draft.folds_something(draft.tail):
                    await self._summarise(work, demand, anyio.CancelScope())
            return await self._fold(work, demand)
        except Exception as error:
            demand.reply.fail(error)
            raise
        finally:
            demand.reply.fail(Error("the runtime is closed"))

    async def _fold(self, work: _Work, cause: Compact) -> _Folded | None:
        async with work.folding:
            result = await self._folder.fold(cause.session, cause.snapshot, cause.trigger, work.standby)
        cause.reply.keep(result)
        return _Folded(cause.snapshot.length) if result.messages_removed else None


def _pressure(news: Threshold) -> Pressure | None:
    snapshot, setup = news.snapshot, news.session.setup
    try:
        require_room(snapshot, setup)
    except WindowTooSmall:  # no compaction would help; `request` says so
        return None
    lacks_summary = bool(setup.summarizer) and not jobs.is_fresh(snapshot)
    span = min(setup.budget, setup.policy.working_tokens or setup.budget)
    pressure = Pressure(snapshot.generation, news.level, news.tokens, span, lacks_summary)
    return None if news.level == "ok" else pressure
