"""`ebbtide serve` beside `cliff serve`: CPU and added time in a long run; memory under many streams."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from ..harness import calls
from ..harness.common import Config, Json, Row, Table, ms, scratch_file
from ..harness.corpus import long_transcripts
from ..harness.wire import Wire, replies, served, user
from ..harness.workload import Workload

OURS, PEER, DIRECT = "ebbtide serve, SQLite", "cliff serve, in memory", "no proxy"
WINDOW, REQUESTS, STREAMS = 200_000, 390, 200
_WIRE = Wire("anthropic")
RUN = (
    f"One agent's first {REQUESTS} streamed Anthropic requests, each with its whole history, go through "
    "each proxy in turn to an upstream that answers at once. With a corpus they are its longest run's. Both "
    "proxies have their defaults, for a 200k window. CPU is the whole process's, background work included."
)
CROWD = (
    f"{STREAMS} callers on two workers, whose streams are all open at once; each round adds a step to every "
    "conversation, and new callers take over every five rounds. Memory is that of both workers."
)


async def measure(config: Config) -> list[Table]:
    return [Table("gateway", RUN, await _long_run(config)), Table("streams", CROWD, await _crowd(config))]


def _recording(config: Config) -> list[Json]:
    if config.corpus:
        return max((r.messages for r in long_transcripts(config.corpus, ["anthropic"]).values()), key=len)
    workload = Workload()
    return calls.messages_of("anthropic", [workload.turn() for _ in range(REQUESTS)])


def _body(messages: list[Json]) -> bytes:
    settings = _WIRE.settings()
    body = {"model": settings["model"], "max_tokens": 4_096, "tools": settings["tools"], "stream": True}
    return json.dumps(body | {"messages": messages}).encode()


def _events(reply: Json, tokens: int) -> list[bytes]:
    usage = replies.usage("anthropic", tokens, 0, {}, len(json.dumps(reply)) // 5)
    response = replies.envelope("anthropic", _WIRE.settings()["model"], [reply], usage, None, "0", 0)
    events = replies.STREAMS["anthropic"](response, {})
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]


async def _begin(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    return response


@contextmanager
def _cliff(folder: Path, upstream: str) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    port = served.free_port()
    command = [sys.executable, "-m", "cliffcompaction", "serve", "--port", str(port), "--host", "127.0.0.1"]
    command += ["--anthropic-upstream", upstream, "--openai-upstream", upstream]
    with subprocess.Popen(
        command, env={"HOME": str(folder)}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not any(
                c.status == psutil.CONN_LISTEN for c in psutil.Process(server.pid).net_connections()
            ):
                assert server.poll() is None, "cliff serve did not start"
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}", server
        finally:
            server.terminate()


def _cpu(process: subprocess.Popen[bytes] | None) -> float:
    return sum(psutil.Process(process.pid).cpu_times()[:2]) if process else 0.0


async def _long_run(config: Config) -> list[Row]:
    messages, port = _recording(config), served.free_port()
    starts = [at for at, m in enumerate(messages) if m["role"] == "assistant" != messages[at - 1]["role"]]
    starts, upstream = starts[: config.pick(REQUESTS, 5)], f"http://127.0.0.1:{port}"

    async def handler(request: web.Request) -> web.StreamResponse:
        tokens, at = len(await request.read()) // 4, int(request.headers["x-reply"])
        response = await _begin(request)
        for event in _events(messages[at], tokens) if at >= 0 else _events({"content": "Hi."}, tokens):
            await response.write(event)
        return response

    async def send(http: aiohttp.ClientSession, url: str, body: bytes, at: int) -> float:
        start, headers = time.perf_counter(), {"x-reply": str(at), "content-type": "application/json"}
        async with http.post(f"{url}/v1/messages", data=body, headers=headers) as response:
            first = await response.content.readuntil(b"content_block_delta")
            waited = time.perf_counter() - start
            assert b"message_stop" in await response.read(), first
        return waited

    with scratch_file() as path, ExitStack() as stack:
        proxies = {
            OURS: stack.enter_context(served.gateway(path.parent, upstream, "--window", str(WINDOW))),
            PEER: stack.enter_context(_cliff(path.parent, upstream)),
            DIRECT: (upstream, None),
        }
        waits: dict[str, list[float]] = {name: [] for name in proxies}
        async with served.upstream(port, handler), aiohttp.ClientSession() as http:
            for url, _ in proxies.values():  # each loads what it needs for its first request
                await send(http, url, _body([user("anthropic", "Hello.")]), -1)
            before = {name: _cpu(process) for name, (_, process) in proxies.items()}
            for at in starts:
                body = _body(messages[:at])
                for name, (url, _) in proxies.items():
                    waits[name].append(await send(http, url, body, at))
            await asyncio.sleep(config.pick(1, 0))
            spent = {name: _cpu(process) - before[name] for name, (_, process) in proxies.items()}
    return [
        {
            "proxy": name,
            "last_body_kb": len(body) // 1_000,
            "cpu_ms": 1_000 * spent[name] / len(starts),
            "of_the_peers": spent[name] / max(spent[PEER], 1e-3),
            "added_p50_ms": ms(added := [a - b for a, b in zip(waits[name], waits[DIRECT], strict=True)]),
            "added_p99_ms": ms(added, 0.99),
        }
        for name in (OURS, PEER)
    ]


async def _crowd(config: Config) -> list[Row]:
    callers, port, workload, rows = config.pick(STREAMS, 3), served.free_port(), Workload(config.corpus), []
    everyone, replies_due = asyncio.Barrier(callers), dict[str, Json]()

    async def handler(request: web.Request) -> web.StreamResponse:
        first, *rest = _events(replies_due[request.headers["x-caller"]], len(await request.read()) // 4)
        response = await _begin(request)
        await response.write(first)
        await everyone.wait()
        await response.write(b"".join(rest))
        return response

    async def step(http: aiohttp.ClientSession, url: str, caller: str, messages: list[Json]) -> bool:
        _, replies_due[caller], result = calls.messages_of("anthropic", [workload.turn()])
        async with http.post(
            f"{url}/v1/messages", data=_body(messages), headers={"x-caller": caller}
        ) as response:
            messages += [replies_due[caller], result]
            return b"message_stop" in await response.read()

    upstream = f"http://127.0.0.1:{port}"
    with scratch_file() as path, served.gateway(path.parent, upstream, workers=2) as (url, server):
        connector = aiohttp.TCPConnector(limit=0)
        async with served.upstream(port, handler), aiohttp.ClientSession(connector=connector) as http:
            ended = []
            for turnover in range(1, config.pick(25, 2)):
                lists = {str(n): [user("anthropic", f"Task {turnover}.{n}")] for n in range(callers)}
                for _ in range(config.pick(5, 1)):
                    ended += await asyncio.gather(*(step(http, url, *pair) for pair in lists.items()))
                if turnover % config.pick(4, 1) == 0:
                    memory = sum(child.memory_info().rss for child in psutil.Process(server.pid).children())
                    rows.append(
                        {"streams": len(ended), "errors": ended.count(False), "memory_mb": memory / 1e6}
                    )
    return rows
