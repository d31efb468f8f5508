"""Metadata, `find` and pages of the log."""

import random

import anyio
import pytest

import ebbtide
from ebbtide.stores import catalogue
from support import MODELS, Agent, Clock, as_bytes
from support.fake import FORMATS, assistant, results, user

pytestmark = pytest.mark.anyio
SETTINGS = {"format": "openai-chat", "model": "gpt-4.1"}
HELLO = user("openai-chat", "Hello")


def ids(page):
    return [item.id for item in page]


async def test_metadata_is_merged_stored_and_never_sent(store_url):
    async with ebbtide.Runtime(store_url) as runtime:
        await Agent.open(runtime, metadata={"owner": "quokka", "title": "Old", "flag": "x"})
        agent = await Agent.open(runtime, metadata={"title": "潮\x00'%", "flag": None})
        await agent.say("Hello", metadata={"via": "wombat"})
        assert "quokka" not in (sent := as_bytes(await agent.request())) and "wombat" not in sent
        await agent.chat.fork("copy")
    async with ebbtide.Runtime(store_url) as runtime:
        expected = {"owner": "quokka", "title": "潮\x00'%"}
        assert [item.metadata for item in await runtime.find()] == [expected] * 2
        assert (await (chat := await runtime.get("chat")).status()).metadata == expected
        assert (await chat.entries())[0].metadata == {"via": "wombat"}
        assert await runtime.find(metadata={"title": "Old"}) == []


async def test_an_old_handle_that_starts_a_conversation_again_keeps_its_owner(runtime):
    chat = await runtime.conversation("a", metadata={"owner": "u1"}, **SETTINGS)
    await runtime.delete("a")
    await chat.append(HELLO)
    assert ids(await runtime.find(metadata={"owner": "u1"})) == ["a"]


async def test_two_workers_merge_their_metadata(store_url):
    async with ebbtide.Runtime(store_url) as one, ebbtide.Runtime(store_url) as other:
        for runtime, update in ((one, {"a": "1"}), (other, {"a": "2", "b": "2"}), (one, {"a": "1"})):
            await runtime.conversation("chat", metadata=update, **SETTINGS)
        assert (await other.find())[0].metadata == {"a": "1", "b": "2"}


@pytest.mark.parametrize("few", [1, 2_000], ids=["walking", "sorting"])
async def test_filters_are_plain_text_and_combine(any_store_url, few, monkeypatch):
    monkeypatch.setattr(catalogue, "_FEW", few)
    monkeypatch.setattr(catalogue, "_SHORT_WALK", 4)
    clock = Clock()
    async with ebbtide.Runtime(any_store_url, clock=clock) as runtime:
        for id, owner in (("a%", "u1"), ("ab", "u1"), ("A_", "u1"), ("a_", "u2"), ("ä1", "u2"), ("b", "u1")):
            clock.now += 10.000001
            await runtime.conversation(id, metadata={"owner": owner, "kind": id[0]}, **SETTINGS)
        assert ids(await runtime.find()) == ["b", "ä1", "a_", "A_", "ab", "a%"]
        assert ids(await runtime.find("a")) == ["a_", "ab", "a%"]
        assert [ids(await runtime.find(text)) for text in ("a%", "a_", "ä", "%")] == [
            ["a%"],
            ["a_"],
            ["ä1"],
            [],
        ]
        assert ids(await runtime.find(metadata={"owner": "u1", "kind": "a"})) == ["ab", "a%"]
        assert ids(await runtime.find("a", {"owner": "u1"}, idle_for=45)) == ["a%"]
        [first] = await runtime.find("a", limit=1)
        assert ids(await runtime.find("a", after=first)) == ["ab", "a%"]
        assert await runtime.find(limit=0) == []
        assert first.updated_at == first.created_at == clock.now - 10.000001 - 10.000001


async def test_writes_are_activity_and_opening_is_not():
    clock = Clock()
    async with ebbtide.Runtime(":memory:", clock=clock) as runtime:
        chat, start = await runtime.conversation("a", **SETTINGS), clock.now
        clock.now += 5
        await chat.append(HELLO, HELLO)
        clock.now += 5
        await (await runtime.conversation("a", system="Another prompt.", **SETTINGS)).history()
        assert await runtime.find() == [ebbtide.Listing("a", {}, start, start + 5, 2)]


@pytest.mark.parametrize("metadata", [None, {"owner": "u1"}])
async def test_paging_beside_writers_repeats_nothing_and_skips_nothing_idle(store_url, metadata):
    clock, chance, touched, seen = Clock(), random.Random(1), set(), []
    async with ebbtide.Runtime(store_url, clock=clock) as runtime:
        chats = []
        for number in range(60):
            clock.now += chance.choice([0, 0, 0.1])  # with ties
            chats.append(await runtime.conversation(f"c{number}", metadata=metadata, **SETTINGS))
        while page := await runtime.find(metadata=metadata, limit=7, after=seen[-1] if seen else None):
            seen += page
            for chat in chance.sample(chats, 4):
                clock.now += chance.choice([-30, 0, 31])  # workers' clocks differ
                await chat.append(HELLO)
                touched.add(chat.id)
        assert await runtime.find(metadata=metadata, limit=5) == await runtime.find(limit=5)
    assert len(set(ids(seen))) == len(seen) and set(ids(seen)) | touched == {chat.id for chat in chats}


async def test_pages_are_slices_of_the_log(any_store_url):
    clock, said = Clock(), [user("openai-chat", f"Line {n}") for n in range(10)]
    async with ebbtide.Runtime(any_store_url, clock=clock) as runtime:
        chat = await runtime.conversation("a", **SETTINGS)
        await chat.append(*said)
        for start, stop in ((0, None), (3, 6), (-4, None), (8, 10**30), (6, 3), (20, None), (0, -9), (0, 0)):
            assert await chat.history(start, stop) == said[start:stop]
        assert await chat.entries(9) == [ebbtide.Entry(9, clock.now, "openai-chat", said[9], {})]
        await runtime.delete("a")
        assert await chat.entries() == [] == await runtime.find()


@pytest.mark.parametrize("written", FORMATS)
@pytest.mark.parametrize("read", FORMATS)
async def test_converted_pages_add_up_to_the_whole(runtime, written, read):
    chat = await runtime.conversation("a", format=written, model=MODELS[written])
    calls = [("c1", "look", {}), ("c2", "run", {})]
    answers = results(written, [(id, name, "Fine.") for id, name, _ in calls])
    await chat.append(user(written, "Go"), *assistant(written, "On it.", calls), *answers)
    other = await runtime.conversation("a", format=read, model=MODELS[read])
    assert [m for at in range(8) for m in await other.history(at, at + 1)] == await other.history()
    assert {entry.format for entry in await other.entries()} == {written}


async def test_a_page_follows_the_writes_that_were_accepted_before_it(runtime):
    chat = await runtime.conversation("a", **SETTINGS)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(chat.append, HELLO)
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()
        assert await chat.history() == [HELLO]


@pytest.mark.parametrize(
    "metadata",
    [{"a": 1}, {1: "a"}, {"": "a"}, ["a"], "a", {"a": "\ud800"}, {"ebbtide.parent": "b"}, {"a": "x" * 20_000},
     {str(n): "" for n in range(65)}],
)  # fmt: skip
async def test_bad_metadata_changes_nothing(runtime, metadata):
    chat = await runtime.conversation("a", metadata={"owner": "u1"}, **SETTINGS)
    before = await runtime.find()
    for id in ("a", "b"):
        with pytest.raises((ebbtide.InvalidMessage, ebbtide.LimitExceeded), match="metadata"):
            await runtime.conversation(id, metadata=metadata, **SETTINGS)
    with pytest.raises(ValueError, match="metadata"):
        await chat.append(HELLO, metadata=metadata)
    assert await runtime.find() == before


async def test_the_size_of_metadata_is_that_of_the_merged_whole(runtime):
    await runtime.conversation("a", metadata={"one": "x" * 10_000}, **SETTINGS)
    with pytest.raises(ebbtide.LimitExceeded):
        await runtime.conversation("a", metadata={"two": "x" * 10_000}, **SETTINGS)
    assert list((await runtime.find())[0].metadata) == ["one"]


@pytest.mark.parametrize(
    "arguments",
    [{"limit": -1}, {"limit": "5"}, {"idle_for": -1}, {"idle_for": float("nan")}, {"prefix": 1},
     {"after": "a"}, {"metadata": {"owner": None}}],
)  # fmt: skip
async def test_bad_filters_are_named(runtime, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        await runtime.find(**arguments)
