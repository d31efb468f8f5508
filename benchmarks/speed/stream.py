"""The delay that `chat.stream` adds to each event."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from itertools import pairwise
from typing import Any

import ebbtide

from ..harness.common import Config, Row, Table, freeze_heap, ms, percentile, scratch_file
from ..harness.wire import WIRES, Wire, load_sdks
from ..harness.workload import Workload

_EVENTS_IN_READ = 20
METHOD = (
    "The time from one event to the next through chat.stream, less the same without it. The source yields "
    f"to the loop every {_EVENTS_IN_READ} events. In the compacting rows four other conversations fill and "
    "compact without a pause; their share of the loop falls on both sides, and makes the means noisy."
)


async def measure(config: Config) -> list[Table]:
    workload, rows = Workload(config.corpus), []
    length, repeats = config.pick((1_000, 6), (200, 1))
    load_sdks()
    freeze_heap()
    with scratch_file() as path:
        async with ebbtide.Runtime(path) as runtime:
            for compacting in (False, True):
                for wire in WIRES:
                    events = wire.events(1_000, {"path": "Makefile"}, length)
                    await _gaps(await wire.open(runtime), events)  # the SDKs build serialisers on first use
                    bare, ours, passes, overlapped = [], [], 0, 0
                    async with _compactions(runtime, workload) if compacting else nullcontext([]) as done:
                        while passes < repeats or (compacting and len(done) < 4 * repeats):
                            without, through = await _gaps(await wire.open(runtime), events)
                            bare += without
                            ours += through
                            passes, overlapped = passes + 1, len(done)
                    rows.append(
                        {
                            **wire.label,
                            "compacting": compacting,
                            **_delay(bare, ours),
                            "compactions": overlapped,
                        }
                    )
    return [Table("stream", METHOD, rows)]


async def _gaps(chat: ebbtide.Conversation, events: list[Any]) -> tuple[list[float], list[float]]:
    """Between events, without ebbtide and through it."""

    async def source() -> AsyncIterator[Any]:
        for number, event in enumerate(events):
            if not number % _EVENTS_IN_READ:
                await asyncio.sleep(0)
            yield event

    async def gaps(events: AsyncIterable[Any]) -> list[float]:
        return [later - earlier for earlier, later in pairwise([time.perf_counter() async for _ in events])]

    request = await chat.request(stream=True)
    bare = await gaps(source())
    async with chat.stream(request, source()) as stream:
        ours = await gaps(stream)
    assert stream.reply.tool_calls
    return bare, ours


def _delay(bare: list[float], ours: list[float]) -> Row:
    return {
        "added_p50_us": 1e6 * (percentile(ours, 0.5) - percentile(bare, 0.5)),
        "added_mean_us": 1e6 * (statistics.fmean(ours) - statistics.fmean(bare)),
        "longest_gap_ms": ms(ours, 1),
    }


@asynccontextmanager
async def _compactions(runtime: ebbtide.Runtime, workload: Workload) -> AsyncIterator[list[object]]:
    """Keeps compactions running, and lists those that have ended."""
    wire, done = Wire("openai-responses"), []
    running, under_way = True, asyncio.Event()

    async def churn() -> None:
        chat = await wire.open(runtime, window=32_000)
        while running:
            await chat.append(*(item for _ in range(8) for item in workload.step()))
            under_way.set()
            done.append(await chat.compact())

    async with asyncio.TaskGroup() as tasks:
        for _ in range(4):
            tasks.create_task(churn())
        await under_way.wait()
        try:
            yield done
        finally:
            running = False
