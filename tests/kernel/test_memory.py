"""`memory` bounds all that a runtime keeps: views, rendered requests, settings and `sync`'s copies."""

import gc
import tracemalloc

import pytest

import ebbtide
from support import prose
from support.fake import user

pytestmark = pytest.mark.anyio
FORMAT = "anthropic"
MEMORY = 2 << 20
ABOUT = 1.5  # the bound rests on estimates
CONVERSATIONS = 40  # of 200 KB each: four times the bound, if each were held only once
TEXT = prose(2_000)[:10_000]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def text(label, times=20):
    return f"{label} {TEXT * times}"


async def opened(runtime, id, window=1_000_000, **settings):
    return await runtime.conversation(id, format=FORMAT, model="claude-sonnet-4-5", window=window, **settings)


async def ask(chat, **options):
    request = await chat.request(**options)
    assert request.params["messages"]
    await chat.settle()


async def long_messages(runtime, n):
    chat = await opened(runtime, f"chat {n}")
    await chat.append(*(user(FORMAT, text((n, m), 2)) for m in range(10)))
    await ask(chat)


async def own_resource(runtime, n):
    chat = await opened(runtime, f"chat {n}", resources={"notes": text(n)})
    await chat.append(user(FORMAT, "Hello."))
    await ask(chat)


async def own_resource_deleted(runtime, n):
    await own_resource(runtime, n)
    await runtime.delete(f"chat {n}")


async def own_prompt_never_used(runtime, n):
    await opened(runtime, f"chat {n}", system=text(n))


async def one_conversation_many_prompts(runtime, n):
    await ask(await opened(runtime, "chat", system=text(n)))


async def options_of_each_request(runtime, n):
    chat = await opened(runtime, "chat", resources={"notes": text("shared", 10)})
    await ask(chat, options={"metadata": {"user_id": str(n)}})


async def synced_lists(runtime, n):
    """The view is compacted to almost nothing, so it is the copy of the list that weighs."""
    chat = await opened(runtime, f"chat {n}", window=8_000)
    await chat.sync([user(FORMAT, text((n, m), 1)) for m in range(20)])
    await ask(chat)


@pytest.mark.parametrize(
    "use",
    [
        long_messages,
        own_resource,
        own_resource_deleted,
        own_prompt_never_used,
        one_conversation_many_prompts,
        options_of_each_request,
        synced_lists,
    ],
)
async def test_what_is_held_stays_near_the_bound(tmp_path, use):
    async with ebbtide.Runtime(tmp_path / "db", memory=MEMORY, tokenizer=lambda t: len(t) // 5) as runtime:
        await use(runtime, -1)  # imports and compiled patterns are no part of the bound
        tracemalloc.start()
        try:
            for n in range(CONVERSATIONS):
                await use(runtime, n)
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert held / MEMORY < ABOUT


async def test_a_bound_too_small_for_anything_loses_nothing(tmp_path):
    async with ebbtide.Runtime(tmp_path / "db", memory=1) as runtime:
        chats = [await opened(runtime, str(n), resources={"notes": f"Note {n}."}) for n in range(3)]
        lists = [[], [], []]
        for turn in range(3):
            for n, chat in enumerate(chats):
                lists[n].append(user(FORMAT, f"Message {n}.{turn}"))
                assert await chat.sync(lists[n]) == [turn]
                sent = str((await chat.request()).params)
                assert f"Note {n}." in sent
                assert all(message["content"] in sent for message in lists[n])
