"""PostgreSQL, through psycopg.

The driver's messages can quote a row or a piece of the URL, so none is passed on or chained.
"""

import time
from collections.abc import Callable
from functools import partial

import psycopg

from ebbtide_actors.model.errors import Locked, Outage, Stalled, StoreError

from . import migrations, postgres_words, schema
from .database import WAIT_SECONDS, Database, T, Transaction, WordIndex
from .postgres_pool import Pool

SILENCE_SECONDS = 10.0  # for which a statement may go unanswered

_TYPES = {
    "int": "BIGINT",
    "bytes": "BYTEA",
    "unclustered_key": "PRIMARY KEY",
    "clustered": "",
}
_SET_UP_LOCK = int.from_bytes(b"ebbtide")
_SET_UP_SECONDS = 600  # for another worker's migration
_BRIEF_WAIT_MS = 50  # a write that meets a lock leaves its thread to others, and is tried again


def _begin(isolation: str, lock_ms: float) -> str:
    """Set for each transaction, so that it works behind a pooler. A frozen worker must not keep its locks."""
    return (
        f"BEGIN ISOLATION LEVEL {isolation}; SET LOCAL lock_timeout = {int(lock_ms)}; "
        "SET LOCAL idle_in_transaction_session_timeout = 30000"
    )


_READ = _begin("REPEATABLE READ READ ONLY", WAIT_SECONDS * 1000)
_WRITE = _begin("READ COMMITTED", _BRIEF_WAIT_MS)
_SET_UP = _begin("READ COMMITTED", WAIT_SECONDS * 1000)


class Postgres(Database):
    words: WordIndex = postgres_words.PostgresWords()
    now = "extract(epoch FROM clock_timestamp())::float8"
    for_update = "FOR UPDATE"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    position = "position(? IN {})"

    def __init__(self, url: str, read_only: bool) -> None:
        self._read_only = read_only
        self._pool = Pool(url, lambda: SILENCE_SECONDS)
        try:
            self._transact(_SET_UP, partial(_set_up, read_only))
            return
        except StoreError as error:
            failure = StoreError(f"cannot open the PostgreSQL store: {error}")
        self._pool.close()
        raise failure

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._transact(_READ, work)

    def write(self, work: Callable[[Transaction], T], urgent: bool = False) -> T:
        if self._read_only:
            raise Outage("the store is read-only")
        return self._transact(_WRITE, work, urgent)

    def _transact(self, begin: str, work: Callable[[Transaction], T], urgent: bool = False) -> T:
        for _ in range(3):  # after a restart or a failover, the pooled connections are dead
            with self._pool.lend(urgent) as link:
                committing = False
                try:
                    link.command(begin)
                    result = work(link)
                    committing = True
                    link.command("COMMIT")
                    return result
                except psycopg.Error as error:
                    failure, lost = _translate(error, begin), link.is_lost
                if link.was_cut:
                    raise Stalled(f"PostgreSQL gave no answer within {SILENCE_SECONDS:g} seconds")
            if not lost:
                raise failure
            if committing and begin != _READ:  # the write may have happened
                break
        raise Outage("the connection to PostgreSQL was lost")

    def close(self) -> None:
        self._pool.close()


def _version(read_only: bool, transaction: Transaction) -> int:
    """0 where there is no store yet."""
    # Not to_regclass, whose cache would miss what another process created while this one waited.
    exists = "SELECT 1 FROM pg_tables WHERE tablename = 'ebbtide_format'"
    if not transaction.fetch(f"{exists} AND schemaname = ANY (current_schemas(false))"):
        if read_only:
            raise StoreError("the database holds no ebbtide store")
        return 0
    version: int = transaction.fetch("SELECT coalesce(max(version), 0) FROM ebbtide_format")[0][0]
    schema.check_version(version, read_only)
    return version


def _set_up(read_only: bool, transaction: Transaction) -> None:
    if _version(read_only, transaction) == schema.VERSION:
        return
    deadline = time.monotonic() + _SET_UP_SECONDS
    while not transaction.fetch("SELECT pg_try_advisory_xact_lock(?)", [_SET_UP_LOCK])[0][0]:
        if time.monotonic() > deadline:
            raise StoreError("another worker is still setting it up")
        time.sleep(0.02)
    version = _version(read_only, transaction)  # another worker may have come first
    if not version:
        schema.create_tables(transaction, _TYPES)
        for statement in postgres_words.SCHEMA:
            transaction.run(statement)
        transaction.run("CREATE TABLE ebbtide_format (version INTEGER NOT NULL)")
        transaction.run("INSERT INTO ebbtide_format VALUES (?)", [schema.VERSION])
    elif version < schema.VERSION:
        transaction.run("LOCK TABLE ebbtide_conversations")  # against older workers that are still running
        migrations.from_version_1(transaction, _TYPES)
        transaction.run("UPDATE ebbtide_format SET version = ?", [schema.VERSION])


def _translate(error: psycopg.Error, begin: str) -> StoreError:
    if isinstance(error, psycopg.errors.LockNotAvailable | psycopg.errors.DeadlockDetected):
        return (Locked if begin == _WRITE else Stalled)("the store is locked by another connection to it")
    return StoreError(f"the PostgreSQL store failed: {type(error).__name__} (SQLSTATE {error.sqlstate})")
