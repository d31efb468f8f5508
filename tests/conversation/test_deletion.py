"""A deleted conversation stays deleted until somebody adds to it."""

from contextlib import suppress

import pytest

import ebbtide
from support import Agent
from support.fake import Turn, user

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def refused(error, call):
    with pytest.raises(error):
        await call
    return True


async def check(call, holds=lambda result: not result):
    return holds(await call)


HARMLESS = {
    "status": lambda chat: check(chat.status(), lambda status: status.messages == 0),
    "history": lambda chat: check(chat.history()),
    "export": lambda chat: check(chat.export(), lambda exported: exported["messages"] == []),
    "search": lambda chat: check(chat.search("walrus")),
    "read": lambda chat: refused(ebbtide.UnknownHandle, chat.read("trh_0123456789ab")),
    "recall": lambda chat: check(chat.recall("conversation_read", {"id": 0}), lambda t: "walrus" not in t),
    "evidence": lambda chat: check(chat.evidence()),
    "pending_calls": lambda chat: check(chat.pending_calls()),
    "settle": lambda chat: check(chat.settle()),
    "compact": lambda chat: check(chat.compact(), lambda result: not result.applied_strategies),
    "clear": lambda chat: check(chat.clear()),
    "unpin": lambda chat: check(chat.unpin("rule")),
    "sync": lambda chat: check(chat.sync([])),
    "tool_result": lambda chat: refused(ebbtide.InvalidMessage, chat.tool_result("unknown", "ok")),
    "defer": lambda chat: refused(ebbtide.InvalidMessage, chat.defer("unknown")),
    "bad append": lambda chat: refused(ebbtide.InvalidMessage, chat.append({"role": "nobody"})),
}


async def used(runtime):
    agent = await Agent.open(runtime)
    await agent.chat.pin("rule", "Mind the walrus.")
    await agent.say("Find the walrus.")
    await agent.use("A walrus.", "read_file")
    return agent, await agent.call()


@pytest.mark.parametrize("name", HARMLESS)
async def test_a_call_that_adds_nothing_finds_nothing_and_creates_nothing(runtime, name):
    agent, _ = await used(runtime)
    await runtime.delete("chat")
    assert await HARMLESS[name](agent.chat)
    assert await runtime.conversations() == []
    assert await runtime.get("chat") is None


async def test_the_same_holds_after_a_delete_by_another_worker(store_url):
    async with ebbtide.Runtime(store_url) as runtime, ebbtide.Runtime(store_url) as other:
        for name, call in HARMLESS.items():
            agent, _ = await used(runtime)
            await other.delete("chat")
            assert await call(agent.chat), name
            assert await other.conversations() == [], name


@pytest.mark.parametrize("deleter", ["same", "other"])
async def test_what_was_under_way_at_the_delete_creates_nothing(store_url, deleter):
    async with ebbtide.Runtime(store_url) as runtime, ebbtide.Runtime(store_url) as other:
        agent, call = await used(runtime)
        await agent.chat.defer(call.id)
        request = await agent.request()
        await (runtime if deleter == "same" else other).delete("chat")
        await refused((ebbtide.InvalidMessage, ebbtide.Conflict), agent.chat.tool_result(call.id, "ok"))
        response = agent.provider.respond(request.params, Turn("Here."))
        await refused(ebbtide.Conflict, agent.chat.record(request, response))
        with suppress(ebbtide.Conflict):
            await agent.chat.recover(request, Exception("prompt is too long: 9000 tokens > 8000 maximum"))
        assert await other.conversations() == []


async def test_an_append_starts_afresh_with_the_handles_settings(store_url):
    async with ebbtide.Runtime(store_url) as runtime:
        agent, _ = await used(runtime)
        await runtime.delete("chat")
        await agent.chat.status()
        assert await agent.say("Hello again.") == [0]
        assert "walrus" not in await agent.sees()
        exported = await (await runtime.get("chat")).export()
        assert exported["messages"] == [user("anthropic", "Hello again.")]
        assert exported["system"] == "You are a careful engineer."


async def test_an_old_handle_sees_what_another_worker_has_started_since(store_url):
    async with ebbtide.Runtime(store_url) as runtime, ebbtide.Runtime(store_url) as other:
        agent, _ = await used(runtime)
        await runtime.delete("chat")
        assert await agent.chat.history() == []
        await (await Agent.open(other)).say("Hello again.")
        assert await agent.chat.history() == [user("anthropic", "Hello again.")]
