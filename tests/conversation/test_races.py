"""Calls that compete for one conversation all end, and each gets what its own handle asked for."""

from contextlib import suppress

import anyio
import pytest

import ebbtide
from support import HANG, Agent, as_bytes, prose, shown
from support.fake import FORMATS, FakeProvider, Turn, tool, user

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
LOOSE = {A: "claude-sonnet-4-5", R: "gpt-5", G: "gemini-2.5-pro"}
BINDING = {A: "claude-opus-5-6", R: "gpt-6.2", G: "gemini-4-pro"}
DIFFERENCES = {
    "prompts": [{"system": f"You are number {n}."} for n in range(3)],
    "tools": [{"tools": [tool(A, f"tool_{n}")]} for n in range(3)],
    "resources": [{"resources": {"notes": f"Note {n}."}} for n in range(3)],
    "windows": [{"window": window} for window in (4_000, 8_000, 16_000)],
    "models": [{"model": model} for model in (LOOSE[A], "claude-opus-4-7", BINDING[A])],
    "all": [
        {"system": "You are small.", "window": 4_000, "model": BINDING[A]},
        {"system": prose(2_000), "window": 6_000, "model": LOOSE[A]},
        {"system": "You are large.", "window": 16_000, "model": BINDING[A]},
    ],
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def handle(runtime, format=A, **settings):
    settings = {"model": BINDING[format], "window": 8_000} | settings
    binds = settings["model"] == BINDING[format]
    provider = FakeProvider(format, window=settings["window"], binds_reasoning=binds)
    return await Agent.open(runtime, format, provider=provider, **settings)


async def think(agent, turns, tokens=300):
    for turn in range(turns):
        await agent.say(prose(tokens, turn))
        await agent.reply("Noted.", reasoning=f"Thought {turn}.")
    await agent.say("And now?")


async def ask_at_once(agents, differences, rounds=3):
    async def ask(number):
        for round in range(rounds):
            context = f"Context {number}.{round}"
            request = await agents[number].request(context=context)
            assert shown(request).count(context) == 1
            exported = await agents[number].chat.export()
            assert request.params["model"] == exported["model"]
            assert request.params["system"][0]["text"] == exported["system"]
            assert exported["tools"][0]["name"] in [one["name"] for one in request.params["tools"]]
            assert all(text in as_bytes(request) for text in exported["resources"].values())

    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks:
            for number in range(len(differences)):
                tasks.start_soon(ask, number)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("full", [False, True], ids=["roomy", "at the hard limit"])
@pytest.mark.parametrize("differences", DIFFERENCES.values(), ids=DIFFERENCES)
async def test_handles_that_differ_all_get_their_request(runtime, differences, full, anyio_backend):
    agents = [await handle(runtime, **settings) for settings in differences]
    await think(agents[-1], 2)
    if full:  # through a handle with room to spare, so that nothing is compacted beforehand
        roomy = await handle(runtime, window=200_000)
        await roomy.chat.append(*(user(A, prose(400, n)) for n in range(45)))
    await ask_at_once(agents, differences)
    assert bool((await agents[0].chat.status()).compactions) == full


async def test_a_request_keeps_its_context_through_a_compaction_amid_appends(runtime):
    agent, roomy = await handle(runtime, window=4_000), await handle(runtime, window=200_000)
    flood = [user(A, prose(400, n)) for n in range(12)]
    await roomy.chat.append(*flood)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(roomy.chat.append, *flood)  # lands after the context and before the compaction
        request = await agent.request(context="It is noon.")
    assert "It is noon." in shown(request)


async def test_handles_that_differ_all_get_their_request_on_two_workers(store_url):
    differences = DIFFERENCES["all"]
    async with ebbtide.Runtime(store_url) as one, ebbtide.Runtime(store_url) as two:
        agents = [await handle((one, two)[n % 2], **settings) for n, settings in enumerate(differences)]
        await think(agents[-1], 15)
        await ask_at_once(agents, differences, rounds=10)


@pytest.mark.parametrize("format", BINDING)
async def test_reasoning_signed_under_another_workers_prompt_is_not_sent(store_url, format):
    async with ebbtide.Runtime(store_url) as one, ebbtide.Runtime(store_url) as two:
        first = await handle(one, format, system="You are the first.")
        second = await handle(two, format, system="You are the second.")
        await think(second, 1)
        await first.request()
        assert first.provider.reasoning_seen == 0
        await think(first, 1)
        await first.request()
        assert first.provider.reasoning_seen == 1


@pytest.mark.parametrize("format", BINDING)
@pytest.mark.parametrize("edit", ["compact", "pin", "unpin", "prompt"])
async def test_an_edit_through_a_model_that_does_not_bind_leaves_no_void_reasoning(runtime, format, edit):
    binding, loose = await handle(runtime, format), await handle(runtime, format, model=LOOSE[format])
    await binding.chat.pin("old", "Be kind.")
    await think(binding, 8)
    await binding.request()
    assert binding.provider.reasoning_seen == 8
    if edit == "compact":
        assert (await loose.chat.compact()).messages_removed
    elif edit == "pin":
        await loose.chat.pin("new", "Be brief.")
    elif edit == "unpin":
        await loose.chat.unpin("old")
    else:
        await think(await handle(runtime, format, model=LOOSE[format], system="You are terse."), 1)
    await binding.request()


@pytest.mark.parametrize("format", BINDING)
@pytest.mark.parametrize("models", [BINDING, LOOSE], ids=["binding", "loose"])
async def test_a_reply_that_another_prompt_overtook_leaves_no_void_reasoning(runtime, format, models):
    slow = await handle(runtime, format, model=models[format])
    quick = await handle(runtime, format, system="You are quick.")
    await slow.say("Go.")
    request = await slow.request()
    await quick.request()
    await slow.chat.record(request, slow.provider.respond(request.params, Turn("Gone.", reasoning="Hm.")))
    await quick.say("More.")
    await quick.request()
    await slow.request()


async def test_a_call_that_lost_its_signature_for_one_gemini_is_acceptable_to_another(runtime):
    binding, older = await handle(runtime, G), await handle(runtime, G, model="gemini-3-pro")
    await binding.say("Go.")
    request = await binding.request()
    await binding.chat.pin("rule", "Be brief.")
    response = binding.provider.respond(request.params, Turn("", [("run", {})], "Hm."))
    (call,) = (await binding.chat.record(request, response)).tool_calls
    await binding.chat.tool_result(call.id, "ok")
    await older.request()
    await binding.request()


async def rewind_under_appends(rewinder, writer):
    """Returns whether the rewind went through. Building the shorter view outlasts many appends."""
    old = [user(A, f"Old {n}.") for n in range(3_000)]
    await rewinder.chat.append(*old)
    await rewinder.request()
    await rewinder.chat.settle()
    acknowledged, writing, ended, rewound = [], anyio.Event(), False, False

    async def write():
        while not ended:
            message = user(A, f"New {len(acknowledged)}.")
            await writer.chat.append(message)
            acknowledged.append(message)
            writing.set()

    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write)
            await writing.wait()
            with suppress(ebbtide.Conflict):
                await rewinder.chat.rewind(2_000)
                rewound = True
            ended = True
    history = await rewinder.chat.history()
    if rewound:
        assert history[:2_000] == old[:2_000]
        assert history[2_000:] == acknowledged[len(acknowledged) - len(history[2_000:]) :]
        assert acknowledged[0] not in history
    else:
        assert history == old + acknowledged
    await rewinder.request()
    return rewound


async def test_a_rewind_gets_through_the_appends_of_its_own_runtime(tmp_path):
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        assert await rewind_under_appends(await Agent.open(runtime), await Agent.open(runtime))


async def test_a_rewind_against_another_workers_appends_is_done_whole_or_refused(store_url, monkeypatch):
    monkeypatch.setattr("ebbtide_actors.transcript.actor.RACE_SECONDS", 0.5)
    async with ebbtide.Runtime(store_url) as one, ebbtide.Runtime(store_url) as two:
        await rewind_under_appends(await Agent.open(one), await Agent.open(two))


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_turn_inside_its_own_turn_is_refused(runtime, anyio_backend):
    chat, same, other = [(await Agent.open(runtime, id=id)).chat for id in ("a", "a", "b")]
    with anyio.fail_after(HANG):
        async with chat.turn(), other.turn():
            for inner in (chat, same):
                with pytest.raises(ebbtide.Error, match="turn"):
                    async with inner.turn():
                        pass
        async with chat.turn():  # the refusal has left nothing held
            pass


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_task_started_inside_a_turn_queues_for_its_own(runtime, anyio_backend):
    chat, order = (await Agent.open(runtime)).chat, []

    async def child():
        async with chat.turn():
            order.append("child")

    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks, chat.turn():
            tasks.start_soon(child)
            await anyio.wait_all_tasks_blocked()
            order.append("parent")
    assert order == ["parent", "child"]
