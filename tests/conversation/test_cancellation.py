"""A cancelled call is done or not done, never half, and leaves the conversation usable."""

import asyncio
from functools import partial

import anyio
import pytest

import ebbtide
from support import HANG, Agent, Summariser, cancelled_after, prose
from support.fake import Turn, assistant, user

pytestmark = pytest.mark.anyio
FORMAT = "anthropic"


async def prepared(runtime, name, id):
    """A conversation with an open call, and one call on it that is still to be made."""
    agent = await Agent.open(runtime, id=id, summarizer=Summariser())
    chat = agent.chat
    await chat.append(*(m for at in range(6) for m in (user(FORMAT, prose(200)), *assistant(FORMAT, "Ok."))))
    await agent.say("Go.")
    request = await agent.request()
    response = agent.provider.respond(request.params, Turn("", [("conversation_read", {"id": 0})] * 2))
    if name != "record":
        await chat.append(*assistant(FORMAT, "", [("c1", "run", {})]))

    async def in_turn():
        async with chat.turn():
            await agent.say("In turn.")

    return agent, {
        "append": partial(chat.append, user(FORMAT, prose(500)), user(FORMAT, "two"), key="post"),
        "tool_result": partial(chat.tool_result, "c1", prose(9_000)),
        "request": partial(chat.request, context="Noon."),
        "record": partial(chat.record, request, response),
        "sync": partial(chat.sync, [user(FORMAT, "Something else.")], rewind=True),
        "compact": chat.compact,
        "rewind": partial(chat.rewind, 3),
        "clear": chat.clear,
        "fork": partial(chat.fork, f"{id} fork", 3),
        "pin": partial(chat.pin, "key", "Use tabs."),
        "defer": partial(chat.defer, "c1"),
        "turn": in_turn,
        "search": partial(chat.search, "river"),
        "settle": chat.settle,
    }[name]


async def state(agent):
    await agent.chat.settle()
    status = await agent.chat.status()
    return (
        len(await agent.chat.history()),
        status.tokens,
        status.compactions,
        await agent.chat.pending_calls(),
    )


async def natively_cancelled_after(turns, call):
    task = asyncio.ensure_future(call())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return not task.cancelled() and task.exception() is None


@pytest.mark.parametrize(
    "name",
    [
        *("append", "tool_result", "request", "record", "sync", "compact", "rewind", "clear", "fork", "pin"),
        *("defer", "turn", "search", "settle"),
    ],
)
@pytest.mark.parametrize(
    ("anyio_backend", "cancel"),
    [("asyncio", cancelled_after), ("trio", cancelled_after), ("asyncio", natively_cancelled_after)],
    ids=["asyncio", "trio", "asyncio task"],
)
async def test_a_call_cancelled_at_any_point_is_done_or_not_done(runtime, name, cancel):
    agent, call = await prepared(runtime, name, "undisturbed")
    before = await state(agent)
    await call()
    after = await state(agent)
    with anyio.fail_after(HANG):
        for turns in (0, 1, 2, 4, 6, 9, 13, 20, 30, 50, 90, 200):
            agent, call = await prepared(runtime, name, str(turns))
            finished = await cancel(turns, call)
            assert await state(agent) in ([after] if finished else [before, after])
            async with agent.chat.turn():
                assert (await agent.exchange("Still there?")).done


async def test_a_sync_cancelled_once_the_log_is_cut_still_refills_it(runtime):
    agent = await Agent.open(runtime)
    await agent.talk(2)
    edited = [user(FORMAT, "Something else.")]
    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(agent.chat.sync, edited, rewind=True))
            while (await agent.chat.status()).messages == 4:
                pass
            tasks.cancel_scope.cancel()
    assert await agent.chat.history() == edited


async def test_cancelling_one_caller_leaves_the_others_and_the_background_work(runtime):
    summariser = Summariser(gated=True)
    agent = await Agent.open(runtime, summarizer=summariser)
    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as first:
            first.start_soon(agent.talk, 1_000, 300)
            await summariser.called.wait()
            first.cancel_scope.cancel()
        summariser.gate.set()
        await agent.chat.settle()
        await agent.say(prose(1_700))
        await agent.chat.compact()
    assert not summariser.cancelled.is_set()
    assert "The story so far." in await agent.sees()


async def test_a_stream_cancelled_after_one_chunk_keeps_its_text_and_closes_its_upstream(runtime):
    agent, closed = await Agent.open(runtime), anyio.Event()
    await agent.say("Tell me.")
    request = await agent.chat.request(stream=True)

    async def upstream():
        try:
            for event in agent.provider.events(request.params, Turn("one two three", [("run", {})])):
                await anyio.lowlevel.checkpoint()
                yield event
        finally:
            closed.set()

    with anyio.CancelScope() as scope:
        async with agent.chat.stream(request, upstream()) as stream:
            async for event in stream:
                if event["type"] == "content_block_delta":
                    scope.cancel()
    assert closed.is_set()
    assert (stream.reply.stop_reason, stream.reply.text.strip()) == ("interrupted", "one t")
    assert "one t" in str((await agent.chat.history())[-1])
    assert (await agent.exchange("Go on.")).done


async def test_an_abandoned_generator_may_be_closed_by_another_task(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Tell me.")

    async def upstream(params):
        for event in agent.provider.events(params, Turn("one two three")):
            yield event

    async def server_sent_events():
        async with agent.chat.turn(), runtime.subscribe(ebbtide.UsageRecorded):
            request = await agent.chat.request(stream=True)
            async with agent.chat.stream(request, upstream(request.params)) as stream:
                async for event in stream:
                    if event["type"] == "content_block_delta":
                        yield event

    events = server_sent_events()
    with anyio.fail_after(HANG):
        for use in (events.__anext__, events.aclose):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lambda use=use: wait(use()))
        async with agent.chat.turn():
            assert len(await agent.chat.history()) == 2


async def wait(awaitable):
    await awaitable
