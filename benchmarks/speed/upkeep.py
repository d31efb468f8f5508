"""What a server pays beside its steps: memory, events, reopening and search."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from pathlib import Path

import ebbtide

from ..harness.common import Config, Row, Table, in_child, ms, resident_mb, scratch_file, timed
from ..harness.contenders import conversation
from ..harness.workload import Workload

_WINDOW = 128_000
_QUERIES = {"words": "why must the ledger outlive the socket", "name": "src/module_0_3.py"}


async def measure(config: Config) -> list[Table]:
    count = config.pick(500, 30)
    sizes = config.pick((10_000, 100_000, 2_000_000), (10_000, 200_000))
    return [
        Table(
            "memory",
            "Growth of a fresh process's resident memory, for each conversation that is loaded and idle.",
            [await in_child(_memory, config, count, size) for size in (0, 10_000)],
        ),
        Table(
            "events",
            "Deliveries a second while 20 conversations do nothing but request(), each of which publishes an "
            "event. Making the requests is in the time; the row with no subscriber shows their cost.",
            [await _events(config, subscribers) for subscribers in (0, 1, 10, 100)],
        ),
        Table(
            "reopening and search",
            f"A log of this size behind a {_WINDOW:,}-token window. Reopening is runtime.get() and the first "
            "request in a new runtime. The first search finishes the index; the other figures are medians.",
            [await _stored(config, size) for size in sizes],
        ),
    ]


async def _memory(config: Config, count: int, size: int) -> Row:
    workload = Workload(config.corpus)
    with scratch_file() as path:
        async with ebbtide.Runtime(path) as runtime:
            marks = []
            for batch in (count // 5, count):  # the first fills the caches that all conversations share
                for _ in range(batch):
                    await conversation(runtime, workload.history(size))
                gc.collect()
                marks.append(resident_mb())
    return {"history": size, "conversations": count, "each_kb": 1000 * (marks[1] - marks[0]) / count}


async def _events(config: Config, subscribers: int) -> Row:
    workload, requests = Workload(config.corpus), config.pick(150, 10)

    async def ask(chat: ebbtide.Conversation) -> None:
        for _ in range(requests):
            await chat.request()

    async def listen(events: AsyncIterator[ebbtide.Event], expected: int) -> int:
        """How many it missed."""
        seen = missed = 0
        while seen + missed < expected:
            if isinstance(event := await anext(events), ebbtide.Lagged):
                missed += event.missed
            else:
                seen += 1
        return missed

    async with ebbtide.Runtime(":memory:") as runtime, AsyncExitStack() as stack:
        chats = [await conversation(runtime, workload.history(0)) for _ in range(20)]
        total = requests * len(chats)
        feeds = [
            await stack.enter_async_context(runtime.subscribe(ebbtide.RequestAssembled))
            for _ in range(subscribers)
        ]
        start = time.perf_counter()
        async with asyncio.timeout(60):
            ends = await asyncio.gather(*(listen(feed, total) for feed in feeds), *map(ask, chats))
        seconds, missed = time.perf_counter() - start, sum(ends[:subscribers])
    return {
        "subscribers": subscribers,
        "published_per_s": total / seconds,
        "delivered_per_s": (total * subscribers - missed) / seconds,
        "missed": missed,
    }


async def _stored(config: Config, size: int) -> Row:
    history, repeats = Workload(config.corpus).history(size), config.pick(7, 2)
    first, searches = [], {kind: [] for kind in _QUERIES}
    with scratch_file() as path:
        async with ebbtide.Runtime(path) as runtime:
            chat = await conversation(runtime, history[:1], _WINDOW)
            for at in range(1, len(history), 10):
                await chat.append(*history[at : at + 10])
                await chat.request()
            await chat.settle()
            await timed(first, chat.search(_QUERIES["words"]))
            for kind in [*_QUERIES] * repeats:
                assert await timed(searches[kind], chat.search(_QUERIES[kind])) or kind == "words"
        reopenings = [await reopen_seconds(path, chat.id) for _ in range(repeats)]
    return {
        "log_tokens": size,
        "reopen_ms": ms(reopenings),
        "first_search_ms": ms(first),
        **{f"search_by_{kind}_ms": ms(times) for kind, times in searches.items()},
    }


async def reopen_seconds(path: Path, id: str) -> float:
    async with ebbtide.Runtime(path) as runtime:
        start = time.perf_counter()
        await (await runtime.get(id)).request()
        return time.perf_counter() - start
