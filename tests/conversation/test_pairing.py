"""A call and its results stay together, and every call gets an answer."""

import pytest

import ebbtide
from support import HANDLE, Agent, prose, shown
from support.fake import FORMATS, assistant, extends, results, user

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("format", FORMATS)]


async def test_a_call_and_its_result_stay_or_go_together_wherever_the_tail_ends(runtime, format):
    kept = set()
    for size in (10, 60, 200, 700, 1_500):
        policy = ebbtide.Policy(min_recent_messages=1)
        agent = await Agent.open(runtime, format, id=str(size), policy=policy)
        await agent.chat.append(
            user(format, "Go."),
            *assistant(format, prose(600)),
            user(format, "Look."),
            *assistant(format, prose(size), [("c1", "run", {})]),
            *results(format, [("c1", "run", "it worked")]),
            *assistant(format, "Seen."),
            user(format, "Next."),
        )
        await agent.chat.compact()
        text = await agent.sees()
        assert ("\nit worked\n" in text) == ("\nc1\n" in text)
        kept.add("\nit worked\n" in text)
    assert kept == {True, False}


@pytest.mark.parametrize("width", [2, 10])
async def test_parallel_calls_are_one_unit_when_the_first_result_crosses_the_mark(runtime, format, width):
    agent = await Agent.open(runtime, format)
    await agent.fill(0.7, 300)
    await agent.say("Run them all.")
    first, *others = (await agent.reply("", [("run", {"path": str(at)}) for at in range(width)])).tool_calls
    await agent.chat.tool_result(first.id, f"OUT-first {prose(1_200)}")
    await agent.chat.settle()
    assert (await agent.chat.status()).compactions
    assert await agent.chat.pending_calls() == others
    for at, call in enumerate(reversed(others)):
        await agent.chat.tool_result(call.id, f"OUT-{at}")
    text = await agent.sees()
    assert text.count("OUT-") == width
    assert "interrupted" not in text


async def test_an_abandoned_call_is_closed_as_interrupted_beside_its_finished_sibling(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    _, finished = (await agent.reply("", [("run", {}), ("read_file", {})])).tool_calls
    await agent.chat.tool_result(finished.id, "FINISHED")
    await agent.say("hi")
    text = await agent.sees()
    assert text.count("interrupted") == text.count("FINISHED") == 1
    assert "unknown" in text
    assert await agent.chat.pending_calls() == []
    assert "interrupted" not in str(await agent.chat.history())


async def test_a_late_result_arrives_as_labelled_text_and_keeps_the_prefix(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    call = await agent.call()
    before = await agent.request()
    await agent.chat.tool_result(call.id, "LATE")
    after = await agent.request()
    assert extends(before.params, after.params)
    assert "LATE</tool-result>" in shown(after)


async def test_a_deferred_call_outlasts_compaction_and_restart(tmp_path, format):
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        agent = await Agent.open(runtime, format)
        await agent.say("Deploy.")
        call = await agent.call()
        await agent.chat.defer(call.id)
        text = await agent.sees()
        assert "not run yet" in text
        assert "interrupted" not in text
        await agent.talk(10, 200)
        assert (await agent.chat.compact()).messages_removed
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        agent = await Agent.open(runtime, format)
        assert await agent.chat.pending_calls() == [call]
        await agent.chat.tool_result(call.id, "APPROVED")
        assert await agent.chat.pending_calls() == []
        assert "APPROVED" in await agent.sees()


async def test_a_final_result_follows_an_interim_one_that_was_folded(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Start the job.")
    call = await agent.call()
    await agent.chat.tool_result(call.id, "pending")
    await agent.talk(10, 200)
    await agent.chat.compact()
    await agent.chat.tool_result(call.id, "FINAL")
    assert "FINAL" in await agent.sees()


async def test_a_result_sent_twice_is_stored_once(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    call = await agent.call()
    assert await agent.chat.tool_result(call.id, "ONCE") == await agent.chat.tool_result(call.id, "ONCE")
    assert (await agent.sees()).count("ONCE") == 1


async def test_an_unknown_call_id_is_refused(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    call = await agent.call()
    for attempt in (agent.chat.defer, lambda id: agent.chat.tool_result(id, "x")):
        with pytest.raises(ebbtide.InvalidMessage, match="call_id"):
            await attempt("nobody")
    assert await agent.chat.pending_calls() == [call]


async def test_a_very_long_call_id_is_kept_and_its_large_result_reads_back(runtime, format):
    agent, id, output = await Agent.open(runtime, format, window=16_000), "id/../" * 234, prose(20_000)
    await agent.chat.append(user(format, "Go."), *assistant(format, "", [(id, "run", {})]))
    await agent.chat.tool_result(id, output)
    assert await agent.chat.read(HANDLE.search(await agent.sees())[0]) == output
    assert str(await agent.chat.history()).count(id) == 2
