"""A large store: a page of `find`, a page of a long history, and requests during a sweep."""

import random
import time
from contextlib import closing, nullcontext
from typing import Any

import ebbtide
from ebbtide.recall.log_reader import searchable_text
from ebbtide.stores import open_store

from ..harness.common import Config, Row, Table, freeze_heap, ms, scratch_file, timed
from ..harness.contenders import SETTINGS, Ours
from ..harness.postgres import scratch_schema
from ..harness.workload import Workload

_START, _OWNERS = 1_800_000_000.0, 5_000
PAGES = (
    "100,000 conversations of 5,000 owners, written at random times. "
    "A page has up to 100 items. One history has 100,000 messages, and its reader has not loaded it."
)
SWEEP = (
    "Steps of one conversation, before and while its runtime deletes 10,000 idle ones. The oldest tenth of "
    "the conversations above expire."
)


async def measure(config: Config) -> list[Table]:
    pages, sweeps = [], []
    with scratch_file() as path, scratch_schema(config.postgres) if config.postgres else nullcontext() as url:
        for name, store in {"SQLite": str(path), "PostgreSQL": url}.items():
            if store:
                size = config.pick(100_000, 300)
                await _fill(store, size)
                pages += [{"store": name, **row} for row in await _pages(store, size, config.pick(50, 2))]
                sweeps += [
                    {"store": name, **row} for row in await _sweep(store, size, Workload(config.corpus))
                ]
    return [Table("catalogue", PAGES, pages), Table("sweep", SWEEP, sweeps)]


async def _fill(location: str, size: int) -> None:
    """In large transactions of the store's own, where 100,000 commits would take minutes."""
    times = random.Random(0).sample(range(size), size)
    with closing(open_store(location, searchable_text, clock=lambda: _START + times.pop())) as store:

        def create(transaction: Any, numbers: range) -> None:
            for number in numbers:
                owner, era = f"user-{number % _OWNERS}", "old" if times[-1] < size // 10 else "new"
                metadata = {"owner": owner, "plan": "free" if number % 10 else "paid", "era": era}
                store._create(
                    transaction, f"{era}/{owner}/{number}", SETTINGS["format"], 0, 0, metadata, settings=b"{}"
                )

        for start in range(0, size, 5_000):
            store._database.write(lambda t, start=start: create(t, range(start, min(start + 5_000, size))))
    async with ebbtide.Runtime(location, clock=lambda: _START + size) as runtime:
        chat = await runtime.conversation("long", window=10**8, **SETTINGS)
        for start in range(0, size, 10_000):
            lines = range(start, min(start + 10_000, size))
            await chat.append(*({"role": "user", "content": f"Line {n}. " * 40} for n in lines))


async def _pages(store: str, size: int, times: int) -> list[Row]:
    async with ebbtide.Runtime(store, clock=lambda: _START + size) as runtime:
        chat, [middle] = await runtime.get("long"), await runtime.find(idle_for=size // 2, limit=1)
        calls = {
            "latest": lambda: runtime.find(),
            "from the middle on": lambda: runtime.find(after=middle),
            "prefix: one owner": lambda: runtime.find("new/user-77/"),
            "prefix: a fiftieth": lambda: runtime.find("new/user-7"),
            "prefix: a fifth": lambda: runtime.find("new/user-1"),
            "prefix: the oldest tenth": lambda: runtime.find("old/"),
            "metadata: one owner": lambda: runtime.find(metadata={"owner": "user-77"}),
            "metadata: a tenth": lambda: runtime.find(metadata={"plan": "paid"}),
            "metadata: the oldest tenth": lambda: runtime.find(metadata={"era": "old"}),
            "idle time": lambda: runtime.find(idle_for=size * 0.9),
            "history": lambda: chat.history(size // 2, size // 2 + 100),
            "entries": lambda: chat.entries(-100),
        }
        freeze_heap()
        rows = []
        for page, call in calls.items():
            samples: list[float] = []
            found = [await timed(samples, call()) for _ in range(times)]
            rows.append(
                {"page": page, "items": len(found[-1]), "p50_ms": ms(samples), "p99_ms": ms(samples, 0.99)}
            )
        return rows


async def _sweep(store: str, size: int, workload: Workload) -> list[Row]:
    rows = []
    for retention in (None, size * 0.9):
        async with ebbtide.Runtime(store, clock=lambda: _START + size, retention=retention) as runtime:
            samples, started = list[float](), time.perf_counter()
            while len(samples) < size // 200 or (
                retention and await runtime.find(idle_for=retention, limit=1)
            ):
                chat = await Ours.open(runtime, workload.history(0), 10**6)
                for _ in range(50):
                    await timed(samples, chat.step(workload.step()))
            figures = {"p50_ms": ms(samples), "p99_ms": ms(samples, 0.99), "longest_ms": ms(samples, 1)}
            rows.append({"sweeping": bool(retention), "seconds": time.perf_counter() - started, **figures})
    return rows
