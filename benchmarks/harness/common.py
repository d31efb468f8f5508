"""What the sections share: their settings, their tables and their instruments."""

import asyncio
import gc
import math
import multiprocessing
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
Row = dict[str, Any]
Json = dict[str, Any]

SPAWN = multiprocessing.get_context("spawn")
_TICK = 0.001


@dataclass(frozen=True)
class Config:
    quick: bool = False
    corpus: Path | None = None
    postgres: str | None = None

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full


@dataclass(frozen=True)
class Table:
    name: str
    method: str
    rows: list[Row]


def percentile(samples: Sequence[float], share: float) -> float:
    """By nearest rank, so the result is always a figure that was seen."""
    return sorted(samples)[max(0, math.ceil(share * len(samples)) - 1)]


def ms(samples: Sequence[float], share: float = 0.5) -> float:
    return percentile(samples, share) * 1000


async def timed(samples: list[float], work: Awaitable[T]) -> T:
    start = time.perf_counter()
    result = await work
    samples.append(time.perf_counter() - start)
    return result


@asynccontextmanager
async def loop_lag() -> AsyncIterator[list[float]]:
    """How late each wake-up of a 1 ms timer was, in seconds."""
    lags: list[float] = []
    running = True

    async def tick() -> None:
        while running:
            start = time.perf_counter()
            await asyncio.sleep(_TICK)
            lags.append(max(0.0, time.perf_counter() - start - _TICK))

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield lags
    finally:
        running = False
        await ticker  # not cancelled: its last tick may hold the longest stall


def freeze_heap() -> None:
    """Call it after imports, so that nobody is charged for collections that walk the peers' modules."""
    gc.collect()
    gc.freeze()


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


@contextmanager
def scratch_file(name: str = "store.db") -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ebbtide-bench-") as folder:
        yield Path(folder, name)


def run(work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    return asyncio.run(work(*args))


async def in_child(work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    """Runs `work` in a fresh process, whose heap and imports owe nothing to what ran before."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return await asyncio.wrap_future(pool.submit(run, work, *args))
