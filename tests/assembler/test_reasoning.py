"""Signed reasoning is replayed while it is valid, and removed whole once it is not."""

import json

import pytest

import ebbtide
from support import Agent, as_bytes, prose
from support.fake import FORMATS, STAND_IN_SIGNATURE, FakeProvider, Turn, assistant, extends, results, tool

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
MANUAL = {"max_tokens": 1_500, "thinking": {"type": "enabled", "budget_tokens": 1_024}}
ADAPTIVE = {"max_tokens": 500, "thinking": {"type": "adaptive"}}
BINDING = {
    "adaptive": (A, {"model": "claude-opus-5-6", "options": ADAPTIVE}),
    "manual": (A, {"model": "claude-opus-5-6", "options": MANUAL}),
    "responses": (R, {"model": "gpt-6.2"}),
    "gemini": (G, {"model": "gemini-4-pro"}),
}
binding = pytest.mark.parametrize(("format", "settings"), BINDING.values(), ids=BINDING)


async def bound(runtime, format, settings, **more):
    provider = FakeProvider(format, window=8_000, binds_reasoning=True)
    return await Agent.open(runtime, format, provider=provider, **settings | more)


async def step(agent, number, tokens=150):
    reply = await agent.reply("", [("run", {"path": f"{number}.py"})], reasoning=f"Thought {number}.")
    await agent.chat.tool_result(reply.tool_calls[0].id, f"Result {number}. {prose(tokens, number)}")


@binding
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_long_turn_is_accepted_across_every_kind_of_edit(runtime, format, settings, anyio_backend):
    agent, seen = await bound(runtime, format, settings), []
    await agent.say("Port the parser.")
    for number in range(150):
        if number == 40:
            await agent.chat.pin("rule", "Never touch the lexer.")
        elif number == 70:
            agent = await bound(runtime, format, settings, system="You are terse.")
        elif number == 100:
            agent = await bound(
                runtime, format, settings, system="You are terse.", tools=[tool(format, "run")]
            )
        elif number == 120:
            await agent.chat.unpin("rule")
        before = agent.provider.last
        await step(agent, number)
        seen.append(agent.provider.reasoning_seen)
        if before and extends(before, agent.provider.last):
            assert seen[-1] == seen[-2] + 1
        if number:
            assert f"Result {number - 1}." in json.dumps(agent.provider.last)
    assert (await agent.chat.status()).compactions >= 3
    assert sum(map(bool, seen)) >= 120


@binding
async def test_stale_reasoning_goes_whole_and_for_good(tmp_path, format, settings):
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        agent = await bound(runtime, format, settings)
        for number in range(6):
            await agent.say(prose(400, number))
            await agent.reply("Noted.", reasoning=f"Old thought {number}.")
        assert (await agent.chat.compact()).messages_removed
        await agent.say("And now?")
        assert "Old thought" not in as_bytes(await agent.request())
        await agent.reply("This.", reasoning="New thought.")
        await agent.say("Thanks.")
        request = await agent.request()
        assert agent.provider.reasoning_seen == 1
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        agent = await bound(runtime, format, settings)
        assert extends(request.params, (await agent.request()).params)
        assert "Old thought 5." in json.dumps(await agent.chat.history())


@binding
async def test_a_reply_in_flight_during_an_edit_loses_its_reasoning(runtime, format, settings):
    agent = await bound(runtime, format, settings)
    await agent.say("Go.")
    request = await agent.chat.request()
    response = agent.provider.respond(request.params, Turn("", [("run", {})], "Hm."))
    await agent.chat.pin("rule", "Be brief.")
    (call,) = (await agent.chat.record(request, response)).tool_calls
    await agent.chat.tool_result(call.id, "the outcome")
    assert "the outcome" in await agent.sees()
    assert agent.provider.reasoning_seen == 0


async def test_a_model_that_does_not_bind_keeps_its_reasoning_through_an_edit(runtime):
    agent = await Agent.open(runtime, A, options=MANUAL)
    await agent.say("Go.")
    await step(agent, 0)
    await agent.chat.pin("rule", "Be brief.")
    await agent.request()
    assert agent.provider.reasoning_seen == 1


async def test_a_round_cut_off_from_its_opening_thought_is_closed(runtime):
    agent = await Agent.open(runtime, A, options=MANUAL)
    await agent.say("Go.")
    await step(agent, 0)
    for number in range(8):  # without interleaved thinking, only the first reply of a turn has any
        await agent.chat.append(*assistant(A, "", [(f"c{number}", "run", {})]))
        await agent.chat.tool_result(f"c{number}", f"Outcome {number}. {prose(400, number)}")
    assert (await agent.chat.compact()).messages_removed
    assert "Outcome 7." in await agent.sees()


async def test_a_signed_block_without_text_is_replayed(runtime):
    agent = await bound(runtime, *BINDING["adaptive"])
    await agent.say("Go.")
    await agent.reply("Yes.", reasoning="")
    await agent.say("Sure?")
    await agent.request()
    assert agent.provider.reasoning_seen == 1


async def test_gemini_gets_a_stand_in_signature_on_calls_that_it_did_not_make(runtime):
    agent = await Agent.open(runtime, G, model="gemini-3-pro-preview")
    await agent.say("Go.")
    await agent.chat.append(*assistant(G, "", [("a", "run", {}), ("b", "run", {})]))
    await agent.chat.append(*results(G, [("a", "run", "ok"), ("b", "run", "ok")]))
    assert as_bytes(await agent.request()).count(STAND_IN_SIGNATURE) == 1


@pytest.mark.parametrize(("model", "kept"), [("gemini-3-pro-preview", True), ("gemini-4-pro", False)])
async def test_geminis_signatures_follow_the_same_rule_in_the_chat_format(runtime, model, kept):
    agent = await Agent.open(runtime, C, model=model)
    await agent.say("Go.")
    (reply,) = assistant(C, "", [("a", "run", {})])
    reply["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "c2VhbGVk"}}
    await agent.chat.append(reply, *results(C, [("a", "run", "ok")]))
    await agent.reply()
    await agent.say("More.")
    assert "c2VhbGVk" in as_bytes(await agent.request())
    await agent.chat.pin("rule", "Be brief.")
    assert ("c2VhbGVk" in as_bytes(await agent.request())) == kept


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("deepseek-v4-flash", "Hm.", "Hm."),
        ("deepseek-v4-flash", None, " "),
        ("deepseek-v4-flash", "", ""),
        ("kimi-k3", "", " "),
        ("gpt-4.1", None, None),
    ],
)
async def test_reasoning_content_is_sent_where_it_is_demanded(runtime, model, given, sent):
    agent = await Agent.open(runtime, C, model=model)
    await agent.say("Go.")
    (reply,) = assistant(C, "", [("a", "run", {})])
    await agent.chat.append(reply if given is None else reply | {"reasoning_content": given})
    await agent.chat.tool_result("a", "ok")
    await agent.chat.pin("rule", "Be brief.")
    assert (await agent.request()).params["messages"][-2].get("reasoning_content") == sent
