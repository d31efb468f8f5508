"""Opening, locks, full disks, lost servers, damage, and what is left on disk."""

import logging
import os
import random
import sqlite3
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ebbtide.stores import open_store, sqlite_words
from ebbtide_actors.model.errors import StoreError
from support.stores.direct import Log, connect, opened, text_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store ?#%.db"


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_eight_threads_may_create_one_store_at_once(store_url):
    barrier = threading.Barrier(8)

    def work(number):
        barrier.wait()
        with opened(store_url) as store:
            Log(store, str(number), "hello")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    with opened(store_url) as store:
        assert store.names() == list("01234567")


def test_a_write_whose_second_statement_fails_leaves_nothing_and_holds_no_lock(store_url):
    with opened(store_url) as store, opened(store_url) as other:
        log = Log(store, "a", "private words")
        failure = log.write(rows=log.rows())
        assert isinstance(failure, StoreError)
        assert "private" not in "".join(traceback.format_exception(failure)) and not failure.__context__
        assert Log(other, "a", "next").texts() == ["private words", "next"]


def test_a_read_is_one_snapshot(store_url):
    with opened(store_url) as store:
        log = Log(store, "a", "one")

        def look(reading):
            head = reading.head("a")
            log.write("two")
            return head.revision, len(reading.rows(head.key, 0))

        assert store.read(look) == (1, 1)


def test_a_truncation_during_indexing_keeps_the_old_words_out(store_url):
    with opened(store_url) as store:
        log = Log(store, "a", "walrus")

        def rewind_meanwhile(format, message):
            log.write("otter", truncate=0)
            return message["content"]

        with closing(open_store(store_url, rewind_meanwhile)) as slow:
            assert not slow.index_some(log.key)
        assert (log.found("walrus"), log.found("otter")) == ([], [0])


def test_a_newer_format_is_refused_untouched(store_url, tmp_path):
    with opened(store_url) as store:
        Log(store, "a", "hello")
    with connect(store_url) as raw:
        is_file = isinstance(raw, sqlite3.Connection)
        raw.execute("PRAGMA user_version = 3" if is_file else "UPDATE ebbtide_format SET version = 3")
    before = files(tmp_path)
    with pytest.raises(StoreError, match="version 3"):
        opened(store_url)
    assert files(tmp_path) == before


def test_read_only_neither_creates_nor_writes(store_url, tmp_path):
    with pytest.raises(StoreError):
        opened(store_url, read_only=True)
    assert files(tmp_path) == {}
    with opened(store_url) as store:
        log = Log(store, "a", "hello", "a walrus")
    before = files(tmp_path)
    with opened(store_url, read_only=True) as log.store:
        assert log.found("walrus") == [1]
        assert isinstance(log.write("more"), StoreError)
        with pytest.raises(StoreError, match="read-only"):
            log.store.delete("a")
    assert files(tmp_path) == before


@pytest.mark.parametrize("kind", ["text", "foreign", "cut short"])
def test_a_foreign_or_damaged_file_is_refused_untouched(path, kind):
    if kind == "text":
        path.write_text("not a database\n" * 100)
    elif kind == "foreign":
        with connect(path) as raw:
            raw.execute("CREATE TABLE theirs (x)")
    else:
        with opened(path) as store:
            Log(store, "a", *["hello " * 500] * 100)
        os.truncate(path, path.stat().st_size // 2)
    before = files(path.parent)
    with pytest.raises(StoreError, match="cannot open"):
        opened(path)
    assert files(path.parent) == before


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE ebbtide_messages SET body = substr(body, 1, 20)",
        "DELETE FROM ebbtide_messages WHERE id & 255 = 1",
        "DELETE FROM ebbtide_blobs",
    ],
)
def test_damaged_messages_are_an_error_and_can_still_be_deleted(path, damage):
    with opened(path) as store, connect(path) as raw:
        log = Log(store, "a", "private words", "second", "long " * 5_000)
        store.index_some(log.key)
        raw.execute(damage)
        with pytest.raises(StoreError, match="damaged") as caught:
            log.rows()
        assert not caught.value.__context__
        store.delete("a")
        assert store.matches(log.key, ["private", "second", "long"]).holders == [[], [], []]


def test_a_place_where_no_file_can_be_is_an_error(tmp_path):
    for place in (tmp_path, tmp_path / "missing" / "store.db", "", "a\0b", "mysql://user:hunter2@/db"):
        with pytest.raises(StoreError) as caught:
            opened(place)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("exists", [False, True])
def test_the_files_are_private(path, exists):
    if exists:
        path.touch(0o644)
    with opened(path) as store:
        Log(store, "a", "hello")
        assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 3
    assert list(path.parent.iterdir()) == [path]  # the last connection to close removes the other two


def test_a_locked_file_fails_a_batch_with_one_wait_and_heals(path):
    with opened(path) as store, connect(path) as raw:
        logs = [Log(store, name) for name in "abc"]
        statements = []
        store._database._writer.execute("PRAGMA busy_timeout = 20")
        store._database._writer.set_trace_callback(statements.append)
        raw.execute("BEGIN IMMEDIATE")
        batch = [log.commit("hello") for log in logs]
        assert ["locked" in str(outcome) for outcome in store.commit(batch)] == [True] * 3
        assert statements.count("BEGIN IMMEDIATE") == 1
        assert store.is_current(logs[0].key, 0)
        raw.execute("ROLLBACK")
        statements.clear()
        assert store.commit(batch) == ["written"] * 3
        assert len(statements) == 4


def test_a_full_disk_fails_only_what_does_not_fit_and_heals(path):
    with opened(path) as store:
        small, large = Log(store, "small"), Log(store, "large")
        store._database._writer.execute("PRAGMA max_page_count = 40").fetchall()
        too_much = large.commit("x" * 1_000_000)
        failure, written = store.commit([too_much, small.commit("fits")])
        assert ("full" in str(failure), written, large.texts()) == (True, "written", [])
        store._database._writer.execute("PRAGMA max_page_count = 100000").fetchall()
        assert store.commit([too_much]) == ["written"]


@pytest.fixture
def one_index_table(monkeypatch):
    monkeypatch.setattr(sqlite_words, "SHARDS", 1)


def test_deleted_text_is_not_in_the_files(path, one_index_table):
    with opened(path) as store:
        secret, neighbour = Log(store, "qzxname"), Log(store, "neighbour")
        for turn in range(30):
            secret.write(
                f"qzxword{turn} " * 20, f"qzxlong{turn} " * 2_000, edits=b"qzxedit", settings=b"qzxset"
            )
            neighbour.write(f"kept{turn}")
            store.index_some(secret.key), store.index_some(neighbour.key)
        secret.write(truncate=50)
        store.delete(secret.name)
        assert store.matches(neighbour.key, ["kept7"]).holders == [[7]]
    assert not any(b"qzx" in content for content in files(path.parent).values())


def test_words_indexed_by_another_release_are_still_removed(path, one_index_table):
    with closing(open_store(path, lambda format, message: "qzxold")) as store:
        log, neighbour = [Log(store, name, "hello") for name in "ab"]
        store.index_some(log.key), store.index_some(neighbour.key)
    with opened(path) as neighbour.store:
        neighbour.store.delete(log.name)
        assert neighbour.found("hello") == [0]
    assert b"qzx" not in path.read_bytes()


def test_the_file_stays_under_twice_the_text(path):
    chance = random.Random(0)
    vocabulary = [chance.randbytes(chance.randint(1, 4)).hex() for _ in range(3_000)]
    often = [1 / rank for rank in range(1, 3_001)]
    texts = [
        " ".join(chance.choices(vocabulary, often, k=int(1.5 ** chance.uniform(6, 20)))) for _ in range(600)
    ]
    with opened(path) as store:
        assert Log(store, "a", *texts).found(vocabulary[0])
    assert path.stat().st_size < 2 * sum(map(len, texts))


def test_postgres_without_its_driver_names_the_extra():
    script = "import sys; sys.modules['psycopg'] = None; from ebbtide.stores import open_store as o"
    script += "; o(':memory:', str).close(); o('postgres:///x', str)"
    assert (
        "ebbtide[postgres]"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2@/db?host={folder}",
        "postgresql://user:hunter2%zz@/db?host={folder}",
        "postgresql://user@/db?host={folder}&hunter2",
        "postgresql://user@/db?host={folder}&connect_timeout=hunter2",
    ],
)
def test_no_error_or_log_holds_the_password(url, tmp_path, caplog):
    pytest.importorskip("psycopg")
    caplog.set_level(logging.INFO)
    with pytest.raises(StoreError, match="cannot open") as caught:
        open_store(url.format(folder=tmp_path), text_of)
    assert "hunter2" not in str(caught.value) + caplog.text
    assert not caught.value.__context__


def cut_connections(raw):
    others = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'ebbtide'"
    raw.execute(f"SELECT pg_terminate_backend(pid, 5000) {others}")


def test_dead_pooled_connections_are_replaced_unnoticed(postgres_url):
    with opened(postgres_url) as store, connect(postgres_url) as raw:
        log = Log(store)
        commit = store.read(lambda _: store.read(lambda _: log.commit("hello")))  # fills the pool
        cut_connections(raw)
        assert store.commit([commit]) == ["written"]


def test_a_write_is_not_repeated_once_commit_was_sent(postgres_url):
    with opened(postgres_url) as store, connect(postgres_url) as raw:
        calls = []
        with pytest.raises(StoreError, match="lost"):
            store._database.write(lambda session: calls.append(cut_connections(raw)))
        assert len(calls) == 1
        assert Log(store, "a", "healed").texts() == ["healed"]
