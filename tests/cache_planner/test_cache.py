"""The cache planner, judged by a fake provider that keeps a prompt cache."""

import json

import pytest

import ebbtide
from ebbtide import CacheMissed, CompactionApplied, Policy
from support import Agent, Clock, as_bytes, collected, prose
from support.fake import FORMATS, FakeProvider, assistant, extends, messages_of, results, tool, user
from support.fake.rules import nodes

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def runtime(clock):
    async with ebbtide.Runtime(":memory:", clock=clock) as running:
        yield running


@pytest.fixture
def start(runtime, clock):
    async def start(format=A, size=2_500, window=100_000, **settings):
        provider = FakeProvider(format, window=window, clock=clock)
        settings = {"system": prose(size), "provider": provider} | settings
        return await Agent.open(runtime, format, window=window, **settings)

    return start


def markers(request):
    every = nodes([*request.params["tools"], *request.params["system"], *request.params["messages"]])
    return [node["cache_control"] for node in every if "cache_control" in node]


async def ttl_after(agent, clock, pause, turns):
    for _ in range(turns):
        clock.now += pause
        await agent.exchange(prose(100))
    await agent.say("More.")
    return (await agent.request()).cache


async def test_the_callers_markers_are_neither_stored_nor_sent(start):
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    agent = await start(
        system=[{"type": "text", "text": prose(2_000)} | MARK],
        tools=[tool(A, "run") | MARK],
        options={"max_tokens": 500, "extra_body": hour} | hour,
        resources={"guide": "Be kind."},
    )
    for _ in range(3):
        await agent.chat.append({"role": "user", "content": [{"type": "text", "text": "Hi"} | hour]})
        await agent.reply()
    await agent.chat.append(*assistant(A, "", [(id, "run", {}) for id in "abc"]))
    (answer,) = results(A, [(id, "run", [{"type": "text", "text": "ok"} | MARK]) for id in "abc"])
    await agent.chat.append(answer | {"content": [block | MARK for block in answer["content"]]})
    request = await agent.request()
    assert markers(request) == [{"type": "ephemeral"}] * 4
    assert as_bytes(request).count("cache_control") == 4
    assert "cache_control" not in json.dumps(await agent.chat.history())


async def test_an_argument_named_like_a_marker_is_left_alone(start):
    agent = await start()
    await agent.chat.append(user(A, "Go."), *assistant(A, "", [("a", "run", MARK)]))
    assert (await agent.chat.pending_calls())[0].arguments == MARK


async def test_a_step_longer_than_the_look_back_still_hits(start):
    agent = await start()
    await agent.say(prose(1_000))
    reply = await agent.reply("", [("run", {"path": str(n)}) for n in range(30)])
    for call in reply.tool_calls:
        await agent.chat.tool_result(call.id, "ok")
    assert (await agent.reply()).usage.cache_read_tokens == reply.usage.input_tokens


async def test_a_small_request_is_not_cached(start):
    agent = await start(size=20, recall=False)
    await agent.say("Hi")
    request = await agent.request()
    assert (request.cache.mode, request.cache.reason, markers(request)) == (
        "off",
        "below-cache-threshold",
        [],
    )
    await agent.say(prose(1_100))
    assert (await agent.request()).cache.mode == "explicit"
    choosy = await start(size=20, recall=False, model="claude-haiku-4-5")
    assert (await choosy.request()).cache.reason == "below-cache-threshold"


async def test_the_key_names_the_prefix_and_not_the_conversation(start):
    async def key(id, **resources):
        agent = await start(R, id=id, resources=resources)
        await agent.say(id)
        request = await agent.request()
        return request.cache.key, request.params["prompt_cache_key"]

    first = await key("one", b="Bees.", a="Ants.")
    assert first[0].startswith("openai:gpt-5:a,b:")
    assert first == (first[0], first[0]) == await key("two", a="Ants.", b="Bees.")
    assert first != await key("three", a="Ants!", b="Bees.")
    long, sent = await key("four", **{"a" * 80: "Ants."})
    assert len(sent) == 64 < len(long)


@pytest.mark.parametrize(("format", "model"), [(A, "claude-sonnet-4-5"), (C, "gpt-5.6"), (R, "gpt-5.6")])
async def test_resources_are_marked_and_survive_a_compaction_in_the_cache(start, format, model):
    agent = await start(format, size=20, model=model, window=20_000, resources={"guide": prose(3_000)})
    await agent.talk(8, tokens=800)
    assert (await agent.chat.compact()).messages_removed
    assert (await agent.exchange("More.")).usage.cache_read_tokens > 3_000
    (guide,) = (m for m in map(json.dumps, messages_of(agent.provider.last)) if "<resource" in m)
    assert ("cache_control" if format == A else "prompt_cache_breakpoint") in guide


@pytest.mark.parametrize("format", [C, R])
async def test_crossing_the_threshold_changes_only_markers(start, format):
    agent = await start(format, size=20, model="gpt-5.6", recall=False, resources={"guide": "Be kind."})
    await agent.say("Hi")
    small = await agent.request()
    await agent.say(prose(1_500))
    large = await agent.request()
    assert (small.cache.mode, large.cache.mode) == ("off", "explicit")
    assert extends(small.params, large.params)


@pytest.mark.parametrize("format", FORMATS)
async def test_the_order_of_tools_does_not_matter(start, format):
    tools = [tool(format, "a"), tool(format, "b")]
    agent = await start(format, tools=tools)
    await agent.say("Hi")
    assert as_bytes(await agent.request()) == as_bytes(
        await (await start(format, tools=tools[::-1])).request()
    )


async def test_the_hour_is_chosen_for_a_large_context_that_is_reused(start, clock):
    small, large = await start(id="small"), await start(size=17_000)
    assert (await ttl_after(small, clock, 10, 5)).ttl == "5m"
    assert (await ttl_after(large, clock, 10, 1)).ttl == "5m"
    assert (await ttl_after(large, clock, 10, 3)).ttl == "1h"
    assert {marker["ttl"] for marker in markers(await large.request())} == {"1h"}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_hour_is_given_up_without_pauses_and_taken_again_with_them(start, clock, anyio_backend):
    agent = await start(size=17_000, policy=Policy(keep_turns=1_000))
    for number in range(40):
        await agent.exchange(prose(700, number))
    assert (await ttl_after(agent, clock, 10, 1)).reason == "long-ttl-does-not-pay"
    await ttl_after(agent, clock, 900, 3)
    assert (await ttl_after(agent, clock, 10, 1)).ttl == "1h"
    await agent.reply()
    await agent.say("More.")
    clock.now += 900
    assert (await agent.reply()).usage.hit_ratio > 0.95


async def test_pauses_that_always_outlast_five_minutes_earn_the_hour(start, clock):
    agent = await start(size=17_000)
    assert (await ttl_after(agent, clock, 900, 4)).ttl == "1h"


async def test_a_set_ttl_is_used_only_where_it_is_offered(start, clock):
    policy = Policy(cache_ttl="1h")
    assert (await ttl_after(await start(policy=policy), clock, 0, 0)).ttl == "1h"
    assert (await ttl_after(await start(policy=policy, model="MiniMax-M2"), clock, 0, 0)).ttl == "5m"


@pytest.mark.parametrize(("pause", "triggers"), [(200, []), (400, ["cache-expired"])])
async def test_an_expired_cache_makes_compaction_free(runtime, start, clock, pause, triggers):
    agent = await start(size=100, window=10_000)
    await agent.fill(0.66, tokens=400)
    async with collected(runtime, CompactionApplied) as events:
        clock.now += pause
        await agent.exchange("Back again.")
        await agent.chat.settle()
    assert [event.trigger for event in events] == triggers


CHANGES = {
    "system": {"system": f"It is 12:01. {prose(2_500)}"},
    "tools": {"tools": [tool(A, "run")]},
    "resources": {"resources": {"guide": "Be kind."}},
    "model": {"model": "claude-sonnet-4-6"},
    "options": {"options": {"max_tokens": 500, "tool_choice": {"type": "any"}}},
}


@pytest.mark.parametrize("cause", [*CHANGES, "pins", "compacted", "messages", "expired", "unknown", None])
async def test_a_miss_names_its_cause(runtime, start, clock, cause):
    agent = await start(window=20_000)
    async with collected(runtime, CacheMissed) as events:
        await agent.talk(6, tokens=800)
        if cause in CHANGES:
            agent = await start(window=20_000, provider=agent.provider, **CHANGES[cause])
        elif cause == "pins":
            await agent.chat.pin("rule", "Be brief.")
        elif cause == "compacted":
            await agent.chat.compact()
        elif cause == "messages":
            await agent.chat.rewind(2)
        elif cause == "expired":
            clock.now += 400
        elif cause == "unknown":
            agent.provider = FakeProvider(A, clock=clock)
        await agent.talk(2)
        await agent.chat.settle()
    assert [event.cause for event in events] == ([cause] if cause else [])


async def test_changing_context_costs_no_hit(start):
    agent, last = await start(), 0
    for minute in range(3):
        await agent.say("What time is it?")
        request = await agent.chat.request(context=f"It is 12:0{minute}.")
        usage = (await agent.chat.record(request, agent.provider.respond(request.params))).usage
        assert usage.cache_read_tokens == last
        last = usage.input_tokens


async def test_a_cleared_result_stays_cleared_byte_for_byte(tmp_path, clock):
    async with ebbtide.Runtime(tmp_path / "db", clock=clock) as runtime:
        agent = await Agent.open(runtime, window=20_000)
        await agent.say("Read them.")
        for number in range(8):
            await agent.use(prose(1_000, number), "read_file", f"{number}.py")
        clock.now += 400
        assert (await agent.chat.compact()).tokens_saved > 2_000
        first = as_bytes(await agent.request())
        assert as_bytes(await agent.request()) == first
    clock.now += 100
    async with ebbtide.Runtime(tmp_path / "db", clock=clock) as runtime:
        assert as_bytes(await (await runtime.get("chat")).request()) == first


async def test_status_gives_the_hit_ratio_the_cost_and_the_saving(start):
    agent = await start()
    usages = [(await agent.exchange(prose(200, turn))).usage for turn in range(5)]
    total, status = sum(usages, ebbtide.Usage()), await agent.chat.status()
    read, written = total.cache_read_tokens, total.cache_write_tokens
    assert (status.usage, read + written) == (total, total.input_tokens)
    assert status.cache_hit_ratio == read / total.input_tokens > 0.7
    # Sonnet 4.5, in dollars a million: input 3, read 0.30, write 3.75, output 15.
    assert status.cost == pytest.approx((0.3 * read + 3.75 * written + 15 * total.output_tokens) / 1e6)
    assert status.saving == pytest.approx((2.7 * read - 0.75 * written) / 1e6)


async def test_hour_long_writes_cost_double_and_unlisted_models_have_no_cost(start):
    agent = await start(policy=Policy(cache_ttl="1h"))
    usage = (await agent.exchange("Hi")).usage
    cost = (6 * usage.cache_write_tokens + 15 * usage.output_tokens) / 1e6
    assert (await agent.chat.status()).cost == pytest.approx(cost)
    unlisted = await start(C, id="local", model="home-made")
    await unlisted.exchange("Hi")
    assert (await unlisted.chat.status()).cost is None
