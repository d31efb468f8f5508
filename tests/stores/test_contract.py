"""What every store does, in memory, on SQLite and on PostgreSQL."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import structs

from ebbtide.stores import bodies
from ebbtide_actors.model.errors import Conflict, Locked, StoreError
from ebbtide_actors.ports import Base, Head, Lease, hash_settings
from support.stores.direct import Log, opened

ODD = "a\0b\u2028\r\n\t'\"\\%?你好😀"
LONG = "long text " * 2_000


@pytest.fixture
def store(any_store_url):
    with opened(any_store_url) as store:
        yield store


def count(store, table):
    return store.read(lambda reading: reading.transaction.fetch(f"SELECT count(*) FROM ebbtide_{table}"))[0][
        0
    ]


def test_a_conversation_is_created_once_under_any_name(store):
    names = ["", "a", "a\0", "a\0b", "A", ODD, "\ud800", "n" * 20_000]
    logs = [Log(store, name) for name in names]
    store.create("a", "other", b"other")
    assert store.names() == sorted(names)
    assert len({log.key for log in logs}) == len(names)
    assert logs[1].head() == Head(logs[1].key, "plain", 0, 0, hash_settings(b"settings"))
    assert store.read(lambda reading: reading.document(logs[1].key, "settings")) == b"settings"
    assert store.read(lambda reading: (reading.head("b"), reading.document(logs[1].key, "base"))) == (
        None,
        None,
    )


def test_messages_come_back_exactly_and_in_their_own_key_order(store):
    log = Log(store)
    commit = log.commit(
        {"z": 1, "a": [1.5, None, True, 10**30], "content": ODD},
        {"content": "half \ud83d", ODD: {"b": [LONG, {"c": ODD * 60_000}], "a": LONG + "\udc00"}},
        *map(str, range(1_200)),
    )
    assert store.commit([commit]) == ["written"]
    assert log.rows() == commit.rows
    assert [json.dumps(row.message) for row in log.rows(0, 2)] == [
        json.dumps(r.message) for r in commit.rows[:2]
    ]
    assert log.rows(255, 513) == commit.rows[255:513]
    assert log.rows(5, 5) == log.rows(5_000) == []


def test_each_write_in_a_batch_has_its_own_outcome(store):
    good, stale, gone, clash, unencodable, last = (Log(store, name, "first") for name in "abcdef")
    batch = [
        good.commit("second"),
        stale.commit("second", revision=1),
        gone.commit("second"),
        clash.commit(rows=clash.rows()),
        unencodable.commit({"content": object()}),
        last.commit("second"),
        good.commit("rival"),
    ]
    store.delete(gone.name)
    outcomes = [type(o) if isinstance(o, Exception) else o for o in store.commit(batch)]
    assert outcomes == ["written", "stale", "stale", StoreError, StoreError, "written", "stale"]
    assert good.texts() == last.texts() == ["first", "second"]
    for log in (stale, clash, unencodable):
        assert (log.texts(), log.head().revision) == (["first"], 1)


def test_of_rival_writes_one_wins(store):
    logs = [Log(store, str(number)) for number in range(12)]
    batches = [[log.commit(str(rival)) for log in logs[:: 1 if rival % 2 else -1]] for rival in range(6)]

    def commit(batch):
        outcomes = store.commit(batch)
        again = [write for write, outcome in zip(batch, outcomes, strict=True) if isinstance(outcome, Locked)]
        return outcomes + (commit(again) if again else [])

    with ThreadPoolExecutor(6) as pool:
        outcomes = [outcome for batch in pool.map(commit, batches) for outcome in batch]
    assert (outcomes.count("written"), outcomes.count("stale")) == (12, 60)


def test_a_base_replaces_the_journal_that_it_covers(store):
    log = Log(store)

    def state():
        journal, base = store.read(lambda r: (r.journal(log.key, 0), r.document(log.key, "base")))
        return journal, base, log.head().base_revision

    log.write(edits=b"one")
    log.write(edits=b"\0two\n")
    assert state() == ([(1, b"one"), (2, b"\0two\n")], None, 0)
    assert store.read(lambda reading: reading.journal(log.key, 1)) == [(2, b"\0two\n")]
    log.write(edits=b"three", base=Base(2, lambda: b"at two"))
    assert state() == ([(3, b"three")], b"at two", 2)
    log.write(edits=b"four", base=Base(4, lambda: b"at four"), settings=b"new")
    assert state() == ([], b"at four", 4)
    assert store.read(lambda reading: reading.document(log.key, "settings")) == b"new"


def test_an_append_key_is_honoured_until_its_messages_are_truncated(store):
    log, other = Log(store, "a", "zero"), Log(store, "b")
    assert log.write("one", "two", append_key=ODD) == other.write("x", append_key=ODD) == "written"
    log.write("three", append_key="")
    assert log.write("again", append_key=ODD) == log.write("again", append_key=ODD, revision=1) == range(1, 3)
    assert log.write("again", append_key="") == range(3, 4)
    assert log.head().revision == 3
    log.write(truncate=3)
    assert log.write("again", append_key=ODD) == range(1, 3)
    log.write(truncate=2)
    assert log.write("again", append_key=ODD) == "written"
    assert log.texts() == ["zero", "one", "again"]


def test_a_long_string_is_stored_once_and_goes_with_its_last_message(store):
    log = Log(store, "a", "short", LONG, LONG)
    log.write(LONG, LONG + "!")
    assert count(store, "blobs") == 2
    log.write("new", truncate=2)
    assert (log.texts(), count(store, "blobs")) == (["short", LONG, "new"], 1)
    log.write(truncate=1)
    assert count(store, "blobs") == 0


def test_a_lease_has_one_holder_and_fences_the_one_before(store):
    log = Log(store)
    first, second = Lease(ODD, "compact", "first"), Lease(ODD, "compact", "second")
    assert log.write(fence=first) == "fenced"
    assert store.acquire(first, 600) and store.acquire(first, 600)
    assert store.acquire(structs.replace(second, purpose="turn"), 600)
    store.release(second)
    store.renew([second], -1)
    assert not store.acquire(second, 600)
    assert log.write("mine", fence=first) == "written"
    store.renew([first], -1)
    assert store.acquire(second, 600)
    store.renew([first], 600)
    assert log.write("late", fence=first) == "fenced"
    store.release(second)
    assert store.acquire(first, 600)
    assert log.texts() == ["mine"]


def test_a_fork_has_its_own_copy(store):
    source = Log(store, "source", "zero", LONG, LONG + "!")
    source.write("three")
    store.fork(source.key, 1, "fork", 2, b"base", b"its own")
    fork = Log(store, "fork")
    assert fork.head() == Head(fork.key, "plain", 1, 1, hash_settings(b"its own"))
    with pytest.raises(Conflict):
        store.fork(source.key, 2, "fork", 1, b"", b"")
    source.write("other", "history", truncate=0)
    with pytest.raises(Conflict):
        store.fork(source.key, 2, "late", 1, b"", b"")
    store.delete("source")
    with pytest.raises(Conflict):
        store.fork(source.key, 3, "late", 0, b"", b"")
    assert (store.names(), fork.texts(), fork.found("zero")) == (["fork"], ["zero", LONG], [0])
    assert count(store, "blobs") == 1
    assert store.read(lambda r: [r.document(fork.key, n) for n in ("base", "settings")]) == [
        b"base",
        b"its own",
    ]


def test_delete_leaves_no_row_and_its_key_is_never_used_again(store):
    log = Log(store)
    log.write("hello", LONG, edits=b"edit", append_key="key", base=Base(0, lambda: b"base"))
    assert log.found("hello") == [0]
    store.delete(log.name)
    store.delete(log.name)
    tables = ("heads", "messages", "blobs", "journal", "documents", "append_keys", "indexed")
    assert [count(store, table) for table in tables] == [0] * len(tables)
    assert store.matches(log.key, ["hello"]).holders == [[]]
    assert not store.is_current(log.key, 1)
    assert store.index_some(log.key)
    assert Log(store).key != log.key


def test_only_the_stored_revision_is_ever_current(store, any_store_url):
    log = Log(store, "a", "hello")
    assert [store.is_current(log.key, n) for n in (0, 1, 2)] == [
        False,
        "postgres" not in any_store_url[:8],
        False,
    ]


def test_find_gives_the_newest_messages_that_hold_a_string(store):
    across = "x" * (bodies.PART - 3) + ODD + "y" * 100
    log = Log(store, "a", ODD, "nothing", across, *["often"] * 60, across)
    Log(store, "b", ODD)
    assert [row.index for row in store.find(log.key, ODD)] == [63, 2, 0]
    assert [row.index for row in store.find(log.key, "often")] == list(range(62, 12, -1))
    assert store.find(log.key, "%") != store.find(log.key, "%o") == []


def test_rival_indexers_index_each_message_once(store):
    log = Log(store, "a", *(f"word{number} common" for number in range(1_500)))

    def index(_):
        while not store.index_some(log.key):
            pass

    assert not store.index_some(log.key)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(index, range(3)))
    assert store.matches(log.key, ["common", "word700"]).holders == [list(range(1_500)), [700]]


def test_closing_ends_every_thread_and_later_calls_fail(any_store_url):
    before = set(threading.enumerate())
    with opened(any_store_url) as store:
        commit = Log(store).commit("hello")
    store.close()
    assert set(threading.enumerate()) <= before
    assert not store.is_current(commit.key, 0)
    assert isinstance(store.commit([commit])[0], StoreError)
    with pytest.raises(StoreError, match="closed"):
        store.names()
