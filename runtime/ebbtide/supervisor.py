"""Wires the five actors together, and starts and stops them."""

import contextvars
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel
import msgspec
from anyio.abc import TaskGroup

from ebbtide_actors.budget.actor import BudgetMonitor
from ebbtide_actors.cache_planner.actor import CachePlanner
from ebbtide_actors.compactor.actor import Compact, Compactor, Settle
from ebbtide_actors.compactor.planning.plan import CompressionResult
from ebbtide_actors.compactor.summary.narrator import Narrator
from ebbtide_actors.kernel.leases import Leases
from ebbtide_actors.kernel.mailbox import Actor, Forget, Promise
from ebbtide_actors.kernel.memory import Memory, Shelf
from ebbtide_actors.kernel.threads import Workers
from ebbtide_actors.model.errors import Error
from ebbtide_actors.model.events import Trigger
from ebbtide_actors.model.message import Json
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.ports import Counter, Setup
from ebbtide_actors.telemetry.actor import Telemetry
from ebbtide_actors.transcript.actor import Decide, Transcript, Written

from .assembler.render import Rendering
from .conversation.settings import build_setup, checked
from .conversation.stored_settings import Settings
from .formats.normalize import plain
from .recall.log_reader import Archive
from .stores import SqlStore

T = TypeVar("T")

_CALLS_IN_FLIGHT = 4096
_COPIES_IN_A_SETUP, _BYTES_PER_SETUP = 4, 20_000
_SETTLE_ROUNDS = 100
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
        self.leases = Leases(store, workers)
        self.telemetry = Telemetry()
        self.publish = self.telemetry.publish
        self.planner = CachePlanner(self.publish, clock)
        self.budget = BudgetMonitor(self.publish, lambda threshold: self.compactor.tell(threshold))
        bound = Memory(memory)
        self.transcript = Transcript(
            store, workers, bound, self.publish, self.budget.tell, self._forget, self._outdate
        )
        narrator = Narrator(self.transcript, store, self.leases, workers, max_summaries)
        self.compactor: Compactor = Compactor(self.transcript, narrator, store, workers, self.publish, clock)
        self.renderings = Shelf[str, Rendering](bound)
        self.mirrors = Shelf[str, tuple[object, list[Json], int]](bound)
        self._setups = Shelf[bytes, tuple[Settings, Setup]](bound)
        self._lookups: WeakValueDictionary[str, anyio.Semaphore] = WeakValueDictionary()
        self._home = os.getpid(), anyio.lowlevel.current_token().native_token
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
        self._outdate(name)
        for actor in (self.budget, self.planner):
            actor.tell(Forget(name))

    def _outdate(self, name: str) -> None:
        self.renderings.drop(name)
        self.mirrors.drop(name)

    def check_open(self) -> None:
        if not self._open:
            raise Error("the runtime is closed")

    def check_caller(self) -> None:
        """Anywhere else, no actor would hear the call, and it would wait for ever."""
        if os.getpid() != self._home[0]:
            raise Error("this runtime belongs to another process; open one after the fork, in each worker")
        if anyio.lowlevel.current_token().native_token is not self._home[1]:
            raise Error("this runtime belongs to another event loop; call it from the one that opened it")

    async def setup(self, given: Settings) -> tuple[Settings, Setup]:
        """Equal settings share one setup, so opening a conversation again costs one encoding of them."""
        try:
            encoded = msgspec.json.encode(given, enc_hook=lambda item: plain(item, "settings"))
        except (TypeError, ValueError, RecursionError):
            encoded = msgspec.json.encode(checked(given))
        key = hashlib.sha256(encoded).digest()
        if not (found := self._setups.get(key)):
            settings = checked(given)
            built = await self.workers.bulk.run(build_setup, settings, *self._tokenizer)
            found = self._setups.get(key) or (settings, built)
            self._setups.put(key, found, _COPIES_IN_A_SETUP * len(encoded) + _BYTES_PER_SETUP)
        return found

    async def ask(self, name: str, setup: Setup, decide: Decide | None = None, **flags: bool) -> Written:
        """`flags` are `Command`'s."""
        await self._door.acquire()
        try:
            self.check_open()
            return await self.transcript.ask(name, setup, decide, **flags)
        finally:
            self._door.release()

    async def archive(self, name: str, setup: Setup) -> Archive:
        return Archive(self.store, (await self.ask(name, setup)).snapshot, setup)

    async def look_up(self, name: str, function: Callable[..., T], *args: Any) -> T:
        """For work that may search. One at a time for a conversation, which so leaves a thread to others."""
        async with self._lookups.setdefault(name, anyio.Semaphore(1)):
            found = await self.workers.searchers.run(function, *args)
        return found

    async def compact(
        self, name: str, snapshot: Snapshot, setup: Setup, trigger: Trigger, focus: str | None = None
    ) -> CompressionResult:
        reply: Promise[CompressionResult] = Promise()
        self.compactor.tell(Compact(name, snapshot, setup, trigger, focus, reply))
        return await reply.result()

    async def settle(self, name: str, setup: Setup) -> None:
        for _ in range(_SETTLE_ROUNDS):  # other callers may keep making work
            await self.ask(name, setup, watched=True)
            await self.budget.flush()
            reply: Promise[bool] = Promise()
            self.compactor.tell(Settle(name, reply))
            if not await reply.result():
                break
        await self.planner.flush()
        await self.telemetry.flush()
