"""Every way in, on a small and on a large history, so that no slow path hides behind the step."""

import json
import subprocess
import sys
import time
from collections import defaultdict

import ebbtide

from ..harness.common import Config, Row, Table, freeze_heap, ms, scratch_file, timed
from ..harness.wire import WIRES, Wire, load_sdks, replayed
from ..harness.workload import Workload

_EVENTS = 100
_CHAT = Wire("openai-chat")


async def measure(config: Config) -> list[Table]:
    workload = Workload(config.corpus)
    sizes, repeats = config.pick(((10_000, 400_000), 9), ((10_000, 50_000), 2))
    load_sdks()
    freeze_heap()
    with scratch_file() as path:
        async with ebbtide.Runtime(path) as runtime:
            calls = [await _calls(runtime, workload, wire, size, repeats) for size in sizes for wire in WIRES]
    managers = [_manager(workload, Wire("openai-chat", sdk), size) for size in sizes for sdk in (False, True)]
    return [
        Table(
            "interfaces",
            f"Median times on a SQLite file, from the history shown. A stream has {_EVENTS} events and "
            "includes storing its reply; sync is given the whole list, with one new step; open is "
            "runtime.conversation().",
            calls,
        ),
        Table(
            "ContextManager",
            "A step is add_message, needs_compression and get_messages. Then the full window is compressed.",
            managers,
        ),
        Table(
            "command line",
            "python -m ebbtide replay --json with a 64k window, from the process's start to its end.",
            [_replay(workload, size) for size in sizes],
        ),
    ]


async def _calls(runtime: ebbtide.Runtime, workload: Workload, wire: Wire, size: int, repeats: int) -> Row:
    async def stream(request: ebbtide.Request, events: list[object]) -> ebbtide.Reply:
        async with chat.stream(request, replayed(events)) as passing:
            async for _ in passing:
                pass
        return passing.reply

    samples, settings = defaultdict(list), wire.settings()
    messages = wire.history(workload, size)
    chat = await wire.open(runtime, messages)
    await chat.sync(messages)
    for _ in range(repeats):
        messages += wire.step(workload)
        assert await timed(samples["sync"], chat.sync(messages))
    chat = await wire.open(runtime, wire.history(workload, size))
    for streams in (False, True) * repeats:
        _, arguments, text = workload.read()
        chat = await timed(samples["open"], runtime.conversation(chat.id, **settings))
        request = await timed(samples["request"], chat.request(stream=streams))
        if streams:
            reply = await timed(
                samples["stream"], stream(request, wire.events(request.tokens, arguments, _EVENTS))
            )
        else:
            reply = await timed(
                samples["record"], chat.record(request, wire.response(request.tokens, arguments))
            )
        await timed(samples["tool_result"], chat.tool_result(reply.tool_calls[0].id, text))
    await chat.settle()
    return {"history": size, **wire.label, **{f"{call}_ms": ms(times) for call, times in samples.items()}}


def _manager(workload: Workload, wire: Wire, size: int) -> Row:
    manager, steps = ebbtide.ContextManager(max_tokens=int(size * 1.5)), []
    manager.add_message(*wire.history(workload, size))
    full = False
    while not full:
        messages, start = wire.step(workload), time.perf_counter()
        manager.add_message(*messages)
        full = manager.needs_compression()
        manager.get_messages()
        steps.append(time.perf_counter() - start)
    start = time.perf_counter()
    result = manager.compress()
    return {
        "history": size,
        **wire.label,
        "step_ms": ms(steps),
        "compress_ms": 1000 * (time.perf_counter() - start),
        "tokens_saved": result.tokens_saved,
    }


def _replay(workload: Workload, size: int) -> Row:
    messages = _CHAT.history(workload, size)
    with scratch_file("conversation.json") as path:
        path.write_text(json.dumps({"model": "gpt-4.1", "messages": messages}))
        command = [sys.executable, "-m", "ebbtide", "replay", str(path), "--window", "64k", "--json"]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
    return {"history": size, "messages": len(messages), "seconds": seconds}
