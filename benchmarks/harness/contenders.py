"""ebbtide, the peer and the floor, behind one interface so that one loop times them all."""

import asyncio
import json
import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import ebbtide

from .common import Json, scratch_file
from .workload import TOOL, count, text_of

OURS, IN_MEMORY, POSTGRES = "ebbtide, SQLite", "ebbtide, memory", "ebbtide, PostgreSQL"
PEER, UNCOUNTED = "SQLiteSession + tiktoken", "SQLiteSession, no counting"
COMMIT, COUNTING = "floor: one SQLite commit", "floor: tiktoken alone"

ROOMY = 2_000_000  # a window in which no history here nears a watermark
SETTINGS: Json = {
    "format": "openai-responses",
    "model": "gpt-4.1",
    "options": {"max_output_tokens": 1_024},
    "tools": [
        {
            "type": "function",
            "name": TOOL,
            "description": "Returns a file.",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
        }
    ],
}
_FULL = 2  # as SQLite reports synchronous = FULL
_POOL_THREADS = min(32, (os.cpu_count() or 1) + 4)  # of asyncio's default executor


class Chat:
    async def step(self, items: list[Json]) -> None:
        """Stores the items and produces the next request."""
        raise NotImplementedError

    async def settle(self) -> None:
        pass

    async def compactions(self) -> int:
        return 0

    def close(self) -> None:
        pass


Opener = Callable[[list[Json], int], Awaitable[Chat]]  # from a history and a window


async def conversation(
    runtime: ebbtide.Runtime, history: list[Json], window: int = ROOMY, **settings: Any
) -> ebbtide.Conversation:
    """A new conversation that holds `history`, has made a request, and has nothing left to do."""
    chat = await runtime.conversation(uuid4().hex, window=window, **SETTINGS | settings)
    await chat.append(*history)
    await chat.request()
    await chat.settle()
    return chat


class Ours(Chat):
    def __init__(self, chat: ebbtide.Conversation) -> None:
        self._chat = chat

    @classmethod
    async def open(cls, runtime: ebbtide.Runtime, history: list[Json], window: int) -> Chat:
        return cls(await conversation(runtime, history, window))

    async def step(self, items: list[Json]) -> None:
        await self._chat.append(*items)
        request = await self._chat.request()
        assert request.body.rfind(items[-1]["call_id"].encode()) > 0

    async def settle(self) -> None:
        await self._chat.settle()

    async def compactions(self) -> int:
        return (await self._chat.status()).compactions


async def open_session(path: Path, history: list[Json]) -> Any:
    from agents import SQLiteSession  # slow to import, and the PostgreSQL workers do without it

    session = SQLiteSession(uuid4().hex, path)
    await session.add_items(history)
    # It connects once for each thread that serves it, which is no part of a step.
    await asyncio.gather(*(session.get_items(limit=1) for _ in range(2 * _POOL_THREADS)))
    await asyncio.to_thread(lambda: _check_durable(session._get_connection()))
    return session


class Peer(Chat):
    def __init__(self, session: Any, counts: bool) -> None:
        self._session, self._counts, self.tokens = session, counts, 0

    @classmethod
    async def open(cls, path: Path, counts: bool, history: list[Json], window: int) -> Chat:
        return cls(await open_session(path, history), counts)

    async def step(self, items: list[Json]) -> None:
        await self._session.add_items(items)
        if self._counts:
            self.tokens += sum(count(text_of(item)) for item in items)
        request = await self._session.get_items()
        assert request[-1]["call_id"] == items[-1]["call_id"]

    def close(self) -> None:
        self._session.close()


class Commit(Chat):
    """On the loop's own thread, so without even a hop."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (items TEXT)"
        )
        _check_durable(connection)

    async def step(self, items: list[Json]) -> None:
        with self._connection:
            self._connection.execute("INSERT INTO log VALUES (?)", [json.dumps(items)])


class Counting(Chat):
    async def step(self, items: list[Json]) -> None:
        for item in items:
            count(text_of(item))


def _check_durable(connection: sqlite3.Connection) -> None:
    found = [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")]
    if found != ["wal", _FULL]:
        raise RuntimeError(f"a fair comparison needs WAL and synchronous = FULL, not {found}")


@asynccontextmanager
async def contenders(postgres: str | None = None, floors: bool = False) -> AsyncIterator[dict[str, Opener]]:
    """Each on an empty store of its own."""

    async def reuse(chat: Chat, history: list[Json], window: int) -> Chat:
        return chat

    async with AsyncExitStack() as stack:

        def file() -> Path:
            return stack.enter_context(scratch_file())

        openers: dict[str, Opener] = {}
        for name, store in {OURS: file(), IN_MEMORY: ":memory:", POSTGRES: postgres}.items():
            if store:
                openers[name] = partial(Ours.open, await stack.enter_async_context(ebbtide.Runtime(store)))
        for name in (PEER, UNCOUNTED):
            openers[name] = partial(Peer.open, file(), name == PEER)
            # As on a live server: closing the last connection would delete the log, to be grown again.
            stack.callback((await openers[name]([], ROOMY)).close)
        if floors:
            openers[COMMIT] = partial(reuse, Commit(stack.enter_context(closing(sqlite3.connect(file())))))
            openers[COUNTING] = partial(reuse, Counting())
        yield openers
