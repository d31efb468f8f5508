"""Rewinding, forking, clearing, and following a list that the caller owns."""

import anyio
import pytest

import ebbtide
from support import HANDLE, Agent, Summariser, as_bytes, prose
from support.fake import FORMATS, FakeProvider, Turn, assistant, results, user

pytestmark = pytest.mark.anyio
every_format = pytest.mark.parametrize("format", FORMATS)


def dialogue(format, *texts):
    return [assistant(format, text)[0] if at % 2 else user(format, text) for at, text in enumerate(texts)]


@every_format
async def test_regenerating_a_reply_repeats_its_request(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.talk(3)
    await agent.say("Once more.")
    before, length = await agent.request(), len(await agent.chat.history())
    await agent.use("output")
    await agent.chat.rewind(length)
    assert as_bytes(await agent.request()) == as_bytes(before)


@pytest.mark.parametrize("compacted", [False, True])
@every_format
async def test_a_rewind_to_any_length_leaves_a_valid_conversation(runtime, format, compacted):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    for _ in range(2):
        for call in (await agent.reply("Looking.", [("run", {}), ("read_file", {})], "Hm.")).tool_calls:
            await agent.chat.tool_result(call.id, "ok")
    history = await agent.chat.history()
    if compacted:
        await agent.talk(8, 200)
        assert (await agent.chat.compact()).messages_removed
    for length in range(1, len(history) + 1):
        fork = Agent(await agent.chat.fork(f"fork {length}", length), agent.provider)
        assert await fork.chat.history() == history[:length]
        await fork.reply("Again.", reasoning="Hm.")
        assert (await fork.exchange("Thanks.")).done


async def test_a_rewind_behind_the_checkpoint_leaves_no_trace_of_what_went(runtime):
    agent = await Agent.open(runtime, summarizer=Summariser("They chose the zeppelin."))
    await agent.exchange("Plan a trip.")
    await agent.exchange("Never mind the train, take the zeppelin.")
    await agent.use(f"zeppelin {prose(5_000)}", "read_file")
    handle = HANDLE.search(await agent.sees())[0]
    await agent.talk(12)
    await agent.chat.compact()
    await agent.chat.rewind(2)
    await agent.say("By bus, then.")
    assert "zeppelin" not in await agent.sees()
    assert await agent.chat.search("zeppelin") == await agent.chat.evidence() == []
    with pytest.raises(ebbtide.UnknownHandle):
        await agent.chat.read(handle)


async def test_a_rewind_within_the_tail_keeps_the_checkpoint(runtime):
    agent = await Agent.open(runtime, summarizer=Summariser())
    await agent.talk(30)
    await agent.chat.compact()
    checkpoint = await agent.checkpoint()
    assert "The story so far." in checkpoint
    await agent.talk(2)
    await agent.chat.rewind(61)
    assert await agent.checkpoint() == checkpoint


async def test_a_rewind_to_the_edge_of_the_checkpoint_keeps_the_request_being_worked_on(runtime):
    agent = await Agent.open(runtime)
    await agent.exchange("Hello.")
    task = f"Now migrate the database. {prose(400)}"
    await agent.say(task)
    for step in range(14):
        await agent.use(prose(200, step))
    length = len(await agent.chat.history())
    await agent.say("Forget that.")
    await agent.chat.compact()
    await agent.chat.rewind(length)
    assert task in await agent.sees()


async def test_a_rewind_of_a_long_log_still_fits(runtime):
    agent = await Agent.open(runtime)
    await agent.chat.append(*dialogue("anthropic", *(f"Line {at}. {prose(100, at)}" for at in range(400))))
    await agent.request()
    await agent.chat.rewind(301)
    text = await agent.sees()
    assert "Line 300." in text
    assert "Line 301." not in text


async def test_rewinding_a_result_makes_its_call_pending_again(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    call = await agent.call()
    await agent.chat.rewind(await agent.chat.tool_result(call.id, "wrong"))
    assert await agent.chat.pending_calls() == [call]


async def test_rewinding_a_late_result_does_not_leave_a_deferred_call_forgotten(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    call = await agent.call()
    await agent.chat.defer(call.id)
    await agent.exchange("Any news?")
    await agent.chat.rewind(await agent.chat.tool_result(call.id, "wrong"))
    assert await agent.chat.pending_calls() == [call]


async def test_a_rewind_drops_a_deferred_call_that_was_folded(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    await agent.chat.defer((await agent.call()).id)
    await agent.talk(12)
    await agent.chat.compact()
    await agent.chat.rewind(1)
    assert await agent.chat.pending_calls() == []


async def test_a_deep_rewind_does_not_revive_calls_that_were_given_up(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    await agent.call()
    await agent.talk(12)
    await agent.chat.compact()
    await agent.chat.rewind(6)
    assert await agent.chat.pending_calls() == []


async def test_a_rewind_never_replays_reasoning_bound_to_context_that_went(runtime):
    provider = FakeProvider("anthropic", binds_reasoning=True)
    agent = await Agent.open(runtime, model="claude-opus-5-5", provider=provider)
    await agent.say("Go.")
    request = await agent.request(context="It is noon.")
    await agent.say("Meanwhile.")
    await agent.chat.record(request, provider.respond(request.params, Turn("Yes.", reasoning="Hm.")))
    await agent.reply("And yes.", reasoning="Hm.")
    for length in (3, 2, 1):
        await agent.chat.rewind(length)
        assert "Go." in await agent.sees()


async def test_a_rewind_into_a_tool_round_that_lost_its_reasoning_is_valid(runtime):
    provider = FakeProvider("gemini", binds_reasoning=True)
    agent = await Agent.open(runtime, "gemini", model="gemini-4-pro", provider=provider)
    await agent.say("Go.")
    index = await agent.use("it ran")
    await agent.reply()
    await agent.chat.pin("rule", "Use tabs.")
    await agent.chat.rewind(index + 1)
    assert "it ran" in await agent.sees()


@pytest.mark.parametrize("length", [-1, 3, 1.5])
async def test_a_length_outside_the_log_is_refused(runtime, length):
    agent = await Agent.open(runtime)
    await agent.exchange("hi")
    with pytest.raises(ValueError, match="length"):
        await agent.chat.rewind(length)
    with pytest.raises(ValueError, match="length"):
        await agent.chat.fork("other", length)
    assert await runtime.conversations() == ["chat"]


async def test_a_reply_to_a_rewound_request_conflicts(runtime):
    agent = await Agent.open(runtime)
    await agent.say("old")
    request = await agent.request()
    await agent.chat.clear()
    await agent.say("new")
    with pytest.raises(ebbtide.Conflict):
        await agent.chat.record(request, agent.provider.respond(request.params))


async def test_clear_keeps_pins_and_nothing_else(runtime):
    agent, fresh = await Agent.open(runtime, summarizer=Summariser()), await Agent.open(runtime, id="fresh")
    await agent.talk(12)
    await agent.chat.pin("rule", "Use tabs.")
    await agent.chat.compact()
    await agent.chat.clear()
    await fresh.chat.pin("rule", "Use tabs.")
    assert await agent.say("hi") == await fresh.say("hi") == [0]
    assert await agent.sees() == await fresh.sees()


async def test_a_fork_starts_the_same_and_outlives_its_source(runtime):
    agent, output = await Agent.open(runtime), prose(5_000)
    await agent.talk(12)
    await agent.chat.compact()
    await agent.use(output)
    fork = Agent(await agent.chat.fork("fork"), agent.provider)
    assert as_bytes(await fork.request()) == as_bytes(await agent.request())
    with pytest.raises(ebbtide.Conflict):
        await agent.chat.fork("fork")
    await fork.say("Only here.")
    assert "Only here." not in await agent.sees()
    await runtime.delete("chat")
    assert await fork.chat.read(HANDLE.findall(await fork.sees())[-1]) == output


@every_format
async def test_sync_appends_only_what_is_new(runtime, format):
    chat, messages = (await Agent.open(runtime, format)).chat, dialogue(format, *"abcde")
    assert await chat.sync(messages[:3]) == [0, 1, 2]
    assert await chat.sync(messages[:3]) == []
    assert await chat.sync(messages) == [3, 4]
    assert await chat.history() == messages


async def test_sync_refuses_a_list_that_diverges_unless_told_to_follow(runtime):
    chat = (await Agent.open(runtime)).chat
    first, edited = dialogue("anthropic", *"abc"), dialogue("anthropic", *"aXcd")
    await chat.sync(first)
    for other in (edited, first[:1]):
        with pytest.raises(ebbtide.Conflict, match=r"messages\[1\]"):
            await chat.sync(other)
    assert await chat.history() == first
    assert await chat.sync(edited, rewind=True) == [1, 2, 3]
    assert await chat.history() == edited


async def test_rival_syncs_of_the_same_edit_store_it_once(runtime):
    chat, edited = (await Agent.open(runtime)).chat, dialogue("anthropic", *"aXcd")
    await chat.sync(dialogue("anthropic", *"abc"))
    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(lambda: chat.sync(edited, rewind=True))
    assert await chat.history() == edited
    assert await chat.sync(edited[:1], rewind=True) == []
    assert await chat.history() == edited[:1]


async def test_sync_notices_a_message_edited_in_place(runtime):
    chat, messages = (await Agent.open(runtime)).chat, dialogue("anthropic", *"abc")
    await chat.sync(messages)
    messages[1]["content"][0]["text"] = "edited"
    with pytest.raises(ebbtide.Conflict):
        await chat.sync(messages)


async def test_sync_ignores_cache_markers_that_move(runtime):
    chat, messages = (await Agent.open(runtime)).chat, dialogue("anthropic", *"abc")
    await chat.sync(messages[:2])
    messages[1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    assert await chat.sync(messages) == [2]


@pytest.mark.parametrize("bad", [{"role": "robot"}, *results("anthropic", [("nobody", "run", "x")])])
async def test_sync_drops_nothing_for_a_list_that_it_cannot_store(runtime, bad):
    chat, messages = (await Agent.open(runtime)).chat, dialogue("anthropic", *"abc")
    await chat.sync(messages)
    with pytest.raises(ebbtide.InvalidMessage, match=r"messages\[1\]"):
        await chat.sync([messages[0], bad], rewind=True)
    assert await chat.history() == messages


async def test_sync_names_a_bad_message_by_its_place_in_the_list(runtime):
    chat, messages = (await Agent.open(runtime)).chat, dialogue("anthropic", *"abc")
    await chat.sync(messages)
    with pytest.raises(ebbtide.InvalidMessage, match=r"messages\[3\]"):
        await chat.sync([*messages, *results("anthropic", [("nobody", "run", "x")])])


@pytest.mark.parametrize("given", ["", {}, None])
async def test_sync_takes_nothing_but_a_list_for_an_empty_one(runtime, given):
    chat = (await Agent.open(runtime)).chat
    await chat.sync(dialogue("anthropic", "a"))
    with pytest.raises(ebbtide.InvalidMessage, match="messages"):
        await chat.sync(given, rewind=True)
    assert len(await chat.history()) == 1


async def test_sync_follows_recorded_replies_across_compactions(runtime):
    agent, messages = await Agent.open(runtime), []
    for turn in range(20):
        messages.append(user("anthropic", prose(500, turn)))
        assert await agent.chat.sync(messages) == [2 * turn]
        await agent.reply("Done.")
        messages += assistant("anthropic", "Done.")
    assert (await agent.chat.status()).compactions
    assert await agent.chat.history() == messages
