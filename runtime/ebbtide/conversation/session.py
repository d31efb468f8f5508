"""One conversation under one handle's settings: what every call works on."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec import Struct

from ebbtide_actors.kernel.mailbox import Flush
from ebbtide_actors.kernel.memory import Memory, Shelf
from ebbtide_actors.messages import Settle
from ebbtide_actors.model.metadata import Update
from ebbtide_actors.model.setup import Counter, Setup
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript.commands import Decide, Read, Write, Written

from ..assembler.wire import Wire
from ..formats.normalize import plain
from ..recall.log_reader import LogReader
from ..supervisor import Supervisor
from .mirror import Mirror
from .settings import build_setup, checked
from .stored_settings import Settings

T = TypeVar("T")

_COUNT_INLINE = 4_000  # characters
_COPIES_IN_A_SETUP, _BYTES_PER_SETUP = 4, 20_000
_SETTLE_ROUNDS = 100  # other callers may keep making work


class Session(Struct, frozen=True, eq=False):
    supervisor: Supervisor
    sessions: "Sessions"
    name: str
    settings: Settings
    setup: Setup
    wire: Wire  # the setup's, with all that the actors do not need of it
    metadata: Update = {}

    async def read(self) -> Snapshot:
        return (await self.supervisor.command(Read(self))).snapshot

    async def write(self, decide: Decide, off_loop: bool = False) -> Written:
        return await self.supervisor.command(Write(self, decide, off_loop))

    async def log(self) -> LogReader:
        return LogReader(self.supervisor.store, await self.read(), self.setup)

    async def in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await self.supervisor.workers.bulk.run(function, *args)

    async def look_up(self, function: Callable[..., T], *args: Any) -> T:
        """For work that may search. One at a time for a conversation, which so leaves a thread to others."""
        async with self.supervisor.searches.setdefault(self.name, anyio.Semaphore(1)):
            found = await self.supervisor.workers.searchers.run(function, *args)
        return found

    async def count(self, text: str) -> int:
        return (
            self.setup.count(text)
            if len(text) < _COUNT_INLINE
            else await self.in_thread(self.setup.count, text)
        )

    async def settle(self) -> None:
        for _ in range(_SETTLE_ROUNDS):
            await self.write(lambda _: None)  # so that the budget monitor has a look
            await self.supervisor.budget.ask(Flush())
            if not await self.supervisor.compactor.ask(Settle(self.name)):
                break
        await self.supervisor.telemetry.ask(Flush())


class Sessions:
    """Equal settings share one setup, so opening a conversation again costs one encoding of them."""

    def __init__(self, supervisor: Supervisor, memory: Memory, tokenizer: tuple[str, Counter]) -> None:
        self.supervisor, self._tokenizer = supervisor, tokenizer
        self._setups = Shelf[bytes, tuple[Settings, Setup, Wire]](memory)
        self.mirrors = Shelf[str, Mirror](memory)

    async def open(self, name: str, given: Settings, metadata: Update, /, **overrides: Any) -> Session:
        """`overrides` are fields of the setup that do not follow from `given`."""
        try:
            encoded = msgspec.json.encode(given, enc_hook=lambda item: plain(item, "settings"))
        except (TypeError, ValueError, RecursionError):
            encoded = msgspec.json.encode(checked(given))
        key = hashlib.sha256(encoded).digest()
        if not (found := self._setups.get(key)):
            settings = checked(given)
            built = await self.supervisor.workers.bulk.run(build_setup, settings, *self._tokenizer)
            found = self._setups.get(key) or (settings, *built)
            self._setups.put(key, found, _COPIES_IN_A_SETUP * len(encoded) + _BYTES_PER_SETUP)
        settings, setup, wire = found
        return Session(
            self.supervisor, self, name, settings, msgspec.structs.replace(setup, **overrides), wire, metadata
        )
