"""A whole model call through each real SDK: one at a time by the size of the history, and 200 at once."""

import asyncio
import resource
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import ebbtide

from ..harness import calls
from ..harness.common import Config, Json, Row, Table, freeze_heap, loop_lag, ms, scratch_file, timed
from ..harness.contenders import OURS, PEER, open_session
from ..harness.wire import MODELS, Wire, load_sdks
from ..harness.workload import Turn, Workload

CALLS = {10_000: 3, 100_000: 12, 800_000: 12}  # on one conversation, before a fresh one replaces it
CROWD, CROWD_TOKENS = 200, 40_000
ALONE = (
    "A call sends the history through the SDK to a mock transport, stores the reply, then stores its tool's "
    "result. ebbtide uses complete(). The peer reads a SQLiteSession, calls create(), and counts what is new "
    "with tiktoken. Both commit twice, at synchronous = FULL, and take turns on fresh conversations."
)
TOGETHER = f"The same calls, from {CROWD} conversations of {CROWD_TOKENS:,} tokens at once, without a pause."

Opener = Callable[[list[Json]], Awaitable[calls.Caller]]


async def measure(config: Config) -> list[Table]:
    with suppress(ValueError, OSError):  # the peer keeps files open for each conversation and thread
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    load_sdks()
    alone, together = [], []
    for wire in map(Wire, MODELS):
        async with _contenders(wire) as openers:
            workload = Workload(config.corpus)
            for size in CALLS:
                alone.append(await _alone(wire, openers, workload, size, config))
            together += await _together(wire, openers, workload, config)
    return [Table("call", ALONE, alone), Table("calls", TOGETHER, together)]


@asynccontextmanager
async def _contenders(wire: Wire) -> AsyncIterator[dict[str, Opener]]:
    client = calls.sdk_client(wire.format)
    with scratch_file() as ours, scratch_file() as theirs, closing(await open_session(theirs, [])):
        async with ebbtide.Runtime(ours) as runtime:
            yield {
                OURS: partial(calls.Ours.open, runtime, wire, client),
                PEER: partial(calls.Peer.open, theirs, wire, client),
            }


async def _alone(
    wire: Wire, openers: dict[str, Opener], workload: Workload, size: int, config: Config
) -> Row:
    samples, length = defaultdict(list), config.pick(CALLS[size], 1)
    for _ in range(config.pick((24 if size > 100_000 else 72) // length, 1)):
        warm_up, *turns = (workload.turn() for _ in range(length + 1))
        history = workload.turns(
            config.pick(size, size // 20) - sum(turn.tokens for turn in turns) // 2 - warm_up.tokens
        )
        first, *steps = calls.script(wire, history, [warm_up, *turns])
        for name, open in openers.items():
            with closing(await open(calls.messages_of(wire.format, history))) as caller:
                await caller.call(*first)
                freeze_heap()
                for step in steps:
                    await timed(samples[name], caller.call(*step))
                await caller.settle()
    ours, peer = ms(samples[OURS]), ms(samples[PEER])
    figures = {"ours_p50_ms": ours, "ours_p99_ms": ms(samples[OURS], 0.99), "peer_p50_ms": peer}
    return {"format": wire.format, "history": size, **figures, "speed_up": peer / ours}


async def _together(wire: Wire, openers: dict[str, Opener], workload: Workload, config: Config) -> list[Row]:
    async def play(caller: calls.Caller, steps: list[tuple[Turn, bytes]]) -> None:
        for step in steps:
            await caller.call(*step)
        await caller.settle()

    length, rows = config.pick(4, 1), []
    histories = [workload.turns(CROWD_TOKENS) for _ in range(config.pick(CROWD, 3))]
    scripts = [
        calls.script(wire, history, [workload.turn() for _ in range(length + 1)]) for history in histories
    ]
    for name, open in openers.items():
        callers = [await open(calls.messages_of(wire.format, history)) for history in histories]
        for caller, steps in zip(callers, scripts, strict=True):
            await caller.call(*steps[0])
        freeze_heap()
        async with loop_lag() as lags:
            start = time.perf_counter()
            await asyncio.gather(
                *(play(caller, steps[1:]) for caller, steps in zip(callers, scripts, strict=True))
            )
            rate = len(callers) * length / (time.perf_counter() - start)
        for caller in callers:
            caller.close()
        rows.append(
            {"format": wire.format, "contender": name, "calls_per_s": rate, "lag_p99_ms": ms(lags, 0.99)}
        )
    return [row | {"speed_up": row["calls_per_s"] / rows[-1]["calls_per_s"]} for row in rows]
