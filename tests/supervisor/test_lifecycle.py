"""Starting, stopping, surviving faults, and staying within memory."""

import asyncio
import gc
import logging
import threading
from collections import Counter
from contextlib import suppress

import anyio
import pytest

import ebbtide
from ebbtide_actors.budget.actor import BudgetMonitor
from ebbtide_actors.cache_planner.actor import CachePlanner
from ebbtide_actors.compactor.actor import Compactor
from ebbtide_actors.model.message import Entry
from ebbtide_actors.telemetry.actor import Telemetry
from ebbtide_actors.transcript.actor import Transcript
from support import HANG, Agent, Summariser, as_bytes, cancelled_after, prose
from support.fake import user

pytestmark = pytest.mark.anyio


def running():
    others = ("ebbtide-vocabulary", "Trio thread")  # the second is the test runner's
    threads = {thread for thread in threading.enumerate() if not thread.name.startswith(others)}
    return threads, {task.id for task in anyio.get_running_tasks()}


def leaked_since(before):
    return [now - then for now, then in zip(running(), before, strict=True) if now - then]


async def busy(runtime, summariser):
    agent = await Agent.open(runtime, summarizer=summariser)
    await agent.fill(0.73, 400)
    await summariser.called.wait()
    return await agent.chat.history()


@pytest.mark.parametrize("ending", ["return", "raise", "cancel"])
async def test_leaving_cancels_summaries_keeps_the_log_and_leaks_nothing(tmp_path, ending):
    before, summariser = running(), Summariser(gated=True)
    with anyio.fail_after(HANG), anyio.CancelScope() as scope, suppress(ZeroDivisionError):
        async with ebbtide.Runtime(tmp_path / "db") as runtime:
            history = await busy(runtime, summariser)
            if ending == "raise":
                raise ZeroDivisionError
            if ending == "cancel":
                scope.cancel()
                await anyio.sleep_forever()
    assert summariser.cancelled.is_set()
    assert not leaked_since(before)
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        assert await (await runtime.get("chat")).history() == history


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("again", [False, True], ids=["once", "repeatedly"])
async def test_cancelling_the_task_that_holds_the_runtime_leaks_nothing(tmp_path, again):
    before, summariser, ready = running(), Summariser(gated=True), anyio.Event()

    async def serve():
        async with ebbtide.Runtime(tmp_path / "db") as runtime:
            await busy(runtime, summariser)
            ready.set()
            await anyio.sleep_forever()

    with anyio.fail_after(HANG):
        task = asyncio.ensure_future(serve())
        await ready.wait()
        while task.cancel() and again:
            await asyncio.sleep(0)
        await asyncio.wait([task])
    assert task.cancelled() and summariser.cancelled.is_set()
    assert not leaked_since(before)


async def test_cancelling_the_start_leaks_nothing(tmp_path):
    async def start():
        async with ebbtide.Runtime(tmp_path / "db"):
            pass

    before = running()
    for turns in (0, 1, 3, 10, 30, 100, 300):
        await cancelled_after(turns, start)
        assert not leaked_since(before)


async def test_a_start_that_fails_leaks_nothing(tmp_path):
    before = running()
    with pytest.raises(ebbtide.StoreError):
        await ebbtide.Runtime(tmp_path).__aenter__()
    assert not leaked_since(before)


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(3)], ids=repr)
async def test_the_applications_exception_comes_out_as_itself(error):
    with pytest.raises(type(error)) as caught:
        async with ebbtide.Runtime(":memory:"):
            raise error
    assert caught.value is error


async def test_leaving_flushes_writes_that_were_accepted(tmp_path):
    acknowledged = []

    async def say(agent, text):
        acknowledged.extend(await agent.say(text))

    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks, ebbtide.Runtime(tmp_path / "db") as runtime:
            agent = await Agent.open(runtime)
            for at in range(20):
                tasks.start_soon(say, agent, str(at))
            await anyio.wait_all_tasks_blocked()
    assert sorted(acknowledged) == list(range(20))
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        assert len(await (await runtime.get("chat")).history()) == 20


async def test_callers_still_waiting_when_the_runtime_closes_get_an_error():
    summariser, errors = Summariser(gated=True), []

    async def wait_for(call):
        try:
            await call()
        except ebbtide.Error as error:
            errors.append(str(error))

    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks, ebbtide.Runtime(":memory:") as runtime:
            await busy(runtime, summariser)
            chat = (await Agent.open(runtime, summarizer=summariser)).chat
            for call in (chat.compact, chat.settle):
                tasks.start_soon(wait_for, call)
            await anyio.wait_all_tasks_blocked()
    assert errors == ["the runtime is closed"] * 2


async def test_a_closed_runtime_refuses_every_call():
    async with ebbtide.Runtime(":memory:") as runtime:
        agent = await Agent.open(runtime)
    chat = agent.chat
    for call in (chat.request, chat.history, chat.compact, chat.settle, runtime.conversations, agent.reply):
        with anyio.fail_after(HANG), pytest.raises(ebbtide.Error, match=r"closed|not running"):
            await call()


@pytest.mark.parametrize("actor", [Transcript, BudgetMonitor, Compactor, CachePlanner, Telemetry])
@pytest.mark.parametrize("dies_at", [0, 1, 3, 6])
async def test_an_actor_that_dies_is_restarted_and_nobody_hangs(runtime, monkeypatch, caplog, actor, dies_at):
    agent, handle, handled = await Agent.open(runtime, summarizer=Summariser()), actor.handle, Counter()
    await agent.talk(4, 400)
    history = await agent.chat.history()
    caplog.set_level(logging.DEBUG, "ebbtide")  # events that nobody wants never reach their actor

    def dying(self, message):
        handled[actor] += 1
        if handled[actor] == dies_at + 1:
            raise RuntimeError
        handle(self, message)

    monkeypatch.setattr(actor, "handle", dying)
    with anyio.fail_after(HANG):
        while handled[actor] <= dies_at:
            for call in (lambda: agent.exchange(prose(400)), agent.chat.compact, agent.chat.settle):
                try:
                    await call()
                except ebbtide.Error as error:
                    assert "restarted" in str(error)
        assert (await agent.exchange("Still there?")).done
        await agent.chat.settle()
    assert (await agent.chat.history())[: len(history)] == history
    assert caplog.text.count("actor restarted") == 1


async def test_everyone_waiting_on_a_dying_transcript_gets_an_error(runtime, monkeypatch):
    agent, handle, seen, outcomes = await Agent.open(runtime), Transcript.handle, [], []

    def dying(self, message):
        seen.append(message)
        if len(seen) == 5:
            raise RuntimeError
        handle(self, message)

    async def say(text):
        try:
            await agent.say(text)
            outcomes.append(user("anthropic", text))
        except ebbtide.Error:
            outcomes.append(None)

    monkeypatch.setattr(Transcript, "handle", dying)
    with anyio.fail_after(HANG):
        async with anyio.create_task_group() as tasks:
            for at in range(10):
                tasks.start_soon(say, str(at))
    history = await agent.chat.history()
    assert None in outcomes
    assert all(history.count(message) == 1 for message in outcomes if message)


async def test_idle_conversations_leave_memory_and_come_back_the_same():
    def messages_in_memory():
        gc.collect()
        return sum(type(item) is Entry for item in gc.get_objects())

    before, requests = messages_in_memory(), {}
    async with ebbtide.Runtime(":memory:", memory=100_000) as runtime:
        for id in map(str, range(20)):
            agent = await Agent.open(runtime, id=id, summarizer=Summariser())
            await agent.talk(5, 1_000)
            await agent.chat.settle()
            requests[agent] = as_bytes(await agent.request())
            await agent.chat.settle()
        assert messages_in_memory() - before <= 50
        assert [as_bytes(await agent.request()) for agent in requests] == list(requests.values())


async def test_conversations_that_evict_each_other_at_every_step_still_work():
    async with ebbtide.Runtime(":memory:", memory=1, summarizer=Summariser()) as runtime:
        agents = [await Agent.open(runtime, id=str(id)) for id in range(4)]
        with anyio.fail_after(HANG):
            async with anyio.create_task_group() as tasks:
                for agent in agents:
                    tasks.start_soon(agent.talk, 12, 700)
        for agent in agents:
            status = await agent.chat.status()
            assert status.messages == 24 and status.compactions


async def test_each_message_is_counted_once_and_large_ones_off_the_loop():
    counted = []

    def tokenizer(text):
        counted.append((text, threading.current_thread()))
        return len(text) // 4

    async with ebbtide.Runtime(":memory:", tokenizer=tokenizer) as runtime:
        agent = await Agent.open(runtime, window=200_000, system=prose(4_000, 1))
        texts = [prose(tokens, tokens) for tokens in (5, 50, 4_000, 50_000, 3_000, 60_000)]
        for text in texts[:4]:
            await agent.exchange(text)
        for text in texts[4:]:
            await agent.use(text)
        await agent.chat.pin("pin", prose(4_000, 2))
        await agent.request(context=prose(4_000, 3))
        await (await Agent.open(runtime, window=200_000, system=prose(4_000, 1))).chat.compact()
    times = Counter(text for text, _ in counted)
    assert [times[text] for text in texts] == [1] * len(texts)
    on_the_loop = [len(text) for text, thread in counted if thread is threading.current_thread()]
    assert max(on_the_loop) <= 10_000  # the largest preview
