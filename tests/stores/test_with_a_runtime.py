"""The stores as an application meets them."""

import base64
import json
import random
import re
from pathlib import Path

import anyio
import pytest

import ebbtide
from ebbtide.stores import sqlite
from support.fake import FakeProvider, Turn, assistant, results, user
from support.stores import version_1
from support.stores.direct import connect
from support.stores.worker import FORMAT, PADDING, SETTINGS, WINDOW

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def exchange(number, text):
    id = f"call_{number}"
    return [*assistant(FORMAT, calls=[(id, "run", {})]), *results(FORMAT, [(id, "run", text)])]


async def test_nul_and_line_separators_survive_a_restart(store_url):
    name, messages = "id\0\u2028", [user(FORMAT, "Go."), *exchange(1, "a\0b"), *exchange(2, "a\u2028b")]
    async with ebbtide.Runtime(store_url) as runtime:
        chat = await runtime.conversation(name, **SETTINGS)
        await chat.append(*messages, key=name)
        await chat.pin(name, name)
        before = (await chat.request()).params
    async with ebbtide.Runtime(store_url) as runtime:
        assert list(await runtime.conversations()) == [name]
        chat = await runtime.get(name)
        await chat.append(*messages, key=name)
        assert (await chat.history(), (await chat.request()).params) == (messages, before)


async def test_an_image_is_stored_once_through_a_hundred_compactions(path):
    data = base64.b64encode(random.Random(0).randbytes(750_000)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    async with ebbtide.Runtime(path) as runtime:
        chat = await runtime.conversation("chat", **SETTINGS)
        for number in range(100):
            if number % 25 == 0:
                await chat.append({"role": "user", "content": [image]}, *assistant(FORMAT, "A fox."))
            for _ in range(4):
                await chat.append(user(FORMAT, PADDING * 2), *assistant(FORMAT, "Yes."))
            await chat.compact()
        assert (await chat.status()).compactions >= 100
        history = await chat.history()
    assert history[0]["content"] == [image]
    assert path.stat().st_size < len(data) + 2 * len(json.dumps(history).replace(data, ""))


async def test_eight_runtimes_may_open_a_new_store_at_once(store_url):
    async def work(number):
        async with ebbtide.Runtime(store_url) as runtime:
            await (await runtime.conversation("chat", **SETTINGS)).append(user(FORMAT, str(number)))

    async with anyio.create_task_group() as tasks:
        for number in range(8):
            tasks.start_soon(work, number)
    async with ebbtide.Runtime(store_url) as runtime:
        history = await (await runtime.get("chat")).history()
    assert sorted(message["content"] for message in history) == list("01234567")


async def test_a_failed_write_acknowledges_nothing_holds_no_lock_and_heals(store_url):
    async with ebbtide.Runtime(store_url) as runtime:
        chat = await runtime.conversation("chat", **SETTINGS)
        await chat.append(user(FORMAT, "one"))
        with connect(store_url) as raw:
            # The write's first statement still succeeds.
            raw.execute("ALTER TABLE ebbtide_messages RENAME TO away")
            with pytest.raises(ebbtide.StoreError):
                await chat.append(user(FORMAT, "refused"), key="key")
            raw.execute("ALTER TABLE away RENAME TO ebbtide_messages")
        assert list(await chat.append(user(FORMAT, "two"), key="key")) == [1]
        assert await chat.history() == [user(FORMAT, "one"), user(FORMAT, "two")]


async def test_a_locked_file_is_a_store_error_until_it_is_unlocked(path, monkeypatch):
    connect_patiently = sqlite._connect
    monkeypatch.setattr(sqlite, "_connect", lambda uri, wait=1: connect_patiently(uri, min(wait, 0.1)))
    async with ebbtide.Runtime(path) as runtime:
        chat = await runtime.conversation("chat", **SETTINGS)
        await chat.append(user(FORMAT, "one"))
        with connect(path) as raw:
            raw.execute("BEGIN IMMEDIATE")
            with pytest.raises(ebbtide.StoreError, match="locked"):
                await chat.append(user(FORMAT, "refused"))
            assert "refused" not in str((await chat.request()).params)
        assert list(await chat.append(user(FORMAT, "two"))) == [1]


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM ebbtide_messages",
        "DELETE FROM ebbtide_messages WHERE id & 255 = 2",
        "UPDATE ebbtide_messages SET body = x'00'",
        "UPDATE ebbtide_messages SET stamp = x'00'",
        "UPDATE ebbtide_documents SET body = x'00'",
        "every page but the first",
    ],
)
async def test_damage_is_a_store_error_and_never_a_shorter_conversation(path, damage):
    async with ebbtide.Runtime(path) as runtime:
        chat = await runtime.conversation("chat", **SETTINGS)
        await chat.append(user(FORMAT, "one"), *assistant(FORMAT, "two"))
        await chat.append(user(FORMAT, "three"))
    if damage.startswith("every"):
        path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff"))
    else:
        with connect(path) as raw:
            raw.execute(damage)
    with pytest.raises(ebbtide.StoreError):
        async with ebbtide.Runtime(path) as runtime:
            await (await runtime.conversation("chat", **SETTINGS)).history()


async def test_a_deleted_conversation_is_not_in_the_files(path):
    async def summarise(job):
        return "qzxsummary"

    async with ebbtide.Runtime(path) as runtime:
        chat = await runtime.conversation("qzxid", **SETTINGS, system="qzxsystem", summarizer=summarise)
        async with chat.turn():
            await chat.pin("qzxkey", "qzxpin")
            for number in range(12):
                await chat.append(user(FORMAT, f"qzxword{PADDING}"), *exchange(number, "qzxresult " * 3_000))
        await chat.compact()
        assert await chat.search("qzxword")
        await chat.settle()
        await runtime.delete("qzxid")
        assert not any(b"qzx" in file.read_bytes() for file in path.parent.iterdir())


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_fork_rewind_and_search_work_on_every_store(any_store_url, anyio_backend):
    async with ebbtide.Runtime(any_store_url) as runtime:
        chat = await runtime.conversation("chat", **SETTINGS)
        await chat.append(user(FORMAT, "otters"), *exchange(1, f"{PADDING * 30} see foo_bar.baz"))
        fork = await chat.fork("fork")
        await chat.rewind(1)
        [hit] = await fork.search("foo_bar.baz")
        assert hit.index == 2 and "foo_bar.baz" in hit.snippet
        assert await chat.search("foo_bar.baz") == []
        assert [hit.index for hit in await chat.search("otter")] == [0]


async def test_a_store_of_format_version_1_opens(path):
    with connect(path) as raw:
        raw.executescript(Path(version_1.__file__).with_suffix(".sql").read_text(encoding="utf-8"))
    provider = FakeProvider(FORMAT, window=WINDOW)
    async with ebbtide.Runtime(path) as runtime:
        chat = await runtime.get("old")
        assert await chat.history() == version_1.MESSAGES
        assert (await chat.status()).compactions == 1
        assert list(await chat.append(version_1.MESSAGES[-1], key="last")) == [len(version_1.MESSAGES) - 1]
        request = await chat.request()
        shown = str(request.params)
        assert version_1.PIN in shown and version_1.SUMMARY in shown and version_1.LARGE not in shown
        assert await chat.read(re.findall(r"trh_\w+", shown)[-1]) == version_1.LARGE
        assert (await chat.search("otter"))[0].index == 0
        await chat.record(request, provider.respond(request.params, Turn("Still here.")))
        await chat.rewind(1)
        await runtime.delete("old")
