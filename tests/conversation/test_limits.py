"""The stated limits: up to them all works, and past them nothing is stored."""

import pytest

import ebbtide
from ebbtide.formats.normalize import MAX_CALL_ID_LENGTH, MAX_ID_LENGTH, MAX_MESSAGE_BYTES, MAX_NESTING
from support import Agent
from support.fake import FORMATS, assistant, user

pytestmark = pytest.mark.anyio


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = {"in": value}
    return value


@pytest.fixture
async def agent(runtime):
    return await Agent.open(runtime)


async def test_a_message_over_the_size_limit_is_refused_with_those_beside_it(agent):
    block = {"type": "text", "text": "x" * (MAX_MESSAGE_BYTES // 8)}
    for content in ("x" * MAX_MESSAGE_BYTES, [block] * 100_000):
        with pytest.raises(ebbtide.LimitExceeded, match=r"messages\[1\]"):
            await agent.chat.append(user("anthropic", "fine"), user("anthropic", content))
    assert await agent.chat.history() == []


async def test_nesting_up_to_the_limit_is_stored_compacted_and_read_back(agent):
    await agent.say("Go.")
    await agent.use(nested(MAX_NESTING - 10), "read_file", nested(MAX_NESTING - 10))
    await agent.talk(8)
    assert (await agent.chat.compact()).messages_removed
    assert [hit.index for hit in await agent.chat.search("core")] in ([1, 2], [2, 1])


async def test_deeper_nesting_and_cycles_are_refused_wherever_they_come_in(runtime, agent):
    cycle = []
    cycle += [cycle, cycle]
    await agent.say("Go.")
    call = await agent.call()
    for value in (nested(MAX_NESTING + 2), nested(5_000), cycle):
        for attempt in (
            lambda value: agent.chat.append({"role": "user", "content": "x", "extra": value}),
            lambda value: agent.chat.tool_result(call.id, value),
            lambda value: agent.chat.sync([{"role": "user", "content": "Go.", "extra": value}]),
            lambda value: agent.chat.request(options={"metadata": value}),
            lambda value: Agent.open(runtime, tools=[{"name": "deep", "input_schema": value}]),
        ):
            with pytest.raises(ebbtide.LimitExceeded, match="nested"):
                await attempt(value)
    assert len(await agent.chat.history()) == 2


@pytest.mark.parametrize("depth", [500, 100_000])
async def test_deep_json_inside_a_models_arguments_does_not_wedge_the_conversation(runtime, depth):
    agent = await Agent.open(runtime, "openai-chat")
    (message,) = assistant("openai-chat", "", [("c1", "read_file", {})])
    message["tool_calls"][0]["function"]["arguments"] = "[" * depth + "]" * depth
    await agent.chat.append(user("openai-chat", "Go."), message)
    await agent.chat.tool_result("c1", "text")
    await agent.talk(12, 600)
    assert (await agent.chat.status()).compactions


async def test_ids_and_keys_work_up_to_their_length_limit(runtime, agent):
    attempts = (
        lambda id: Agent.open(runtime, id=id),
        lambda id: agent.say("hi", key=id),
        lambda id: agent.chat.pin(id, "text"),
        runtime.get,
        runtime.delete,
        agent.chat.fork,
    )
    for attempt in attempts:
        await attempt("潮" * MAX_ID_LENGTH)
        with pytest.raises(ebbtide.LimitExceeded):
            await attempt("潮" * (MAX_ID_LENGTH + 1))
        for bad in ("", 7, "\ud800"):
            with pytest.raises(ebbtide.InvalidMessage):
                await attempt(bad)
    assert len(await agent.chat.history()) == 1


@pytest.mark.parametrize("format", FORMATS)
async def test_a_call_id_works_up_to_its_length_limit(runtime, format):
    agent, id = await Agent.open(runtime, format, window=100_000), "c" * MAX_CALL_ID_LENGTH
    await agent.say("Go.")
    with pytest.raises(ebbtide.LimitExceeded):
        await agent.chat.append(*assistant(format, "", [(id + "c", "run", {})]))
    await agent.chat.append(*assistant(format, "", [(id, "run", {})]))
    await agent.chat.tool_result(id, "it ran")
    assert "it ran" in await agent.sees()


async def test_numbers_that_json_cannot_hold_are_refused_and_large_ones_survive(agent):
    with pytest.raises(ebbtide.InvalidMessage, match="extra"):
        await agent.chat.append({"role": "user", "content": "x", "extra": float("nan")})
    message = {"role": "user", "content": "x", "extra": [2**70, -(2**70), 1e308]}
    await agent.chat.append(message)
    assert await agent.chat.history() == [message]
