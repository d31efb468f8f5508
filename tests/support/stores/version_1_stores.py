"""Whole stores that the last release of format version 1 wrote, and what that release answered about them.

The three version_1_*.xz files stand for the stores that users have, so they do not change. To write them:

    PYTHONPATH=RELEASE/runtime:RELEASE/actors:tests pg_virtualenv -t python -m support.stores.version_1_stores
"""

import json
import lzma
import re
import subprocess
import tempfile
from pathlib import Path

import anyio
import msgspec

import ebbtide
from ebbtide.stores import schema
from support import HANDLE, Agent, Clock, prose
from support.fake import FORMATS, FakeProvider, tool

from .direct import connect
from .fixtures import location

WINDOW = 8_000
NOW = Clock().now + 60  # after every message, and soon enough that no cache has gone cold
QUERIES = ("otters", "needle_in.the_log", "latest")
SECRET = "qzxsecret"  # in every credential
SIGNED = {"model": "claude-opus-5-5", "options": {"max_tokens": 500, "thinking": {"type": "adaptive"}}}
_MCP = {"type": "mcp", "server_label": "files", "server_url": "https://mcp.invalid/sse"}
_HEADERS = {"Ocp-Apim-Subscription-Key": f"{SECRET}-apim", "Helicone-Auth": f"Bearer {SECRET}-helicone"}
WITH_CREDENTIALS = {
    "hosted tool": {
        "format": "openai-responses",
        "tools": [
            tool("openai-responses", "run"),
            {**_MCP, "authorization": f"{SECRET}-oauth", "headers": {"X-Tenant": f"{SECRET}-tenant"}},
        ],
    },
    "gateway": {
        "format": "anthropic",
        "system": prose(2_000),  # so that the settings spill into pages of their own
        "options": {
            "max_tokens": 500,
            "extra_headers": {**_HEADERS, "anthropic-beta": "files-api-2025-04-14"},
            "extra_query": {"key": f"{SECRET}-query"},
        },
    },
    "bedrock": {
        "format": "openai-chat",
        "options": {"temperature": 0.5, "extra_body": {"aws_secret_access_key": f"{SECRET}-aws"}},
    },
    "proxied": {"format": "gemini", "options": {"http_options": {"headers": _HEADERS}}},
}


def _file(name):
    return Path(__file__).with_name(f"version_1_{name}.xz")


def _unpacked(name):
    return lzma.decompress(_file(name).read_bytes())


def restore(url):
    """Puts a version 1 store into an empty database, or at a path."""
    if url.startswith("postgres"):
        with connect(url) as raw:
            raw.execute(_unpacked("postgres.sql"))
    else:
        Path(url).write_bytes(_unpacked("sqlite"))  # the file itself, with whatever lies in its unused space


def answers():
    """By conversation, what `observe` gave under that release. It was the same on both stores."""
    return json.loads(_unpacked("answers.json"))


async def observe(chat):
    """Its request comes after the reads, since that closes the pending calls."""
    exported = await chat.export()
    seen = {
        "history": await chat.history(),
        "times": exported["times"],
        "pending": await chat.pending_calls(),
        "status": await chat.status(),
        "evidence": await chat.evidence(),
        "found": {query: [hit.index for hit in await chat.search(query)] for query in QUERIES},
        "request": (await chat.request()).params,
    }
    handles = sorted(set(HANDLE.findall(json.dumps(seen["request"]))))
    seen["handles"] = {handle: await chat.read(handle) for handle in handles}
    return json.loads(msgspec.json.encode(seen))


async def _write_long(runtime, clock, format):
    async def summarise(job):
        return f"They talked about foxes in {format}."

    provider = FakeProvider(format, window=WINDOW, ratio=1.1, clock=clock)
    resources = {"guide": "Otters are protected."}
    agent = await Agent.open(
        runtime, format, id=format, provider=provider, summarizer=summarise, resources=resources
    )
    chat = agent.chat
    await agent.say("Tell me about otters. 你好", key="first")
    await agent.reply("They swim.", reasoning="Otters, then.")
    await chat.pin("language", "Answer in French.")
    await chat.pin("dropped", "Answer in verse.")
    for round in range(2):
        await agent.use(f"RETRIES = {round}\n{prose(60, round)}", "read_file", f"config_{round}.py")
        await agent.use(f"{prose(20, round)}\n" * 200 + "needle_in.the_log", path=f"log_{round}")
        await agent.use("No such file", path="missing", is_error=True)
        await chat.settle()
        await agent.talk(7, 200)
        await chat.compact()
        await chat.settle()
        clock.now += 1.25
    await chat.search("otters")  # what follows is not in the index
    await chat.fork(f"{format} early fork", 4)
    await agent.use(f"{prose(20, 2)}\n" * 400, path="the latest log")
    await agent.request()
    await chat.settle()
    await chat.fork(f"{format} fork")
    await chat.unpin("dropped")  # the last base; the rest is in the journal
    await agent.say("What is the latest?", key="last")
    await chat.request(context="It is noon.")
    reply = await agent.reply("Looking.", [("run", {"path": path}) for path in "abc"])
    await chat.tool_result(reply.tool_calls[0].id, "done")
    await chat.defer(reply.tool_calls[1].id)
    await chat.settle()


async def _write(url):
    clock = Clock()
    async with ebbtide.Runtime(url, clock=clock) as runtime:
        await (await Agent.open(runtime, id="deleted")).say("This leaves a gap in the keys.")
        for format in FORMATS:
            await _write_long(runtime, clock, format)
        await runtime.delete("deleted")
        await Agent.open(runtime, id="empty")

        rewound = await Agent.open(runtime, id="rewound \0 会话", policy=ebbtide.Policy(keep_turns=3))
        await rewound.talk(8, 200)
        await rewound.chat.compact()  # without a summariser
        await rewound.chat.rewind(14)
        await rewound.exchange("And otters?")

        provider = FakeProvider("anthropic", window=WINDOW, binds_reasoning=True)
        signed = await Agent.open(runtime, id="signed", provider=provider, **SIGNED)
        await signed.say("Run it.")
        [call] = (await signed.reply("", [("run", {})], "I should run it.")).tool_calls
        await signed.chat.tool_result(call.id, "ok")

        for id, settings in WITH_CREDENTIALS.items():
            agent = await Agent.open(runtime, id=id, **settings)
            await agent.exchange("Hello, otters.")
            await agent.say("Go on.")
        await agent.chat.fork("proxied fork")

    async with ebbtide.Runtime(url, clock=lambda: NOW) as runtime:
        dump = _dump(url)
        return dump, {id: await observe(await runtime.get(id)) for id in await runtime.conversations()}


def _dump(url):
    if not url.startswith("postgres"):
        return Path(url).read_bytes()
    command = ["pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
    script = subprocess.run(command, check=True, capture_output=True).stdout
    # Without psql's own commands, and without settings that another version of the server may not know.
    return re.sub(rb"(?m)^(\\|--|SET ).*\n", b"", script)


def _main():
    import conftest  # noqa: F401  (finds tiktoken's vocabulary)

    assert schema.VERSION == 1, "put the release on PYTHONPATH"
    with tempfile.TemporaryDirectory() as folder, location("postgres", Path(folder)) as url:
        file, answered = anyio.run(_write, f"{folder}/store.db")
        script, answered_too = anyio.run(_write, url)
    assert answered == answered_too
    files = {"sqlite": file, "postgres.sql": script, "answers.json": json.dumps(answered).encode()}
    for name, content in files.items():
        _file(name).write_bytes(lzma.compress(content))


if __name__ == "__main__":
    _main()
