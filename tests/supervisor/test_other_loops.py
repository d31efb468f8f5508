"""A runtime belongs to the loop and the process that opened it, and says so to any other."""

import asyncio
import os
import subprocess
import sys

import anyio
import anyio.from_thread
import anyio.to_thread
import pytest

import ebbtide
from support import HANG, Agent
from support.fake import Turn, user

pytestmark = pytest.mark.anyio

FORKS = """
import asyncio, os, signal, sys, warnings
import ebbtide

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # Python's own, about the threads

async def in_child(runtime, chat):
    for call in (chat.status, chat.request, lambda: chat.append(said), lambda: runtime.delete("chat")):
        try:
            await call()
        except ebbtide.Error as error:
            print(error, flush=True)

async def main():
    async with ebbtide.Runtime(sys.argv[1], tokenizer="estimate") as runtime:
        chat = await runtime.conversation("chat", format="openai-chat", model="m", window=8_000)
        await chat.append(said)
        await chat.request()
        if not (child := os.fork()):
            signal.alarm(int(sys.argv[2]))
            try:
                asyncio.run(in_child(runtime, chat))
            finally:
                os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, "the child hung"
        assert await chat.append(said) == [1]

said = {"role": "user", "content": "Hello."}
asyncio.run(main())
"""


async def enter(manager):
    async with manager:
        pass


@pytest.mark.parametrize("other", ["asyncio", "trio"])
async def test_every_call_from_another_loop_is_refused(runtime, other):
    agent = await Agent.open(runtime)
    chat, said = agent.chat, user("anthropic", "Hello.")
    await chat.append(said)
    request = await agent.request()
    response = agent.provider.respond(request.params, Turn("Hi."))
    calls = {
        "conversation": lambda: Agent.open(runtime, id="new", system="You are new."),
        "get": lambda: runtime.get("chat"),
        "conversations": runtime.conversations,
        "delete": lambda: runtime.delete("chat"),
        "subscribe": lambda: enter(runtime.subscribe()),
        "append": lambda: chat.append(said),
        "long append": lambda: chat.append(*[said] * 500),
        "sync": lambda: chat.sync([said, said]),
        "request with options": lambda: chat.request(options={"max_tokens": 9}),
        "record": lambda: chat.record(request, response),
        "tool_result": lambda: chat.tool_result("a", "ok"),
        "pin": lambda: chat.pin("rule", "Be brief. " * 1_000),
        "search": lambda: chat.search("Hello"),
        "fork": lambda: chat.fork("copy"),
        "turn": lambda: enter(chat.turn()),
        **{
            name: getattr(chat, name)
            for name in ("request", "status", "history", "compact", "settle", "clear")
        },
    }

    async def elsewhere():
        for name, call in calls.items():
            with anyio.fail_after(HANG), pytest.raises(ebbtide.Error, match="loop"):
                await call()
                pytest.fail(f"{name} went through")

    await anyio.to_thread.run_sync(lambda: anyio.run(elsewhere, backend=other))
    assert await runtime.conversations() == ["chat"]
    assert await chat.history() == [said]
    assert (await agent.reply("Still here.")).done


async def test_a_thread_may_hand_its_call_to_the_runtimes_loop(runtime):
    agent = await Agent.open(runtime)
    assert await anyio.to_thread.run_sync(anyio.from_thread.run, agent.say, "Hello.") == [0]


def test_a_later_loop_in_the_same_thread_is_refused_too():
    """As when a synchronous framework keeps one loop for start-up and runs each request in a new one."""
    runtime, first = ebbtide.Runtime(":memory:"), asyncio.new_event_loop()
    ready, finish = first.create_future(), first.create_future()

    async def hold():
        async with runtime:
            ready.set_result(await Agent.open(runtime))
            await finish

    holder = first.create_task(hold())
    try:
        agent = first.run_until_complete(ready)
        with pytest.raises(ebbtide.Error, match="loop"):
            asyncio.run(asyncio.wait_for(agent.say("Hello."), HANG))
    finally:
        finish.set_result(None)
        first.run_until_complete(holder)
        first.close()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_and_the_parent_goes_on(tmp_path):
    command = [sys.executable, "-c", FORKS, str(tmp_path / "db"), str(HANG)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * HANG)
    assert (done.returncode, done.stderr) == (0, "")
    assert ["fork" in line for line in done.stdout.splitlines()] == [True] * 4
