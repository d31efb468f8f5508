"""Wires the five actors together, and starts and stops them."""

import contextvars
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskGroup

from ebbtide_actors.budget.actor import BudgetMonitor
from ebbtide_actors.cache_planner.actor import CachePlanner
from ebbtide_actors.compactor.actor import Compact, Compactor, Settle
from ebbtide_actors.compactor.narrator import Narrator
from ebbtide_actors.compactor.plan import CompressionResult
from ebbtide_actors.errors import Error
from ebbtide_actors.events import Trigger
from ebbtide_actors.leases import Leases
from ebbtide_actors.mailbox import Actor, Forget, Promise
from ebbtide_actors.ports import Counter, Setup
from ebbtide_actors.telemetry.actor import Telemetry
from ebbtide_actors.threads import Workers
from ebbtide_actors.transcript.actor import Decide, Transcript, Written
from ebbtide_actors.view import Snapshot

from .archive import Archive
from .intake import plain
from .rendering import Rendering
from .settings import Settings, build_setup, checked
from .stores import SqlStore

_CALLS_IN_FLIGHT = 4096
_SETUPS = 128
_FLUSH_SECONDS = 30


class Host:
    def __init__(
        self,
        store: SqlStore,
        workers: Workers,
        tokenizer: tuple[str, Counter],
        clock: Callable[[], float],
        memory: int,
        max_summaries: int,
    ) -> None:
        self.store, self.workers, self.clock, self._tokenizer = store, workers, clock, tokenizer
        self.leases = Leases(store, workers.readers)
        self.telemetry = Telemetry()
        self.publish = self.telemetry.publish
        self.planner = CachePlanner(self.publish, clock)
        self.budget = BudgetMonitor(self.publish, lambda threshold: self.compactor.tell(threshold))
        self.transcript = Transcript(store, workers, memory, self.publish, self.budget.tell, self._forget)
        narrator = Narrator(self.transcript, store, self.leases, workers, max_summaries)
        self.compactor: Compactor = Compactor(self.transcript, narrator, store, workers, self.publish, clock)
        # These hold a conversation for as long as the transcript does.
        self.renderings: dict[str, tuple[object, Rendering]] = {}
        self.mirrors: dict[str, Any] = {}
        self._setups: OrderedDict[bytes, tuple[Settings, Setup]] = OrderedDict()
        self._door = anyio.Semaphore(_CALLS_IN_FLIGHT, fast_acquire=True)
        self._open = True
        # Shielded, so that cancelling the application's block leaves the actors to finish accepted writes.
        self._scope = anyio.CancelScope(shield=True)

    def start(self, tasks: TaskGroup) -> None:
        # In an empty context, so that a summariser inherits no framework's callbacks from a caller.
        contextvars.Context().run(tasks.start_soon, self._run)

    async def _run(self) -> None:
        actors: Sequence[Actor[Any]] = (
            self.transcript,
            self.budget,
            self.compactor,
            self.planner,
            self.telemetry,
        )
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.leases.keep_alive)
                for actor in actors:
                    actor.tasks = tasks
                    tasks.start_soon(actor.run, name=f"ebbtide {type(actor).__name__}")

    async def stop(self) -> None:
        self._open = False
        self.compactor.stop()
        try:
            with anyio.move_on_after(_FLUSH_SECONDS, shield=True):
                await self.transcript.flush()
                while not self.transcript.is_idle:
                    await anyio.sleep(0.002)
                await self.budget.flush()
                await self.telemetry.flush()
        except Error:  # the actors were cancelled from outside
            pass
        finally:
            self._scope.cancel()

    def _forget(self, name: str) -> None:
        self.renderings.pop(name, None)
        self.mirrors.pop(name, None)
        for actor in (self.budget, self.compactor, self.planner):
            actor.tell(Forget(name))

    def check_open(self) -> None:
        if not self._open:
            raise Error("the runtime is closed")

    async def setup(self, given: Settings) -> tuple[Settings, Setup]:
        """Equal settings share one setup, so opening a conversation again costs one encoding of them."""
        try:
            key = msgspec.json.encode(given, enc_hook=lambda item: plain(item, "settings"))
        except (TypeError, ValueError, RecursionError):
            key = msgspec.json.encode(checked(given))
        if key not in self._setups:
            settings = checked(given)
            built = await self.workers.bulk.run(build_setup, settings, *self._tokenizer)
            self._setups.setdefault(key, (settings, built))
            if len(self._setups) > _SETUPS:
                self._setups.popitem(last=False)
        self._setups.move_to_end(key)
        return self._setups[key]

    async def ask(self, name: str, setup: Setup, decide: Decide | None = None, **flags: bool) -> Written:
        """`flags` are `Command`'s."""
        await self._door.acquire()
        try:
            self.check_open()
            return await self.transcript.ask(name, setup, decide, **flags)
        finally:
            self._door.release()

    async def archive(self, name: str, setup: Setup, creates: bool = True) -> Archive:
        return Archive(self.store, (await self.ask(name, setup, creates=creates)).snapshot, setup)

    async def compact(
        self, name: str, snapshot: Snapshot, setup: Setup, trigger: Trigger, focus: str | None = None
    ) -> CompressionResult:
        reply: Promise[CompressionResult] = Promise()
        self.compactor.tell(Compact(name, snapshot, setup, trigger, focus, reply))
        return await reply.result()

    async def settle(self, name: str, setup: Setup) -> None:
        busy = True
        while busy:
            await self.ask(name, setup, watched=True)
            await self.budget.flush()
            reply: Promise[bool] = Promise()
            self.compactor.tell(Settle(name, reply))
            busy = await reply.result()
        await self.planner.flush()
        await self.telemetry.flush()
