"""Memory and the store's size over a long life: very many conversations, and one very long one."""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path

import ebbtide

from ..harness.common import Config, Json, Row, Table, in_child, ms, resident_mb, scratch_file
from ..harness.contenders import SETTINGS
from ..harness.workload import Workload, text_of
from .upkeep import reopen_seconds

_POINTS, _AT_ONCE, _WINDOW = 5, 50, 128_000
_SHORT_RESULT = 1_200  # characters
METHOD = (
    "Default settings and a 128k window, each case in a fresh process. Each of the many conversations has "
    f"three full results; the long one's are cut to {_SHORT_RESULT:,} characters. At each point the search "
    "index is complete. The store's size includes its write-ahead log. Memory is resident; the peak is the "
    "highest reading between batches since the point before."
)


class Gauge:
    def __init__(self, case: str, path: Path) -> None:
        self._case, self._path, self._start = case, path, time.perf_counter()
        self._messages, self._text, self._peak = 0, 0, 0.0
        self.rows: list[Row] = []

    def note(self, items: list[Json]) -> list[Json]:
        self._messages += len(items)
        self._text += sum(len(text_of(item).encode()) for item in items)
        self._peak = max(self._peak, resident_mb())
        return items

    def read(self) -> None:
        store = sum(file.stat().st_size for file in self._path.parent.iterdir())
        self.rows.append(
            {
                "case": self._case,
                "seconds": time.perf_counter() - self._start,
                "messages": self._messages,
                "memory_mb": (now := resident_mb()),
                "peak_mb": max(self._peak, now),
                "text_mb": self._text / 1e6,
                "store_mb": store / 1e6,
                "store_over_text": store / self._text,
            }
        )
        self._peak = 0.0

    async def reopen(self, ids: Iterable[str]) -> list[Row]:
        self.rows[-1]["reopen_ms"] = ms([await reopen_seconds(self._path, id) for id in ids])
        return self.rows


async def measure(config: Config) -> list[Table]:
    many = await in_child(_many, config, config.pick(10_000, 250))
    return [Table("soak", METHOD, many + await in_child(_long, config, config.pick(100_000, 2_000)))]


async def _many(config: Config, count: int) -> list[Row]:
    workload = Workload(config.corpus)

    async def live(id: str) -> None:
        chat = await runtime.conversation(id, window=_WINDOW, **SETTINGS)
        await chat.append(*gauge.note(workload.history(4_500)))
        await chat.request()
        await _finish_index(chat)

    with scratch_file() as path:
        async with ebbtide.Runtime(path) as runtime:
            gauge = Gauge(f"{count:,} conversations", path)
            for done in range(_AT_ONCE, count + 1, _AT_ONCE):
                await asyncio.gather(*(live(str(number)) for number in range(done - _AT_ONCE, done)))
                if not done % (count // _POINTS):
                    gauge.read()
        return await gauge.reopen(map(str, range(0, count, count // _POINTS)))


async def _long(config: Config, length: int) -> list[Row]:
    workload = Workload(config.corpus)
    with scratch_file() as path:
        async with ebbtide.Runtime(path) as runtime:
            gauge = Gauge("one conversation", path)
            chat = await runtime.conversation("long", window=_WINDOW, **SETTINGS)
            for done in range(_AT_ONCE, length + 1, _AT_ONCE):
                steps = [item for _ in range(_AT_ONCE // 2 - 1) for item in workload.step(_SHORT_RESULT)]
                answer = {"role": "assistant", "content": f"I have read the files up to message {done}."}
                await chat.append(*gauge.note([*workload.history(0), *steps]))
                await chat.request()
                await chat.append(*gauge.note([answer]))
                if not done % (length // _POINTS):
                    await _finish_index(chat)
                    gauge.read()
        return await gauge.reopen([chat.id] * 3)


async def _finish_index(chat: ebbtide.Conversation) -> None:
    await chat.settle()
    await chat.search("nightly", limit=1)  # a search first indexes whatever is missing
