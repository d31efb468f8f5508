"""Text that was removed is in none of a SQLite store's files once the runtime has closed."""

import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import zlib
from contextlib import closing, suppress

import anyio
import pytest

import ebbtide
from support import prose
from support.fake import assistant, results, user
from support.stores.direct import connect
from support.stores.worker import FORMAT, SETTINGS

pytestmark = pytest.mark.anyio

# Every other conversation loses its text. So many rows that SQLite moves some of them between pages.
IDS = [f"chat {number}" for number in range(24)]
REMOVED, NEIGHBOURS = IDS[::2], IDS[1::2]
ROUNDS = 40
FIRST = [user(FORMAT, "Tell me about otters."), *assistant(FORMAT, "They swim.")]
OTHER = user(FORMAT, "Another course.")
# Each is `qzx` and one of these. "Jumping" is searched for, and "jump" is its stem in the index.
TRACES = {"jumping", "jump", "result", "blob", "context", "summary", "pin"}

# What each does, the history that it leaves, and the traces that it may leave.
REMOVALS = {
    "delete": (lambda runtime, chat: runtime.delete(chat.id), None, set()),
    "rewind": (lambda runtime, chat: chat.rewind(len(FIRST)), FIRST, {"pin"}),
    "clear": (lambda runtime, chat: chat.clear(), [], {"pin"}),
    "sync": (lambda runtime, chat: chat.sync([*FIRST, OTHER], rewind=True), [*FIRST, OTHER], {"pin"}),
}

KILLED_REMOVER = """
import os, signal, sys
import anyio, ebbtide

async def remove(path, how, *ids):
    async with ebbtide.Runtime(path) as runtime:
        for id in ids:
            await (runtime.delete(id) if how == "delete" else (await runtime.get(id)).clear())
        os.kill(os.getpid(), signal.SIGKILL)

anyio.run(remove, *sys.argv[1:])
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def mark(id, kind):
    return f"{'qzx' if id in REMOVED else 'kept'}{kind}"


def round_of(id, number):
    chance = random.Random(f"{id} {number}")

    def text(kind):
        # The index leaves out what a word shares with the one before it, so each starts differently.
        word = f"{chance.getrandbits(40):x}{mark(id, kind)}"
        return f"{word} {prose(chance.choice([2, 10, 30, 80, 250]), chance.random())} {word}"

    call = f"call_{number}"
    result = f"{mark(id, 'blob')} " * 2_500 if number == 3 else text("result")
    return [
        user(FORMAT, f"{text('jumping')} round{number}"),
        *assistant(FORMAT, text("result"), [(call, "run", {})]),
        *results(FORMAT, [(call, "run", result)]),
        *assistant(FORMAT, text("result")),
    ]


async def fill(path):
    def summariser(id):
        async def summarise(job):
            return f"They said {mark(id, 'summary')}."

        return summarise

    async with ebbtide.Runtime(path) as runtime:
        settings = SETTINGS | {"window": 100_000}
        chats = [await runtime.conversation(id, **settings, summarizer=summariser(id)) for id in IDS]
        for chat in chats:
            await chat.append(*FIRST)
            await chat.pin("rule", mark(chat.id, "pin"))
        for number in range(ROUNDS):
            async with anyio.create_task_group() as tasks:
                for chat in chats:
                    tasks.start_soon(chat.append, *round_of(chat.id, number))
            for chat in chats if number in (ROUNDS // 2, ROUNDS - 1) else ():
                await chat.compact()
                assert await chat.search("round0")
                await chat.request(context=mark(chat.id, "context"))
                await chat.settle()
        return {chat.id: await chat.history() for chat in chats}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    path = tmp_path_factory.mktemp("filled") / "store.db"
    histories = anyio.run(fill, path)
    assert traces(path) == TRACES
    return path, histories


@pytest.fixture
def path(filled, tmp_path):
    return shutil.copy(filled[0], tmp_path / "store.db")


def traces(path):
    """The marks in the store's files. Summaries and pins are stored compressed, so it looks in there too."""
    contents = [file.read_bytes() for file in path.parent.iterdir()]
    with connect(path) as raw:  # a row may be cut up over several pages
        contents += [body for (body,) in raw.execute("SELECT body FROM ebbtide_documents")]
    contents += [inflated(c, start.start()) for c in contents for start in re.finditer(b"\x78\x01", c)]
    kinds = "|".join(sorted(TRACES, reverse=True)).encode()
    return {kind.decode() for content in contents for kind in re.findall(b"qzx(%s)" % kinds, content)}


def inflated(content, start):
    """As much as can be read of a zlib stream that may be partly overwritten."""
    stream, pieces = zlib.decompressobj(), []
    with suppress(zlib.error):
        while not stream.eof and start < len(content):
            pieces.append(stream.decompress(content[start : start + 64]))
            start += 64
    return b"".join(pieces)


async def remove(runtime, how):
    for id in REMOVED:
        await REMOVALS[how][0](runtime, await runtime.get(id))


async def assert_erased(path, how, histories):
    _, left, allowed = REMOVALS[how]
    assert traces(path) == allowed
    async with ebbtide.Runtime(path) as runtime:
        for id in REMOVED:
            chat = await runtime.get(id)
            assert (chat and await chat.history()) == left
            if chat:
                assert await chat.search("round7") == []
                assert [hit.index for hit in await chat.search("otter")] == ([0] if left else [])
        for id in NEIGHBOURS:
            chat = await runtime.get(id)
            assert await chat.history() == histories[id]
            assert (await chat.search("otter"))[0].index == 0
            assert (await chat.search("round7"))[0].index == histories[id].index(round_of(id, 7)[0])
            sent = str((await chat.request()).params)
            assert mark(id, "summary") in sent and mark(id, "pin") in sent


def statements_of(runtime):
    statements = []
    runtime._sessions.supervisor.store._database._writer.set_trace_callback(statements.append)
    return statements


def rewrites(statements):
    return sum(statement.upper().startswith("VACUUM") for statement in statements)


@pytest.mark.parametrize("how", REMOVALS)
async def test_removed_text_is_gone_once_the_runtime_has_closed(path, filled, how):
    async with ebbtide.Runtime(path) as runtime:
        await remove(runtime, how)
    await assert_erased(path, how, filled[1])


async def test_removed_text_is_gone_while_another_runtime_keeps_the_log_open(path, filled):
    async with ebbtide.Runtime(path) as other:
        await (await other.get(REMOVED[0])).history()
        async with ebbtide.Runtime(path) as runtime:
            await remove(runtime, "rewind")
        await assert_erased(path, "rewind", filled[1])


async def test_closing_waits_for_a_checkpoint_that_another_worker_has_begun(path):
    # A worker whose write waited out the rewrite finds a long log, and begins one at once. SQLite then
    # refuses a second without waiting. Here a reader draws out the first, as a large file would.
    def checkpoint():
        with connect(path) as other:
            other.execute("PRAGMA wal_checkpoint(FULL)").fetchall()

    def interfere(statement):
        if rewrites([statement]):
            reader.executescript("BEGIN; SELECT count(*) FROM sqlite_master;")
        elif "wal_checkpoint" in statement and reader.in_transaction and not checkpointer.ident:
            checkpointer.start()
            time.sleep(0.1)
            release.start()

    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as reader:
        checkpointer, release = threading.Thread(target=checkpoint), threading.Timer(0.3, reader.rollback)
        async with ebbtide.Runtime(path) as runtime:
            await remove(runtime, "clear")
            runtime._sessions.supervisor.store._database._writer.set_trace_callback(interfere)
        left = traces(path)
        release.join()
        checkpointer.join()
    assert left == {"pin"}


@pytest.mark.parametrize("how", ["delete", "clear"])
async def test_the_next_runtime_erases_what_a_killed_one_removed(path, filled, how):
    command = [sys.executable, "-c", KILLED_REMOVER, path, how, *REMOVED]
    assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
    async with ebbtide.Runtime(path):
        pass
    await assert_erased(path, how, filled[1])


async def test_the_file_is_rewritten_once_for_all_removals(path):
    async with ebbtide.Runtime(path) as runtime:
        statements = statements_of(runtime)
        for id, (removal, *_) in zip(REMOVED, REMOVALS.values(), strict=False):
            await removal(runtime, await runtime.get(id))
        assert rewrites(statements) == 0
    assert rewrites(statements) == 1

    async with ebbtide.Runtime(path) as runtime:
        statements = statements_of(runtime)
    assert rewrites(statements) == 0


async def test_the_file_is_not_rewritten_when_nothing_was_removed(path):
    async with ebbtide.Runtime(path) as runtime:
        statements = statements_of(runtime)
        chat = await runtime.get(IDS[0])
        await chat.append(*round_of(chat.id, ROUNDS))
        await chat.compact()
        await chat.search("otter")
        history = await chat.history()
        await chat.rewind(len(history))
        await chat.sync([*history, OTHER], rewind=True)
        await chat.fork("fork", len(FIRST))
        await runtime.delete("never made")
    assert statements and rewrites(statements) == 0
