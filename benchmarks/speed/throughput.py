"""Steps a second, and the lag of the event loop meanwhile, by the number of conversations."""

import asyncio
import resource
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from threading import Barrier

import ebbtide

from ..harness.common import SPAWN, Config, Json, Row, Table, freeze_heap, loop_lag, ms, run
from ..harness.contenders import PEER, POSTGRES, ROOMY, Chat, Opener, Ours, contenders
from ..harness.postgres import scratch_schema
from ..harness.workload import Workload

HISTORY, TIGHT = 10_000, 20_000
METHOD = (
    "Every conversation starts at 10,000 tokens and takes its steps without a pause, all at once. The clock "
    "stops when background work has settled. Contenders take turns, PostgreSQL last; its workers are "
    f"processes that each serve their own conversations. In the compacting rows our window is {TIGHT:,} "
    "tokens, while the peer only grows. Lag is the lateness of a 1 ms timer."
)


@dataclass(frozen=True)
class Load:
    conversations: int
    steps: int  # of each conversation
    rounds: int
    window: int = ROOMY


@dataclass(frozen=True)
class Round:
    start: float
    end: float
    lags: list[float]
    compactions: int


LOADS = (Load(1, 6, 20), Load(10, 6, 4), Load(200, 6, 2), Load(1_000, 2, 1), Load(200, 8, 1, TIGHT))
QUICK_LOADS = (Load(1, 6, 1), Load(10, 6, 1), Load(200, 1, 1), Load(10, 8, 1, TIGHT))
Script = tuple[list[Json], list[list[Json]]]  # a history, and the steps that follow it


async def measure(config: Config) -> list[Table]:
    with suppress(ValueError, OSError):  # the peer keeps files open for each conversation and thread
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    workload, loads = Workload(config.corpus), config.pick(LOADS, QUICK_LOADS)
    results: dict[Load, dict[str, list[Round]]] = {load: defaultdict(list) for load in loads}
    for load in loads:
        async with contenders() as openers:
            if load is loads[0]:
                freeze_heap()
            for _ in range(load.rounds):
                scripts = _scripts(workload, load)
                for name, open in openers.items():
                    results[load][name].append(await _round(open, scripts, load.window))
    for workers in (1, 2) if config.postgres else ():
        with ProcessPoolExecutor(workers, SPAWN, _join, (SPAWN.Barrier(workers),)) as pool:
            for load in loads:
                if load.conversations >= workers:
                    name = f"{POSTGRES}, {workers} worker{'s' * (workers > 1)}"
                    results[load][name] = _shared(pool, workers, load, config)
    return [Table("throughput", METHOD, [row for load in loads for row in _rows(load, results[load])])]


def _scripts(workload: Workload, load: Load) -> list[Script]:
    return [
        (workload.history(HISTORY), [workload.step() for _ in range(load.steps)])
        for _ in range(load.conversations)
    ]


async def _round(
    open: Opener, scripts: list[Script], window: int, ready: Callable[[], object] = lambda: None
) -> Round:
    async def play(chat: Chat, steps: list[list[Json]]) -> None:
        for items in steps:
            await chat.step(items)
        await chat.settle()

    chats = await asyncio.gather(*(open(history, window) for history, _ in scripts))
    ready()
    async with loop_lag() as lags:
        start = time.monotonic()  # comparable between processes
        await asyncio.gather(*(play(chat, steps) for chat, (_, steps) in zip(chats, scripts, strict=True)))
        end = time.monotonic()
    compactions = sum(await asyncio.gather(*(chat.compactions() for chat in chats)))
    for chat in chats:
        chat.close()
    return Round(start, end, lags, compactions)


def _rows(load: Load, results: dict[str, list[Round]]) -> list[Row]:
    def rate(rounds: list[Round]) -> float:
        return load.conversations * load.steps * len(rounds) / sum(one.end - one.start for one in rounds)

    return [
        {
            "conversations": load.conversations,
            "compacting": load.window == TIGHT,
            "contender": name,
            "steps_per_s": rate(rounds),
            "speed_up": rate(rounds) / rate(results[PEER]),
            "lag_p99_ms": ms(lags := [lag for one in rounds for lag in one.lags], 0.99),
            "lag_max_ms": ms(lags, 1),
            "compactions": sum(one.compactions for one in rounds),
        }
        for name, rounds in results.items()
    ]


def _shared(pool: ProcessPoolExecutor, workers: int, load: Load, config: Config) -> list[Round]:
    """A round lasts from the first worker's start to the last one's end."""
    share = replace(load, conversations=load.conversations // workers)
    with scratch_schema(config.postgres) as url:
        by_worker = list(pool.map(partial(run, _work, url, share, config), range(workers)))
    return [
        Round(
            min(part.start for part in parts),
            max(part.end for part in parts),
            [lag for part in parts for lag in part.lags],
            sum(part.compactions for part in parts),
        )
        for parts in zip(*by_worker, strict=True)
    ]


_barrier: Barrier


def _join(barrier: Barrier) -> None:
    global _barrier  # a barrier can only be handed to a process as it starts
    _barrier = barrier
    freeze_heap()


async def _work(url: str, load: Load, config: Config, seed: int) -> list[Round]:
    try:
        workload = Workload(config.corpus, seed)
        async with ebbtide.Runtime(url) as runtime:
            open = partial(Ours.open, runtime)
            return [
                await _round(open, _scripts(workload, load), load.window, _barrier.wait)
                for _ in range(load.rounds)
            ]
    except BaseException:
        _barrier.abort()  # or the other worker would wait for ever
        raise
