"""Takes the last traces of removed text off a SQLite file.

secure_delete zeroes a row, but not the copy that moving it between pages now and then leaves in a page's
unused space, nor its words in the search index. Only a rewrite of the file does. So each removal is noted in
the store, and one rewrite, when a runtime closes or after a redaction, serves them all.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ebbtide_actors.kernel.leases import SECONDS as LEASE_SECONDS
from ebbtide_actors.model.errors import StoreError

from .database import WAIT_SECONDS, Database, Transaction, insert
from .sqlite_words import shard_of

SCHEMA = "CREATE TABLE ebbtide_removals (shard INTEGER PRIMARY KEY, count INTEGER NOT NULL)"

_NOTICE = b"a long write"  # the holder of a lease that announces one
_SLOWEST = 5_000_000  # bytes that a rewrite is allowed a second for


def note_removal(transaction: Transaction, *keys: int) -> None:
    rows = [(shard_of(key), 1) for key in keys]
    insert(transaction, "ebbtide_removals", rows, "ON CONFLICT (shard) DO UPDATE SET count = count + 1")


def erase(database: Database, writer: Transaction) -> None:
    """`writer` is the database's own connection, outside any transaction."""
    removals = writer.fetch("SELECT shard, count FROM ebbtide_removals")
    if not removals:
        return
    with announced(database, writer) as deadline:
        for shard, _ in removals:
            database.write(partial(database.words.purge, key=shard))
        writer.run("PRAGMA temp_store = FILE")  # the copy is as large as the store
        writer.run("VACUUM")
        writer.run("PRAGMA temp_store = MEMORY")
        # It waits for readers by itself, but gives -1 at once while another worker is checkpointing.
        while (outcome := writer.fetch("PRAGMA wal_checkpoint(TRUNCATE)")[0])[0]:
            if outcome[1] != -1 or time.monotonic() > deadline:
                raise StoreError("another connection keeps the write-ahead log in use")
            time.sleep(0.01)
    # By count, since another worker may have removed more meanwhile.
    sql = "DELETE FROM ebbtide_removals WHERE shard = ? AND count = ?"
    database.write(lambda transaction: [transaction.run(sql, removal) for removal in removals])


@contextmanager
def announced(database: Database, writer: Transaction) -> Iterator[float]:
    """Has other workers wait out a rewrite of the file, and keeps the leases that they cannot renew."""
    [(size,)] = writer.fetch("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    now, seconds, name = database.now, WAIT_SECONDS + size / _SLOWEST, os.urandom(16)
    others = f"UPDATE ebbtide_leases SET expires = {{}} WHERE holder != ? AND expires > {now}"

    def begin(transaction: Transaction) -> None:
        transaction.run(others.format("expires + ?"), [seconds, _NOTICE])
        transaction.run(f"INSERT INTO ebbtide_leases VALUES (?, ?, {now} + ?)", [name, _NOTICE, seconds])

    def end(transaction: Transaction) -> None:
        transaction.run(f"DELETE FROM ebbtide_leases WHERE expires <= {now} OR digest = ?", [name])
        if not is_announced(transaction, now):
            transaction.run(others.format(f"min(expires, {now} + ?)"), [LEASE_SECONDS, _NOTICE])
        # For the sake of a worker whose wait for the lock is just ending.
        transaction.run(f"INSERT INTO ebbtide_leases VALUES (?, ?, {now} + 1)", [name, _NOTICE])

    database.write(begin)
    try:
        yield time.monotonic() + seconds
    finally:
        database.write(end)


def is_announced(transaction: Transaction, now: str) -> bool:
    with suppress(sqlite3.Error):
        return bool(
            transaction.fetch(f"SELECT 1 FROM ebbtide_leases WHERE holder = ? AND expires > {now}", [_NOTICE])
        )
    return False
