"""Any process can serve any conversation."""

from collections import Counter
from contextlib import ExitStack

import anyio
import pytest

import ebbtide
from ebbtide_actors.ports import Lease
from support.fake import FakeProvider, Turn, user
from support.stores.direct import opened
from support.stores.worker import FORMAT, PADDING, SETTINGS, WINDOW, Process, read_report

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_four_workers_keep_fifty_histories_right_and_summarise_no_range_twice(store_url, tmp_path):
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Process("serve", store_url, tmp_path / f"w{n}", n, 50, 100)) for n in range(4)
        ]
        for worker in workers:
            worker.join()
    async with ebbtide.Runtime(store_url) as runtime:
        for name in map(str, range(50)):
            history = await (await runtime.get(name)).history()
            assert [message["content"] for message in history[::2]] == [
                f"question {name}:{index}{PADDING * 6}" for index in range(0, 16, 2)
            ]
            assert [message["content"][0]["text"] for message in history[1::2]] == [
                f"answer {name}:{index}" for index in range(0, 16, 2)
            ]
    jobs = [line for worker in workers for line in read_report(worker.report)]
    summarised = Counter((name, index) for _, name, indices in jobs for index in indices)
    assert len({name for name, _ in summarised}) == 50
    assert max(summarised.values()) == 1


async def test_of_two_processes_that_reply_to_one_point_the_second_gets_a_conflict(store_url, tmp_path):
    provider = FakeProvider(FORMAT, window=WINDOW)
    async with ebbtide.Runtime(store_url) as runtime:
        chat = await runtime.conversation("chat", **SETTINGS)
        await chat.append(user(FORMAT, "Run it."))
        request = await chat.request()
        with Process("reply", store_url, tmp_path / "report", "chat") as rival:
            rival.join()
        with pytest.raises(ebbtide.Conflict):
            await chat.record(request, provider.respond(request.params, Turn("mine", [("run", {})])))
        params = (await chat.request()).params
        provider.check(params)
        assert "their result" in str(params)
        assert len(await chat.history()) == 3


async def test_a_turn_is_held_against_other_processes_until_its_holder_dies(store_url, tmp_path):
    async with ebbtide.Runtime(store_url) as runtime:
        chat = await runtime.conversation("chat", **SETTINGS)
        with Process("hold", store_url, tmp_path / "report", "chat") as holder:
            holder.await_progress("holding")
            with anyio.move_on_after(0.3):
                async with chat.turn():
                    pytest.fail("two processes hold one turn")
        with anyio.fail_after(60):
            async with chat.turn():
                await chat.append(user(FORMAT, "My turn."))


async def test_a_summary_written_under_a_lease_that_has_passed_on_is_dropped(store_url):
    async def outlast_the_lease(job):
        with opened(store_url) as store:
            store._database.write(lambda session: session.run("UPDATE ebbtide_leases SET expires = 0"))
            assert store.acquire(Lease("chat", "compaction", "another worker"), 0)
        taken.append(job)
        return "A summary that came too late."

    taken = []
    async with ebbtide.Runtime(store_url) as runtime:
        chat = await runtime.conversation("chat", **SETTINGS, summarizer=outlast_the_lease)
        await chat.append(*(user(FORMAT, f"{number}{PADDING}") for number in range(12)))
        await chat.compact()
        assert taken and "too late" not in str((await chat.request()).params)
