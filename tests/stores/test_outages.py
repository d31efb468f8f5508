"""Stores that freeze, are locked, or go back in time under a live runtime."""

import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial

import anyio
import pytest

import ebbtide
from ebbtide.stores import postgres, words
from ebbtide_actors.kernel import leases, threads
from support import HANG, prose, shown
from support.fake import user
from support.stores import cluster
from support.stores.direct import connect
from support.stores.fixtures import no_postgres
from support.stores.worker import FORMAT, SETTINGS, response

pytestmark = pytest.mark.anyio

HEADS = "ebbtide_heads"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server(postgres_url):  # runs and skips with the other PostgreSQL tests
    if not cluster.programs():
        no_postgres("needs initdb and pg_ctl")
    with cluster.scratch_cluster() as running:
        yield running


def said(*texts):
    return [user(FORMAT, text) for text in texts]


async def opened(runtime, id, *texts):
    chat = await runtime.conversation(id, **SETTINGS)
    for message in said(*texts):
        await chat.append(message)
    return chat


async def take_turn(chat):
    async with chat.turn():
        pass


async def until(condition):
    with anyio.fail_after(HANG):
        while not condition():
            await anyio.sleep(0.01)


@asynccontextmanager
async def started(calls):
    """Runs them at once. Gives, by name, the value or the error of each that has ended so far."""
    outcomes = {}

    async def run(name, call):
        try:
            outcomes[name] = await call()
        except ebbtide.Error as error:
            outcomes[name] = error

    async with anyio.create_task_group() as tasks:
        for name, call in calls.items():
            tasks.start_soon(run, name, call)
        yield outcomes


async def outcomes_of(calls):
    async with started(calls) as outcomes:
        pass
    return outcomes


def failures(outcomes):
    return {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Exception)}


def assert_all_store_errors(outcomes):
    assert {name: o for name, o in outcomes.items() if not isinstance(o, ebbtide.StoreError)} == {}


@contextmanager
def guarded(release):
    """Calls `release` after the block, or from a thread if it hangs, since a hang may resist cancellation."""
    hung = threading.Event()
    guard = threading.Timer(HANG, lambda: (hung.set(), release()))
    guard.start()
    try:
        yield
    finally:
        guard.cancel()
        guard.join()
        release()
        assert not hung.is_set(), "it did not end by itself"


# A frozen server


@pytest.fixture
def impatient_url(server, monkeypatch):
    monkeypatch.setattr(postgres, "SILENCE_SECONDS", 1)
    return f"{server.url}&connect_timeout=2"


@contextmanager
def frozen(server):
    with guarded(server.thaw):
        server.freeze()
        yield


async def test_every_call_to_a_frozen_server_fails_and_works_again_after_it(server, impatient_url):
    async with ebbtide.Runtime(impatient_url) as runtime:
        busy = await opened(runtime, "busy", "otters")
        request = await busy.request()
        kinds = {
            "append": lambda chat: chat.append(*said("more")),
            "sync": lambda chat: chat.sync(said("otters", "more")),
            "request": lambda chat: chat.request(),
            "history": lambda chat: chat.history(),
            "export": lambda chat: chat.export(),
            "status": lambda chat: chat.status(),
            "search": lambda chat: chat.search("otters"),
            "pin": lambda chat: chat.pin("key", "text"),
            "compact": lambda chat: chat.compact(),
            "settle": lambda chat: chat.settle(),
            "clear": lambda chat: chat.clear(),
            "fork": lambda chat: chat.fork(f"{chat.id} fork"),
            "turn": take_turn,
            "get": lambda chat: runtime.get(chat.id),
            "open": lambda chat: opened(runtime, f"{chat.id} new"),
            "list": lambda chat: runtime.conversations(),
            "delete": lambda chat: runtime.delete(chat.id),
        }
        calls = {"record": partial(busy.record, request, response("Yes."))}
        for kind, call in kinds.items():
            for number in range(3):
                calls[kind, number] = partial(call, await opened(runtime, f"{kind} {number}", "otters"))
        # So many that they outlast the guard if each waits out the silence in its turn.
        for kind in ("append", "request", "turn"):
            calls |= {("busy", kind, number): partial(kinds[kind], busy) for number in range(30)}

        with frozen(server):
            outcomes = await outcomes_of(calls)
        assert_all_store_errors(outcomes)

        with anyio.fail_after(HANG):
            while failures(await outcomes_of({"list": runtime.conversations})):
                await anyio.sleep(0.05)
            async with busy.turn():
                assert await busy.append(*said("after")) == [1]
            assert await busy.history() == said("otters", "after")
            assert [hit.index for hit in await busy.search("otter")] == [0]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_frozen_server_holds_up_neither_a_deadline_nor_closing(server, impatient_url, anyio_backend):
    async with AsyncExitStack() as stack:
        runtime = await stack.enter_async_context(ebbtide.Runtime(impatient_url))
        held, waiting = await opened(runtime, "held", "one"), await opened(runtime, "waiting", "one")
        await stack.enter_async_context(held.turn())
        with frozen(server):
            for call in (partial(take_turn, waiting), partial(waiting.append, *said("two"))):
                with anyio.move_on_after(0.1) as deadline:
                    await call()
                assert deadline.cancelled_caught
            await stack.aclose()  # with a turn to leave and a write to flush
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("ebbtide")] == []


async def test_a_runtime_does_not_start_on_a_frozen_server(server, impatient_url):
    with frozen(server), pytest.raises(ebbtide.StoreError):
        async with ebbtide.Runtime(impatient_url):
            pass


# A locked row


@contextmanager
def locked(url, id):
    with connect(url) as raw, guarded(raw.rollback):
        raw.execute("BEGIN")
        assert raw.execute(f"SELECT 1 FROM {HEADS} WHERE name = %s FOR UPDATE", [id.encode()]).fetchall()
        yield


def callers(runtime, chat, *kinds):
    """Of each kind, more than a runtime has threads or connections."""
    calls = {
        "append": partial(chat.append, *said("more")),
        "search": partial(chat.search, "otter"),  # it has to write the index
        "delete": partial(runtime.delete, chat.id),
    }
    return {(kind, number): calls[kind] for kind in kinds for number in range(10)}


@pytest.mark.parametrize("kinds", [("append", "search"), ("delete",)], ids="-".join)
async def test_only_its_own_callers_wait_for_a_locked_conversation(postgres_url, monkeypatch, kinds):
    async def use(other):
        async with other.turn():
            await other.append(*said("wombats"))
            assert "wombats" in shown(await other.request())
        assert [hit.index for hit in await other.search("wombat")] == [1]
        await runtime.delete(other.id)

    monkeypatch.setattr(threads, "LOCK_SECONDS", 2 * HANG)
    async with ebbtide.Runtime(postgres_url) as runtime, AsyncExitStack() as stack:
        chat = await opened(runtime, "locked", "otters")
        others = {n: partial(use, await opened(runtime, f"other {n}", "otters")) for n in range(10)}
        with locked(postgres_url, chat.id):
            own = await stack.enter_async_context(started(callers(runtime, chat, *kinds)))
            await anyio.sleep(0.2)  # so that they are ahead in every queue
            assert failures(await outcomes_of(others)) == {}
            assert [name for name in own if name[0] != "search"] == []
        await stack.aclose()

        assert failures(own) == {}
        if "delete" in kinds:
            assert await runtime.conversations() == []
        else:
            assert await chat.history() == said("otters", *["more"] * 10)
            assert [[hit.index for hit in own["search", n]] for n in range(10)] == [[0]] * 10


async def test_the_callers_of_a_conversation_that_stays_locked_fail(postgres_url, monkeypatch):
    monkeypatch.setattr(threads, "LOCK_SECONDS", 0.2)
    async with ebbtide.Runtime(postgres_url) as runtime:
        chat = await opened(runtime, "locked", "otters")
        calls = callers(runtime, chat, "append", "search", "delete")
        with locked(postgres_url, chat.id):
            assert_all_store_errors(await outcomes_of(calls))
        await chat.append(*said("after"))
        assert await chat.history() == said("otters", "after")


# Lost writes


class RestoredFile:
    def __init__(self, folder):
        self.url, self._backup = str(folder / "store.db"), folder / "backup.db"

    @contextmanager
    def losing_writes(self):
        with connect(self.url) as store, connect(self._backup) as backup:
            store.backup(backup)
            yield
            backup.backup(store)


class FailedOver:
    def __init__(self, primary, replica):
        self._primary, self._replica = primary, replica
        hosts = f"host={primary.folder},{replica.folder}&port=5432,5432"
        self.url = f"postgresql://ebbtide@/postgres?{hosts}&sslmode=disable&target_session_attrs=read-write"

    @contextmanager
    def losing_writes(self):
        self._replica.copy(self._primary)
        self._replica.start()
        yield
        self._primary.crash()
        self._replica.promote()


@pytest.fixture(params=["restored SQLite backup", "PostgreSQL failover"])
def store(request, tmp_path):
    if "SQLite" in request.param:
        yield RestoredFile(tmp_path)
    else:
        primary = request.getfixturevalue("server")
        with cluster.empty_cluster() as replica:
            yield FailedOver(primary, replica)


async def test_a_lost_conversation_never_reads_or_writes_one_made_after_it(store):
    async def ask(chat):
        return shown(await chat.request())

    async def fork(chat):
        return await (await chat.fork(f"{chat.id} fork")).history()

    # Whichever call comes first may set the runtime right, so each kind gets a conversation of its own.
    uses = {
        "append": lambda chat: chat.append(*said("alpha again")),
        "history": lambda chat: chat.history(),
        "search": lambda chat: chat.search("beta"),
        "request": ask,
        "fork": fork,
        "sync": lambda chat: chat.sync(said("alpha", "alpha again")),
        "record": lambda chat: chat.record(requests[chat.id], response("alpha answered")),
        "pin": lambda chat: chat.pin("alpha", "alpha pinned"),
        "clear": lambda chat: chat.clear(),
    }
    async with ebbtide.Runtime(store.url) as runtime:
        with store.losing_writes():
            lost = {kind: await opened(runtime, kind, "alpha") for kind in uses}
            requests = {kind: await chat.request() for kind, chat in lost.items()}
        # Made in the same order and by the same writes, they would get the same serial keys and revisions.
        later = [await opened(runtime, f"later {kind}", "beta") for kind in uses]
        before = [await ask(chat) for chat in later]

        for kind, use in uses.items():
            with suppress(ebbtide.Conflict, ebbtide.InvalidMessage):  # it is gone, or empty
                assert "beta" not in str(await use(lost[kind])), kind
        for kind, chat in lost.items():
            await chat.append(*said("alpha at last"))
            history = await chat.history()
            assert "beta" not in str(history) and history[-1:] == said("alpha at last"), kind

    async with ebbtide.Runtime(store.url) as runtime:
        later = [await runtime.get(chat.id) for chat in later]
        assert [await chat.history() for chat in later] == [said("beta")] * len(uses)
        assert [await ask(chat) for chat in later] == before


async def test_a_runtime_follows_a_conversation_that_went_back_and_took_another_course(store):
    lost, held = said("kept", "lost 1", "lost 2"), said("kept", "other 1", "other 2")

    async def write(chat, messages):
        for length in range(2, len(messages) + 1):
            await chat.sync(messages[:length])
        await chat.request()
        await chat.settle()

    def revisions():
        with connect(store.url) as raw:
            return dict(raw.execute(f"SELECT name, revision FROM {HEADS}").fetchall())

    async with ebbtide.Runtime(store.url) as runtime, ebbtide.Runtime(store.url) as second:
        # Named for the call that each gets first.
        ids = ("history", "request", "append", "sync", "stale sync", "overtaken", "behind")
        chats = {id: await opened(runtime, id, "kept") for id in ids}
        with store.losing_writes():
            for chat in chats.values():
                await write(chat, lost)
            before = revisions()
        for id in ids[:-1]:
            await write(await opened(second, id), held)
        assert [id for id, revision in revisions().items() if revision != before[id]] == [b"behind"]
        await opened(second, "overtaken", "other 3")

        assert await chats["history"].history() == held
        assert "lost" not in shown(await chats["request"].request())
        assert await chats["append"].append(*said("next")) == [3]
        assert await chats["sync"].sync([*held, *said("next")]) == [3]
        with pytest.raises(ebbtide.Conflict):
            await chats["stale sync"].sync([*lost, *said("next")])
        assert await chats["behind"].sync(lost) == [1, 2]

        for id, chat in chats.items():
            theirs = await opened(second, id)
            assert shown(await chat.request()) == shown(await theirs.request()), id
            assert await chat.sync(await theirs.history()) == [], id


# Long searches


async def test_searches_index_a_large_result_once_and_hold_up_no_lease(store_url, monkeypatch):
    large, distinct = f"{prose(100_000)} wombats", words.distinct
    indexed, go_on = [], threading.Event()

    def distinct_slowly(text):
        if len(text) > 1_000:  # not a query
            indexed.append(len(text))
            go_on.wait()
        return distinct(text)

    async def renewal():
        sql = "SELECT max(expires) FROM ebbtide_leases"
        last = raw.execute(sql).fetchall()
        await until(lambda: raw.execute(sql).fetchall() != last)

    monkeypatch.setattr(words, "distinct", distinct_slowly)
    monkeypatch.setattr(leases, "SECONDS", 0.8)
    async with ebbtide.Runtime(store_url) as runtime, AsyncExitStack() as stack:
        raw = stack.enter_context(connect(store_url))
        chat, held, free = [await opened(runtime, id, "Go.") for id in ("searched", "held", "free")]
        [call] = (await chat.record(await chat.request(), response("", calls=1))).tool_calls
        await stack.enter_async_context(held.turn())
        with guarded(go_on.set):
            index = await chat.tool_result(call.id, large)
            searches = dict.fromkeys(range(6), partial(chat.search, "wombat"))
            found = await stack.enter_async_context(started(searches))
            await until(lambda: indexed)
            for _ in range(3):  # the first may come before the last search has begun
                await renewal()
            await take_turn(free)
            assert not found
    assert [[hit.index for hit in hits] for hits in found.values()] == [[index]] * 6
    assert round(sum(indexed) / len(large)) == 1


async def test_a_reply_to_a_lost_request_is_refused(store):
    async with ebbtide.Runtime(store.url) as runtime:
        chat = await opened(runtime, "chat", "kept")
        with store.losing_writes():
            await chat.append(*said("lost question"))
            request = await chat.request()
        await chat.append(*said("other question"))
        with pytest.raises(ebbtide.Conflict):
            await chat.record(request, response("lost answer"))
        assert await chat.history() == said("kept", "other question")
