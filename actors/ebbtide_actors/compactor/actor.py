"""The compactor: prepares at the warning mark, applies at the compact mark, and compacts on demand.

Summarising and compacting are separate child tasks. A compaction uses whatever summary is stored by then,
so one that is forced never waits for a model.
"""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import anyio.lowlevel
from msgspec import Struct

from ..budget.actor import Threshold
from ..budget.rules import gauge, require_room
from ..kernel.mailbox import Actor, Forget, Promise
from ..kernel.threads import Workers
from ..model.errors import Error, WindowTooSmall
from ..model.events import CompactionFailed, CompactionStarted, Event, Trigger
from ..model.view import Snapshot
from ..ports import Setup, Store
from ..transcript.actor import Transcript
from .apply import LEAST_SAVING, Folder, Standby
from .checkpoint.names import warm
from .planning import plan
from .planning.plan import CompressionResult
from .summary import jobs as summaries
from .summary.narrator import Narrator

_LONGEST_BACKOFF = 300.0
_WARM_EVERY = 0.03  # of the budget


class Compact(Struct, frozen=True):
    conversation: str
    snapshot: Snapshot
    setup: Setup
    trigger: Trigger
    focus: str | None
    reply: Promise[CompressionResult]


class Settle(Struct, frozen=True):
    """Answered once the conversation has no task; with True if it had one."""

    conversation: str
    reply: Promise[bool]


class _Ended(Struct, frozen=True):
    work: "_Work"
    task: str
    outcome: object


class _Folded(Struct, frozen=True):
    """Messages have left the window, so they are worth indexing."""

    key: int
    length: int


class _Work:
    def __init__(self, name: str, key: int) -> None:
        self.name, self.key = name, key
        self.forgotten = False
        self.latest: Threshold | None = None
        self.tasks: list[str] = []
        self.settlers: list[Promise[bool]] = []
        self.planning = anyio.Lock()
        self.summarising = anyio.CancelScope()
        self.announced = -1  # the generation for which `CompactionStarted` went out
        self.warmed = 0  # tokens at the last preparation
        self.narrated = -1  # the generation for which the summariser last succeeded
        self.failures = 0
        self.retry: tuple[float, int] = (0.0, 0)  # the time, or else the generation, of the next attempt
        self.tried = -1, 0  # the generation last planned for, and the tokens at which to try again
        self.standby: Standby | None = None
        self.stood_by = -1  # the generation for which one was planned


class Compactor(Actor[Threshold | Compact | Settle | Forget | _Ended]):
    def __init__(
        self,
        transcript: Transcript,
        narrator: Narrator,
        store: Store,
        workers: Workers,
        publish: Callable[[Event], None],
        clock: Callable[[], float],
    ) -> None:
        super().__init__()
        self._narrator, self._store, self._workers = narrator, store, workers
        self._folder = Folder(transcript, workers, clock)
        self._publish, self._clock = publish, clock
        self._work: dict[str, _Work] = {}
        self._stopping = False

    def stop(self) -> None:
        """Starts nothing more in the background."""
        self._stopping = True

    def cancel_summary(self, conversation: str) -> None:
        if work := self._work.get(conversation):
            work.summarising.cancel()

    def handle(self, message: Threshold | Compact | Settle | Forget | _Ended) -> None:
        if isinstance(message, _Ended):
            return self._ended(message.work, message.task, message.outcome)
        name = message.conversation
        work = self._work.get(name)
        if isinstance(message, Settle):
            return work.settlers.append(message.reply) if work and work.tasks else message.reply.keep(False)
        if isinstance(message, Forget):
            if work and work.tasks:
                work.latest, work.forgotten = None, True
            elif work:
                del self._work[name]
            return
        if work is None or work.key != message.snapshot.key:  # the id may have been deleted and used again
            work = self._work[name] = _Work(name, message.snapshot.key)
        work.forgotten = False
        if isinstance(message, Compact):
            self._spawn(work, "demand", partial(self._on_demand, work, message))
        else:
            work.latest = message if message.level != "ok" else None
            self._consider(work)

    def reset(self, error: Error) -> None:
        works, self._work = self._work, {}
        for work in works.values():
            work.summarising.cancel()
            for settler in work.settlers:
                settler.fail(error)

    def _consider(self, work: _Work) -> None:
        if (latest := work.latest) is None or self._stopping:
            return
        snapshot, setup = latest.snapshot, latest.setup
        try:
            require_room(snapshot, setup)
        except WindowTooSmall:  # no compaction would help; `request` says so
            return
        self._announce(work, snapshot, "threshold", latest.tokens)
        waited = self._clock() >= work.retry[0] or snapshot.generation >= work.retry[1]
        wanted = (
            setup.summarizer and work.narrated != snapshot.generation and not summaries.is_fresh(snapshot)
        )
        if wanted and waited and "summary" not in work.tasks:
            work.summarising = anyio.CancelScope()
            self._spawn(work, "summary", partial(self._summarise, work, snapshot, setup))
        if "summary" in work.tasks and work.stood_by != snapshot.generation:
            work.stood_by = snapshot.generation
            self._spawn(work, "standby", partial(self._folder.stand_by, snapshot, setup))
        if "warm" not in work.tasks and abs(latest.tokens - work.warmed) > _WARM_EVERY * setup.budget:
            work.warmed = latest.tokens
            entries = (entry for step in snapshot.steps for entry in step.all_entries())
            self._spawn(work, "warm", partial(self._workers.background.run, warm, entries))
        futile = work.tried[0] == snapshot.generation and latest.tokens < work.tried[1]
        busy = any(task in work.tasks for task in ("summary", "compact", "demand"))
        if latest.level != "warning" and not futile and not busy:
            work.tried = snapshot.generation, latest.tokens + max(1, int(LEAST_SAVING * setup.budget))
            self._spawn(work, "compact", partial(self._compact, work, snapshot, setup, "threshold"))

    def _announce(self, work: _Work, snapshot: Snapshot, trigger: Trigger, tokens: int) -> None:
        if work.announced != snapshot.generation:
            work.announced = snapshot.generation
            self._publish(CompactionStarted(work.name, trigger, tokens))

    def _spawn(self, work: _Work, task: str, job: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            try:
                outcome = await job()
            except Exception as error:
                outcome = error
            self.tell(_Ended(work, task, outcome))

        work.tasks.append(task)
        self.tasks.start_soon(run)

    def _ended(self, work: _Work, task: str, outcome: object) -> None:
        work.tasks.remove(task)
        if isinstance(outcome, Exception) and task != "index":  # search catches up by itself
            self._publish(CompactionFailed(work.name, summaries.reason(outcome)))
        elif isinstance(outcome, Standby):
            work.standby = outcome
        elif isinstance(outcome, _Folded) and not self._stopping:
            self._spawn(work, "index", partial(self._index, outcome))
        self._consider(work)
        if not work.tasks:
            for settler in work.settlers:
                settler.keep(True)
            work.settlers = []
            if work.forgotten and self._work.get(work.name) is work:
                del self._work[work.name]

    async def _index(self, folded: _Folded) -> None:
        for _ in range(folded.length):  # each round adds at least one message
            if await self._workers.background.run(self._store.index_some, folded.key):
                return

    async def _summarise(
        self, work: _Work, snapshot: Snapshot, setup: Setup, focus: str | None = None, manual: bool = False
    ) -> None:
        with anyio.CancelScope() if manual else work.summarising:
            try:
                await self._narrator.narrate(work.name, setup, snapshot, focus, manual)
            except (Exception, anyio.get_cancelled_exc_class()) as error:
                await anyio.lowlevel.checkpoint_if_cancelled()  # else the summariser cancelled only itself
                wait = min(2.0**work.failures, _LONGEST_BACKOFF)
                work.retry = self._clock() + wait, snapshot.generation + 2 ** min(work.failures, 4)
                work.failures = min(work.failures + 1, 16)
                self._publish(CompactionFailed(work.name, summaries.reason(error), wait))
                return
            work.failures = 0
        work.narrated = snapshot.generation

    async def _on_demand(self, work: _Work, demand: Compact) -> _Folded | None:
        snapshot, setup = demand.snapshot, demand.setup
        try:
            self._announce(work, snapshot, demand.trigger, gauge(snapshot, setup).tokens)
            if demand.trigger == "manual" and setup.summarizer:
                draft = plan.begin(snapshot, setup, self._clock(), manual=True)
                if draft.folds_something(draft.tail):
                    await self._summarise(work, snapshot, setup, demand.focus, manual=True)
            return await self._compact(work, snapshot, setup, demand.trigger, demand.reply)
        except Exception as error:
            demand.reply.fail(error)
            raise
        finally:
            demand.reply.fail(Error("the runtime is closed"))

    async def _compact(
        self,
        work: _Work,
        seen: Snapshot,
        setup: Setup,
        trigger: Trigger,
        reply: Promise[CompressionResult] | None = None,
    ) -> _Folded | None:
        async with work.planning:
            result = await self._folder.fold(work.name, seen, setup, trigger, work.standby)
            work.standby = None
        if reply:
            reply.keep(result)
        return _Folded(seen.key, seen.length) if result.messages_removed else None
