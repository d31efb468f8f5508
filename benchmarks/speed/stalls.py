"""The longest stall of the event loop during the heaviest single calls."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable

import ebbtide

from ..harness.common import Config, Json, Table, freeze_heap, loop_lag, ms, scratch_file, timed
from ..harness.contenders import conversation
from ..harness.workload import Workload, text_of

VIEW, BYTES = 800_000, 10_000_000
WINDOW = 1_150_000  # the view is just under the first watermark, so nothing is prepared beforehand
METHOD = (
    "The worst lateness of a 1 ms timer over all repeats, from the call until the next request is made and "
    "background work has settled. The row for nothing shows the machine's own noise. "
    "The heap is frozen after start-up, with gc.freeze()."
)


async def measure(config: Config) -> list[Table]:
    workload = Workload(config.corpus)
    calls, stalls = defaultdict(list), defaultdict(list)

    async def summarize(job: ebbtide.SummaryJob) -> str:
        return "The agent has read many modules. " * 200

    async def compact(chat: ebbtide.Conversation) -> None:
        assert (await chat.compact()).tokens_saved

    async def watch(name: str, chat: ebbtide.Conversation, call: Callable[[], Awaitable[object]]) -> None:
        async with loop_lag() as lags:
            await timed(calls[name], call())
            await chat.request()
            await chat.settle()
        stalls[name].append(max(lags))

    async def repeat(runtime: ebbtide.Runtime) -> None:
        chat = await conversation(runtime, workload.history(0))
        await watch("nothing", chat, lambda: asyncio.sleep(0.3))
        chat = await conversation(runtime, workload.history(VIEW), WINDOW)
        await watch("compacting 800k tokens", chat, lambda: compact(chat))
        chat = await conversation(runtime, workload.history(VIEW), WINDOW, summarizer=summarize)
        await watch("compacting 800k tokens with a summary", chat, lambda: compact(chat))
        many, one = _steps(workload), workload.step()
        one[-1]["output"] = "\n".join(map(text_of, _steps(workload)))
        chat = await conversation(runtime, workload.history(0), WINDOW)
        await watch("appending 10 MB, one result", chat, lambda: chat.append(*one))
        chat = await conversation(runtime, workload.history(0), WINDOW)
        await watch("appending 10 MB, many messages", chat, lambda: chat.append(*many))

    async with ebbtide.Runtime(":memory:") as runtime:  # what it imports on first use is frozen too
        await (await conversation(runtime, workload.history(0))).search("modules")
    freeze_heap()
    for _ in range(config.pick(3, 1)):
        with scratch_file() as path:
            async with ebbtide.Runtime(path) as runtime:
                await repeat(runtime)
    rows = [
        {
            "during": name,
            "call_ms": ms(calls[name]),
            "longest_stall_ms": ms(worst, 1),
            "in_the_best_repeat_ms": ms(worst, 0),
        }
        for name, worst in stalls.items()
    ]
    return [Table("stalls", METHOD, rows)]


def _steps(workload: Workload) -> list[Json]:
    items, size = [], 0
    while size < BYTES:
        items += workload.step()
        size += len(text_of(items[-1]).encode())
    return items
