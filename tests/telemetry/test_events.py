"""Events and logs: who gets them, and that they never hold what was said."""

import logging
import traceback

import pytest
import structlog

import ebbtide
from support import Agent, Summariser, collected, only, prose
from support.fake import user

pytestmark = pytest.mark.anyio
SECRET = "swordfish"


async def eventful(runtime):
    agent = await Agent.open(runtime, summarizer=Summariser(ValueError(SECRET), SECRET), system=SECRET)
    await agent.chat.pin("pin", SECRET)
    await agent.say(SECRET)
    await agent.use(f"{SECRET} {prose(9_000)}", path=SECRET)
    for turn in range(22):
        await agent.exchange(f"{SECRET} {prose(600, turn)}", SECRET)
        await agent.chat.settle()


async def test_a_request_and_its_reply_are_reported_with_their_figures(runtime):
    agent = await Agent.open(runtime)
    async with collected(runtime) as events:
        await agent.say("hi")
        request = await agent.request()
        response = agent.provider.respond(request.params)
        for _ in range(2):
            reply = await agent.chat.record(request, response)
        await agent.chat.settle()
    assembled, recorded = events
    assert (assembled.conversation, assembled.tokens, assembled.budget) == ("chat", request.tokens, 7_500)
    assert (recorded.usage, recorded.forecast) == (reply.usage, request.tokens)
    assert reply.usage.input_tokens == agent.provider.requests[-1]


async def test_an_offloaded_output_is_reported_with_a_handle_that_reads(runtime):
    agent, output = await Agent.open(runtime), prose(9_000)
    async with collected(runtime, ebbtide.OutputOffloaded) as events:
        await agent.say("Go.")
        await agent.use(output)
        await agent.chat.settle()
    (event,) = events
    assert (await agent.chat.read(event.handle), event.size) == (output, len(output))


async def test_a_subscriber_gets_only_its_types_and_its_conversation(runtime):
    async with collected(runtime, ebbtide.UsageRecorded, conversation="b") as events:
        for id in "abc":
            agent = await Agent.open(runtime, id=id)
            await agent.exchange("hi")
        await agent.chat.settle()
    assert [(type(event), event.conversation) for event in events] == [(ebbtide.UsageRecorded, "b")]


async def test_a_subscriber_that_never_reads_holds_nobody_up_and_is_told_what_it_missed(runtime):
    agent = await Agent.open(runtime)
    await agent.say("hi")
    async with collected(runtime, ebbtide.RequestAssembled) as events:
        for _ in range(400):
            await agent.chat.request()
        await agent.chat.settle()
    lagged, *kept = events
    assert isinstance(lagged, ebbtide.Lagged)
    assert lagged.missed + len(only(kept, ebbtide.RequestAssembled)) == 400


async def test_a_subscription_ends_with_the_runtime_after_its_last_events():
    async with ebbtide.Runtime(":memory:") as runtime:
        subscribing = runtime.subscribe(ebbtide.UsageRecorded)
        subscription = await subscribing.__aenter__()
        await (await Agent.open(runtime)).exchange("hi")
    assert len([event async for event in subscription]) == 1
    await subscribing.__aexit__(None, None, None)


async def test_every_compaction_is_announced_before_it_is_applied(runtime):
    async with collected(runtime, ebbtide.CompactionStarted, ebbtide.CompactionApplied) as events:
        await eventful(runtime)
    names = "".join(type(event).__name__.removeprefix("Compaction")[0] for event in events)
    assert names.removesuffix("S") == "SA" * max(2, names.count("A"))


async def test_events_and_logs_hold_no_message_text(runtime, caplog, capsys):
    caplog.set_level(logging.DEBUG, "ebbtide")
    async with collected(runtime) as events:
        await eventful(runtime)
    for kind in (ebbtide.CompactionFailed, ebbtide.CompactionApplied, ebbtide.OutputOffloaded):
        assert only(events, kind) and kind.__name__ in caplog.text
    assert SECRET not in repr(events) + caplog.text
    assert capsys.readouterr().out == ""
    assert not structlog.is_configured()


async def test_an_applications_structlog_gets_the_lines_and_may_fail(runtime):
    lines = []

    def broken(logger, level, line):
        lines.append(line)
        raise RuntimeError

    structlog.configure(processors=[broken])
    try:
        async with collected(runtime) as events:
            await eventful(runtime)
    finally:
        structlog.reset_defaults()
    assert [line["event"] for line in lines] == [type(event).__name__ for event in events]


async def test_errors_hold_no_message_text(runtime):
    agent = await Agent.open(runtime)
    chat = agent.chat
    await agent.say(SECRET)
    request = await agent.request()
    for attempt in (
        lambda: chat.append(SECRET),
        lambda: chat.append({"role": "user", "content": [SECRET]}),
        lambda: chat.append({"role": "user", "content": [{"type": "text", "text": [SECRET]}]}),
        lambda: chat.record(request, SECRET),
        lambda: chat.record(request, {"content": [SECRET]}),
        lambda: chat.sync([user("anthropic", SECRET * 2)]),
        lambda: chat.tool_result("nobody", SECRET),
        lambda: chat.request(context=SECRET * 9_000),
    ):
        with pytest.raises(ebbtide.Error) as caught:
            await attempt()
        assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert SECRET not in repr([chat, request])
