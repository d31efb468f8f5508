"""Wires the five actors together, and starts and stops them."""

import contextvars
import os
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from ebbtide_actors.budget.actor import BudgetMonitor
from ebbtide_actors.cache_planner.actor import CachePlanner
from ebbtide_actors.compactor.actor import Compactor
from ebbtide_actors.compactor.apply import Folder
from ebbtide_actors.compactor.summary.narrator import Narrator
from ebbtide_actors.kernel.leases import Leases
from ebbtide_actors.kernel.mailbox import Actor, Flush
from ebbtide_actors.kernel.memory import Memory, Shelf
from ebbtide_actors.kernel.threads import Workers
from ebbtide_actors.messages import Stop
from ebbtide_actors.model.errors import Error
from ebbtide_actors.telemetry.actor import Telemetry
from ebbtide_actors.transcript.actor import Transcript
from ebbtide_actors.transcript.commands import Command, Drain, Evict, Written

from .assembler.render import Rendering
from .stores import SqlStore
from .stores.expiry import Sweeper

_CALLS_IN_FLIGHT = 4096
_FLUSH_SECONDS = 30


class Supervisor:
    def __init__(
        self,
        store: SqlStore,
        workers: Workers,
        clock: Callable[[], float],
        memory: Memory,
        max_summaries: int,
        retention: float | None,
    ) -> None:
        self.store, self.workers, self.clock, self.leases = store, workers, clock, Leases(store, workers)
        self.telemetry = Telemetry()
        publish = self.publish = self.telemetry.publish
        self.planner = CachePlanner(publish, clock)
        self.budget = BudgetMonitor(publish, self.planner.tell, lambda news: self.compactor.tell(news))
        self.transcript = Transcript(store, workers, memory, publish, self.budget.tell)
        narrator = Narrator(
            self.transcript, store, self.leases, workers.bulk, anyio.Semaphore(max_summaries), clock
        )
        folder = Folder(self.transcript, workers, clock, store)
        self.compactor: Compactor = Compactor(folder, narrator, publish)
        self._sweeper = Sweeper(
            store, workers.sweeper, clock, retention, lambda name: self.transcript.tell(Evict(name))
        )
        # What the callers' side keeps for each conversation. No actor reads it.
        self.renderings = Shelf[str, Rendering](memory)
        self.searches: WeakValueDictionary[str, anyio.Semaphore] = WeakValueDictionary()
        self.runs: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self.token = anyio.lowlevel.current_token()
        self._home = os.getpid(), self.token.native_token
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
                if not self.store.read_only:
                    tasks.start_soon(self._sweeper.run)
                for actor in actors:
                    actor.tasks = tasks
                    tasks.start_soon(actor.run, name=f"ebbtide {type(actor).__name__}")

    async def stop(self) -> None:
        self._open = False
        self.compactor.tell(Stop())
        try:
            with anyio.move_on_after(_FLUSH_SECONDS, shield=True):
                await self.transcript.ask(Drain())
                await self.budget.ask(Flush())
                await self.telemetry.ask(Flush())
        except Error:  # the actors were cancelled from outside
            pass
        finally:
            self._scope.cancel()

    def check_caller(self) -> None:
        """Anywhere else, no actor would hear the call, and it would wait for ever."""
        if os.getpid() != self._home[0]:
            raise Error("this runtime belongs to another process; open one after the fork, in each worker")
        if anyio.lowlevel.current_token().native_token is not self._home[1]:
            raise Error("this runtime belongs to another event loop; call it from the one that opened it")
        if not self._open:
            raise Error("the runtime is closed")

    async def command(self, command: Command) -> Written:
        """The door: mailboxes have no bound, so callers queue here."""
        await self._door.acquire()
        try:
            if not self._open:
                raise Error("the runtime is closed")
            return await self.transcript.ask(command)
        finally:
            self._door.release()
