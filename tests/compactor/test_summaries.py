"""The summariser: what it is asked, what is kept of its answers, and that nobody waits for it."""

import asyncio
import contextvars
import re

import anyio
import pytest

import ebbtide
from ebbtide import CompactionFailed, Policy
from support import HANG, Agent, Clock, Summariser, collected, prose, section
from support.fake import FORMATS, FakeProvider, Turn, assistant, extends, results, user
from support.fake.prompt import count

pytestmark = pytest.mark.anyio
every_format = pytest.mark.parametrize("format", FORMATS)


async def summarising(runtime, summariser, format="anthropic", **settings):
    """An agent just past the warning mark, whose summariser has been called."""
    agent = await Agent.open(runtime, format, summarizer=summariser, **settings)
    await agent.fill(0.6, 400)
    await agent.fill(0.73)
    with anyio.fail_after(HANG):
        await summariser.called.wait()
    return agent


async def cross_the_compact_mark(agent):
    await agent.say(prose(950))
    await agent.chat.settle()


async def test_requests_and_streams_go_on_while_the_summariser_hangs(runtime):
    summariser = Summariser(gated=True)
    agent = await summarising(runtime, summariser)

    async def upstream(events):
        for event in events:
            yield event

    with anyio.fail_after(HANG):
        for turn in range(16):
            await agent.say(prose(500, turn))
            request = await agent.chat.request(stream=True)
            sent = agent.provider.events(request.params)
            async with agent.chat.stream(request, upstream(sent)) as stream:
                assert [event async for event in stream] == sent
    assert (await agent.chat.status()).compactions > 1
    assert len(summariser.jobs) == 1


async def test_past_the_compact_mark_requests_go_uncompacted_until_the_summary_is_ready(runtime):
    summariser = Summariser(gated=True)
    agent = await summarising(runtime, summariser)
    before = await agent.request()
    await agent.fill(0.85)
    assert extends(before.params, (await agent.request()).params)
    summariser.gate.set()
    await agent.chat.settle()
    assert "The story so far." in await agent.sees()


async def test_messages_appended_during_a_compaction_are_all_there_in_order(runtime):
    summariser = Summariser(gated=True)
    agent = await Agent.open(runtime, summarizer=summariser)
    await agent.talk(12)
    texts = [f"Meanwhile {at}." for at in range(30)]
    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(agent.chat.compact)
            await summariser.called.wait()
            for at, text in enumerate(texts):
                await agent.say(text)
                if at == 10:
                    summariser.gate.set()
    assert (await agent.chat.history())[24:] == [user("anthropic", text) for text in texts]
    text = await agent.sees()
    assert sorted(texts, key=text.index) == texts
    assert "The story so far." in text


async def test_a_summary_stored_in_flight_is_no_conflict_for_the_reply(runtime):
    summariser = Summariser(gated=True)
    agent = await summarising(runtime, summariser)
    await agent.say("Go.")
    request = await agent.request()
    summariser.gate.set()
    await agent.chat.settle()
    assert (await agent.chat.record(request, agent.provider.respond(request.params))).done
    await cross_the_compact_mark(agent)
    assert "The story so far." in await agent.checkpoint()
    assert len(summariser.jobs) == 1


@pytest.mark.parametrize("removal", ["clear", "delete"])
async def test_a_summary_of_messages_that_have_gone_is_never_used(runtime, removal):
    summariser = Summariser("OLD LIFE", "New life.", gated=True)
    agent = await summarising(runtime, summariser)
    await (agent.chat.clear() if removal == "clear" else runtime.delete("chat"))
    await agent.say("Afresh.")
    summariser.gate.set()
    await agent.chat.settle()
    assert await agent.chat.history() == [user("anthropic", "Afresh.")]
    await agent.fill(0.73)
    await cross_the_compact_mark(agent)
    assert section(await agent.checkpoint(), "model-summary") == "New life."


@pytest.mark.parametrize("applied", [False, True])
async def test_regenerating_a_reply_does_not_have_the_whole_log_summarised_again(runtime, applied):
    summariser = Summariser()
    agent = await Agent.open(runtime, summarizer=summariser)
    await agent.exchange("LONG AGO")
    for _ in range(4):
        await agent.talk(6, 400)
        await agent.chat.compact()
    await agent.fill(0.73)
    await (agent.chat.compact() if applied else agent.chat.settle())
    summariser.jobs.clear()
    await agent.chat.rewind(len(await agent.chat.history()) - 3)
    await agent.chat.compact()
    assert "The story so far." in await agent.checkpoint()
    assert not any("LONG AGO" in job.text for job in summariser.jobs)


async def test_a_summary_that_missed_its_compaction_is_used_by_the_next(runtime):
    summariser = Summariser("Late but good.", ConnectionError(), gated=True)
    agent = await summarising(runtime, summariser)
    await agent.say(prose(1_700))
    before = await agent.request()
    assert "Late but good." not in await agent.checkpoint()
    summariser.gate.set()
    await agent.chat.settle()
    assert extends(before.params, (await agent.request()).params)
    await agent.fill(0.73)
    await cross_the_compact_mark(agent)
    assert "Late but good." in await agent.checkpoint()


async def test_a_prepared_summary_is_not_paid_for_again_after_a_restart(tmp_path):
    summariser = Summariser()
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        await (await summarising(runtime, summariser)).chat.settle()
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        agent = await Agent.open(runtime, summarizer=summariser)
        await cross_the_compact_mark(agent)
        assert "The story so far." in await agent.checkpoint()
    assert len(summariser.jobs) == 1


@every_format
async def test_the_job_is_a_valid_request_that_extends_the_cached_one(runtime, format):
    provider = FakeProvider(format, window=8_000)
    summariser = Summariser(lambda job: provider.respond(job.params, Turn("From a response.")))
    agent = await Agent.open(runtime, format, summarizer=summariser, provider=provider)
    await agent.talk(12)
    await agent.say("Go.")
    before = await agent.request()
    await agent.call()
    await agent.chat.compact(focus="the {billing} module")
    (job,) = summariser.jobs
    assert extends(before.params, job.params)
    assert job.format == format and 0 < job.max_tokens <= 8_000
    for part in (
        "Decisions",
        "Findings",
        "language",
        "do not repeat",
        "Finished",
        "Open",
        "the {billing} module",
    ):
        assert part in job.text and part in str(job.params)
    assert "Question 0." in job.text
    assert "From a response." in await agent.checkpoint()


@every_format
async def test_a_history_larger_than_the_window_is_summarised_in_pieces(runtime, format):
    await (await Agent.open(runtime, format, window=100_000)).talk(20, 1_000)
    summariser = Summariser(lambda job: f"Summary number {len(summariser.jobs)}.")
    agent = await Agent.open(runtime, format, summarizer=summariser)
    await agent.chat.compact()
    jobs = summariser.jobs
    assert len(jobs) > 2
    for number, job in enumerate(jobs):
        agent.provider.check(job.params)
        assert not number or f"Summary number {number}." in job.text
    assert [sum(f"Question {turn}." in job.text for job in jobs) for turn in range(20)] == [1] * 20
    assert f"Summary number {len(jobs)}." in await agent.sees()


async def test_one_message_with_hundreds_of_results_gives_a_job_that_fits(runtime):
    agent, ids = await Agent.open(runtime, window=100_000), [f"c{at}" for at in range(200)]
    await agent.say("Go.")
    await agent.chat.append(
        *assistant("anthropic", "", [(id, "run", {"path": prose(50)}) for id in ids]),
        *results("anthropic", [(id, "run", prose(50)) for id in ids]),
    )
    await agent.talk(8, 500)
    agent = await Agent.open(runtime, window=4_000, summarizer=(summariser := Summariser()))
    await agent.chat.compact()
    assert max(agent.provider.check(job.params) for job in summariser.jobs) < 4_000


async def test_a_job_after_a_change_of_prompt_holds_no_reasoning_bound_to_the_old_one(runtime):
    settings = {"model": "claude-opus-5-5", "provider": FakeProvider("anthropic", binds_reasoning=True)}
    agent = await Agent.open(runtime, **settings)
    for turn in range(6):
        await agent.say(prose(200, turn))
        await agent.reply(reasoning="Hm.")
    agent = await Agent.open(runtime, system="Be brief.", summarizer=(summariser := Summariser()), **settings)
    await agent.chat.compact()
    assert agent.provider.check(summariser.jobs[0].params)


def response(turn):
    return lambda job: FakeProvider(job.format).respond(job.params, turn)


@pytest.mark.parametrize(
    "answer",
    [
        pytest.param(" \n", id="blank"),
        pytest.param(None, id="none"),
        pytest.param({"error": "bad words"}, id="error body"),
        pytest.param("bad words " * 2_000, id="oversized"),
        pytest.param(ConnectionError("429 bad words"), id="raises"),
        pytest.param(response(Turn(reasoning="bad words")), id="reasoning only"),
        pytest.param(response(Turn("bad words", stop="length")), id="cut off"),
        pytest.param(response(Turn("bad words", [("run", {})])), id="calls a tool"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@every_format
async def test_an_unusable_summary_is_reported_and_the_fold_goes_ahead(runtime, format, answer):
    agent = await Agent.open(runtime, format, summarizer=Summariser(answer))
    await agent.talk(6, 300)
    async with collected(runtime, CompactionFailed) as events:
        assert (await agent.chat.compact()).applied_strategies == ["drop_old_turns"]
        await agent.chat.settle()
    assert len(events) == 1
    assert "bad words" not in await agent.sees() + repr(events)


async def test_a_summariser_that_retells_everything_cannot_grow_the_checkpoint(runtime):
    summariser = Summariser(lambda job: f"{section(job.text, 'earlier-summary')} {prose(120)}")
    agent = await Agent.open(runtime, "openai-chat", summarizer=summariser)
    for _ in range(6):
        await agent.talk(6, 400)
        assert (await agent.chat.compact()).tokens_saved > 0
        assert section(await agent.checkpoint(), "model-summary")
        assert count(await agent.checkpoint()) <= Policy().summary_ratio * 7_500


async def test_a_summariser_that_never_answers_is_cancelled_at_the_timeout(runtime):
    summariser = Summariser(gated=True)
    agent = await Agent.open(runtime, summarizer=summariser, policy=Policy(summary_timeout=0.01))
    await agent.talk(12)
    async with collected(runtime, CompactionFailed) as events:
        with anyio.fail_after(HANG):
            assert (await agent.chat.compact()).messages_removed
            await agent.chat.settle()
    assert summariser.cancelled.is_set()
    assert "timed out" in events[0].reason


async def test_a_failing_summariser_is_retried_after_ever_longer_waits():
    summariser = Summariser(ConnectionError(), ConnectionError(), "At last.")
    async with ebbtide.Runtime(":memory:", clock=(clock := Clock())) as runtime:
        async with collected(runtime, CompactionFailed) as events:
            agent = await summarising(runtime, summariser)
            for attempts in (1, 2, 3):
                for _ in range(3):
                    await agent.say("Hm.")
                    await agent.chat.settle()
                assert len(summariser.jobs) == attempts
                clock.now += 60
        assert 0 < events[0].retry_after < events[1].retry_after
        await cross_the_compact_mark(agent)
        assert "At last." in await agent.checkpoint()


async def test_summaries_take_turns_under_the_runtimes_limit():
    order, running, first, gate = [], [], anyio.Event(), anyio.Event()

    async def summarise(job):
        running.append(job)
        order.append(("small" if "SMALL" in job.text else "large", len(running)))
        first.set()
        await gate.wait()
        running.remove(job)
        return "Told."

    async with ebbtide.Runtime(":memory:", max_summaries=1) as runtime:
        await (await Agent.open(runtime, id="large", window=100_000)).talk(15, 3_000)
        large = await Agent.open(runtime, id="large", summarizer=summarise)
        small = await Agent.open(runtime, id="small", summarizer=summarise)
        await small.exchange("SMALL")
        await small.talk(8)
        with anyio.fail_after(HANG):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(large.chat.compact)
                await first.wait()
                tasks.start_soon(small.chat.compact)
                for _ in range(20):  # lets the second one reach the queue
                    await large.chat.history()
                gate.set()
    assert {at_once for _, at_once in order} == {1}
    assert order.index(("small", 1)) < len(order) - 1


async def test_the_summariser_sees_none_of_the_callers_context():
    callbacks = contextvars.ContextVar("callbacks", default="clean")
    callbacks.set("the agent's stream")
    async with ebbtide.Runtime(":memory:") as runtime:
        agent = await Agent.open(runtime, summarizer=Summariser(lambda job: callbacks.get()))
        await agent.talk(12)
        await agent.chat.compact()
        assert section(await agent.checkpoint(), "model-summary") == "clean"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_summariser_that_cancels_itself_has_only_failed(runtime):
    agent = await Agent.open(runtime, summarizer=Summariser(asyncio.CancelledError()))
    await agent.talk(12)
    with anyio.fail_after(HANG):
        assert (await agent.chat.compact()).applied_strategies == ["drop_old_turns"]


async def test_the_job_states_a_room_that_is_real_and_a_longer_summary_is_still_used(runtime):
    def stated(job):
        return int(re.search(r"about (\d+) tokens", job.text)[1])

    def fitting(job):
        return f"Start. {prose(stated(job) - 30)} End."

    summariser = Summariser(fitting, lambda job: f"Again. {prose(job.max_tokens - 30)} Last.")
    agent = await Agent.open(runtime, window=32_000, summarizer=summariser)
    for opening, ending, is_whole in (("Start.", "End.", True), ("Again.", "Last.", False)):
        await agent.talk(20, 1_000)
        await agent.chat.compact()
        summary = section(await agent.checkpoint(), "model-summary").strip()
        assert summary.startswith(opening) and summary.endswith(ending)
        assert not is_whole or summary == fitting(summariser.jobs[0])


async def test_runtimes_that_close_too_soon_stop_paying_for_summaries_and_try_again_later(tmp_path):
    clock, summariser, reasons = Clock(), Summariser(gated=True), []

    async def task():
        async with ebbtide.Runtime(tmp_path / "chat.db", clock=clock, summarizer=summariser) as runtime:
            agent, summariser.called = await Agent.open(runtime), anyio.Event()
            async with runtime.subscribe(CompactionFailed) as failures, anyio.create_task_group() as tasks:

                async def refused():
                    reasons.append((await anext(failures)).reason)
                    summariser.called.set()

                tasks.start_soon(refused)
                await agent.say("Go on.")
                await agent.fill(0.73)
                with anyio.fail_after(HANG):
                    await summariser.called.wait()
                tasks.cancel_scope.cancel()

    for _ in range(6):
        await task()
    assert len(summariser.jobs) == 2 and len(reasons) == 4 and "settle()" in reasons[0]
    clock.now += 601
    await task()
    assert len(summariser.jobs) == 3
