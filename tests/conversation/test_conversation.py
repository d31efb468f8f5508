"""Appending, requesting, recording and reopening."""

import copy

import anyio
import pytest

import ebbtide
from support import HANG, Agent, as_bytes, prose, shown
from support.fake import FORMATS, Turn, assistant, extends, messages_of, user

pytestmark = pytest.mark.anyio
every_format = pytest.mark.parametrize("format", FORMATS)


async def test_append_returns_indices_and_keeps_its_own_copy(runtime):
    chat = (await Agent.open(runtime)).chat
    first, second = user("anthropic", "one"), {"role": "user", "content": "two", "unknown": {"z": 1, "a": 2}}
    assert await chat.append(first, second) == [0, 1]
    expected = copy.deepcopy([first, second])
    second["unknown"]["z"] = (await chat.history())[0]["content"] = "changed"
    assert repr(await chat.history()) == repr(expected)


async def test_a_repeated_key_changes_nothing_even_after_a_restart(tmp_path):
    for _ in range(2):
        async with ebbtide.Runtime(tmp_path / "db") as runtime:
            agent = await Agent.open(runtime)
            assert await agent.say("once", key="post-1") == [0]
            assert await agent.say("twice", key="post-2") == [1]
            assert await agent.say("once", key="post-1") == [0]
            assert len(await agent.chat.history()) == 2


async def test_simultaneous_retries_of_a_key_store_one_message(runtime):
    agent, other = await Agent.open(runtime), await Agent.open(runtime, id="other")
    async with anyio.create_task_group() as tasks:
        for target in (agent, other) * 5:
            tasks.start_soon(lambda target=target: target.say("once", key="post"))
    assert await agent.chat.history() == await other.chat.history() == [user("anthropic", "once")]


async def test_a_key_is_free_again_once_its_message_is_rewound(runtime):
    agent = await Agent.open(runtime)
    await agent.say("first", key="post")
    await agent.chat.clear()
    assert await agent.say("again", key="post") == [0]
    assert await agent.chat.history() == [user("anthropic", "again")]


@pytest.mark.parametrize(
    ("format", "message", "field"),
    [
        ("anthropic", "hello", r"messages\[1\]"),
        ("anthropic", {"role": "robot", "content": "x"}, "role"),
        ("anthropic", {"role": "user"}, "content"),
        ("anthropic", {"role": "user", "content": [{"type": "text", "text": 3}]}, r"content\[0\].text"),
        ("anthropic", {"role": "user", "content": "x", "extra": object()}, "extra"),
        ("openai-chat", {"role": "tool", "content": "x"}, "tool_call_id"),
        ("openai-chat", {"role": "tool", "tool_call_id": "nobody", "content": "x"}, "nobody"),
        ("openai-responses", {"type": "function_call", "name": "run", "arguments": "{}"}, "call_id"),
        ("gemini", {"role": "user", "parts": 3}, "parts"),
    ],
)
async def test_a_malformed_message_names_its_field_and_stores_nothing(runtime, format, message, field):
    chat = (await Agent.open(runtime, format)).chat
    with pytest.raises(ebbtide.InvalidMessage, match=field):
        await chat.append(user(format, "fine"), message)
    assert await chat.history() == []


@every_format
async def test_a_reopened_conversation_gives_the_same_next_request(tmp_path, format):
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        agent = await Agent.open(runtime, format)
        await agent.chat.pin("rule", "Use tabs.")
        await agent.talk(12, 600)
        await agent.say("Read it.")
        await agent.use(prose(9_000))
        await agent.call()
        await agent.request(context="It is noon.")
        await agent.chat.settle()
        before, status = await agent.request(), await agent.chat.status()
        assert status.compactions
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        for chat in (await runtime.get("chat"), (await Agent.open(runtime, format)).chat):
            after = await chat.request()
            assert (as_bytes(after), after.tokens) == (as_bytes(before), before.tokens)
            assert await chat.status() == status


async def test_conversations_are_listed_fetched_and_deleted(runtime):
    for id in ("a", "b"):
        await (await Agent.open(runtime, id=id)).say(id)
    await runtime.delete("a")
    assert await runtime.conversations() == ["b"]
    assert await runtime.get("a") is None
    assert await (await Agent.open(runtime, id="a")).chat.history() == []


async def test_an_unknown_model_asks_for_its_window(runtime):
    with pytest.raises(ValueError, match="window"):
        await runtime.conversation("chat", format="openai-chat", model="home-made")
    assert await runtime.conversations() == []


async def test_editing_a_request_does_not_change_the_next(runtime):
    agent = await Agent.open(runtime, "openai-chat")
    await agent.talk(2)
    await agent.say("Next.")
    request = await agent.request()
    before = as_bytes(request)
    for message in request.params["messages"]:
        message["content"] = "scribbled"
    request.params["tools"].clear()
    assert as_bytes(await agent.request()) == before


@every_format
async def test_recording_twice_stores_once_and_a_rival_reply_conflicts(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("hi")
    request = await agent.request()
    response = agent.provider.respond(request.params, Turn("Hello."))
    reply = await agent.chat.record(request, response)
    status = await agent.chat.status()
    assert await agent.chat.record(request, response) == reply
    with pytest.raises(ebbtide.Conflict):
        await agent.chat.record(request, agent.provider.respond(request.params, Turn("Other.")))
    assert await agent.chat.status() == status


@every_format
async def test_a_message_sent_in_flight_follows_the_reply_and_its_results(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("FIRST")
    request = await agent.request()
    await agent.say("MEANWHILE")
    response = agent.provider.respond(request.params, Turn("REPLY", [("run", {})]))
    reply = await agent.chat.record(request, response)
    await agent.chat.tool_result(reply.tool_calls[0].id, "RESULT")
    order = ["FIRST", "REPLY", "RESULT", "MEANWHILE"]
    assert sorted(order, key=(await agent.sees()).index) == order
    assert (await agent.chat.history())[1] == user(format, "MEANWHILE")


async def test_a_reply_is_not_done_while_a_user_message_is_unanswered(runtime):
    agent = await Agent.open(runtime)
    await agent.say("first")
    request = await agent.request()
    await agent.say("second")
    assert not (await agent.chat.record(request, agent.provider.respond(request.params))).done
    assert (await agent.reply()).done


@every_format
async def test_context_stays_in_the_view_but_is_neither_history_nor_goal(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Plan the trip.")
    first = await agent.request(context="User request: it is noon.")
    assert "it is noon" in str(messages_of(first.params)[-1])
    assert as_bytes(await agent.request(context="User request: it is noon.")) == as_bytes(first)
    await agent.exchange("And then?")
    await agent.say("Go on.")
    assert extends(first.params, (await agent.request(context="It is one.")).params)
    assert "noon" not in str(await agent.chat.history())
    await agent.talk(10)
    await agent.chat.compact()
    assert "Plan the trip." in await agent.checkpoint()
    assert "it is noon" not in await agent.checkpoint()


async def test_context_arrives_whole_with_the_request_that_it_pushes_over_the_limit(runtime):
    agent = await Agent.open(runtime)
    await agent.fill(0.65)
    await agent.say("What does the page say?")
    page = prose(1_800, 77)
    text = shown(await agent.request(context=page))
    assert page in text
    assert "What does the page say?" in text


@pytest.mark.parametrize("format", ["anthropic", "openai-chat", "openai-responses"])
async def test_a_system_message_keeps_its_place_when_the_user_speaks_again(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.chat.append(user(format, "first"), {"role": "system", "content": "Be brief."})
    before = await agent.request()
    await agent.say("second")
    assert extends(before.params, (await agent.request()).params)


@every_format
async def test_a_reply_cut_off_while_reasoning_leaves_later_requests_valid(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Think hard.")
    request = await agent.request()
    await agent.chat.record(request, agent.provider.respond(request.params, Turn("", (), "Hm.", "length")))
    await agent.reply("Now I know.", reasoning="Aha.")
    assert (await agent.exchange("Thanks.")).done


async def test_turns_are_held_one_at_a_time(runtime):
    agent = await Agent.open(runtime, "openai-chat")

    async def take_turn(text):
        async with agent.chat.turn():
            await agent.exchange(text, text.upper())

    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks:
            for text in "abc":
                tasks.start_soon(take_turn, text)
    said = [message["content"] for message in await agent.chat.history()]
    assert sorted(zip(said[::2], said[1::2], strict=True)) == [("a", "A"), ("b", "B"), ("c", "C")]


async def test_status_parts_add_up(runtime):
    agent = await Agent.open(runtime, resources={"notes": prose(300)})
    await agent.chat.append(user("anthropic", "hi"), *assistant("anthropic", "hello"))
    await agent.talk(10)
    await agent.chat.compact()
    status = await agent.chat.status()
    assert sum(status.parts.values()) == status.tokens
    assert all(status.parts[part] > 0 for part in ("system", "tools", "resources", "checkpoint", "messages"))
    assert (status.messages, status.compactions, status.budget) == (22, 1, 7_500)
