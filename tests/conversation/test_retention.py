"""Idle conversations go, and no others."""

import anyio
import pytest

import ebbtide
from ebbtide.stores import SqlStore
from support import HANG, Clock
from support.fake import user

pytestmark = pytest.mark.anyio
SETTINGS = {"format": "openai-chat", "model": "gpt-4.1"}
HELLO = user("openai-chat", "Hello")


async def until_left(runtime, *ids):
    with anyio.fail_after(HANG):
        while set(await runtime.conversations()) - set(ids):
            await anyio.sleep(0.01)
    assert await runtime.conversations() == sorted(ids)


async def test_an_idle_conversation_goes_while_the_runtime_runs(any_store_url):
    clock = Clock()
    async with ebbtide.Runtime(any_store_url, clock=clock, retention=0.5) as runtime:
        old, busy = [await runtime.conversation(id, **SETTINGS) for id in ("old", "busy")]
        await old.append(HELLO)
        await old.search("hello")
        clock.now += 0.4
        await busy.append(HELLO)
        clock.now += 0.4
        await until_left(runtime, "busy")
        assert await old.history() == [] and (await old.status()).messages == 0


async def test_the_sweep_starts_with_the_runtime_and_nothing_expires_by_default(store_url):
    clock = Clock()
    async with ebbtide.Runtime(store_url, clock=clock) as runtime:
        for number in range(130):
            await runtime.conversation(f"c{number}", **SETTINGS)
    clock.now += 10**8
    async with ebbtide.Runtime(store_url, clock=clock) as runtime:
        await runtime.conversation("new", **SETTINGS)
        assert len(await runtime.conversations()) == 131
    async with ebbtide.Runtime(store_url, clock=clock, retention=86_400) as runtime:
        await until_left(runtime, "new")


async def test_another_workers_turn_keeps_a_conversation(store_url):
    clock = Clock()
    async with ebbtide.Runtime(store_url, clock=clock) as worker:
        await worker.conversation("older", **SETTINGS)
        clock.now += 1  # so that a sweep comes to it first
        chat = await worker.conversation("held", **SETTINGS)
        clock.now += 100
        async with ebbtide.Runtime(store_url, clock=(late := Clock()), retention=0.5) as sweeper:
            async with chat.turn():
                late.now = clock.now
                await until_left(sweeper, "held")
            await until_left(sweeper)


async def test_a_write_after_the_sweep_has_chosen_keeps_a_conversation(store_url, monkeypatch):
    clock, expire = Clock(), SqlStore.expire
    async with ebbtide.Runtime(store_url, clock=clock) as worker:
        await worker.conversation("idle", **SETTINGS)
        chat, token = await worker.conversation("woken", **SETTINGS), anyio.lowlevel.current_token()
        clock.now += 100

        def overtaken(store, names, idle_since):
            if "woken" in names:
                anyio.from_thread.run(chat.append, HELLO, token=token)
            return expire(store, names, idle_since)

        monkeypatch.setattr(SqlStore, "expire", overtaken)
        async with ebbtide.Runtime(store_url, clock=clock, retention=50) as sweeper:
            await until_left(sweeper, "woken")
        assert await chat.history() == [HELLO]


@pytest.mark.parametrize(
    "options", [{"retention": 0}, {"retention": -1}, {"retention": "1d"}, {"retention": 1, "read_only": True}]
)
def test_a_bad_retention_is_refused(options):
    with pytest.raises(ValueError, match="retention"):
        ebbtide.Runtime(":memory:", **options)
