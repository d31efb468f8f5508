"""PostgreSQL, through psycopg's thread pool.

The driver's messages can quote a row or a piece of the URL, so none is passed on or chained.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from ebbtide_actors.errors import StoreError

from . import postgres_words, schema
from .database import WAIT_SECONDS, Outage, Session, T, Values, WordIndex

Connection = psycopg.Connection[Any]

_CONNECTIONS = 8
_TYPES = {
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "int": "BIGINT",
    "bytes": "BYTEA",
    "unclustered_key": "PRIMARY KEY",
    "clustered": "",
}
_SET_UP_LOCK = int.from_bytes(b"ebbtide")
# A server that has vanished without a word is noticed in about 20 seconds. The URL overrides these.
_DEFAULTS = {
    "connect_timeout": int(WAIT_SECONDS),
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
    "fallback_application_name": "ebbtide",
}
# Set for each transaction, so that it works behind a pooler. A frozen worker must not keep its locks.
_LIMITS = (
    f"SET LOCAL lock_timeout = {int(WAIT_SECONDS * 1000)}; "
    "SET LOCAL idle_in_transaction_session_timeout = 30000"
)
_WRITE = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_LIMITS}"
_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_LIMITS}"
_REASONS = {
    "authentication failed": "authentication failed",
    "no password": "it needs a password",
    "pg_hba.conf": "pg_hba.conf does not admit this client",
    "does not exist": "the database or the role does not exist",
    "refused": "the connection was refused",
    "No such file": "no server is listening",
    "timeout": "the connection timed out",
    "resolve host": "the host name is unknown",
    "translate host": "the host name is unknown",
    "too many": "the server has too many connections",
    "the database system is": "the server is starting or stopping",
    "SSL": "SSL failed",
}


class _Session:
    def __init__(self, connection: Connection) -> None:
        self._cursor = psycopg.RawCursor(connection)

    def run(self, sql: str, values: Values = ()) -> int:
        return self._cursor.execute(_numbered(sql), values, binary=True).rowcount

    def fetch(self, sql: str, values: Values = ()) -> list[Any]:
        self.run(sql, values)
        return self._cursor.fetchall()

    def fetch_many(self, kinds: str, sql: str, values: Values = ()) -> list[Any]:
        return sorted(self.fetch(sql, values))


@lru_cache(256)
def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return (first + "".join(f"${number}{piece}" for number, piece in enumerate(rest, 1))).encode()


class Postgres:
    words: WordIndex = postgres_words.PostgresWords()
    now = "extract(epoch FROM clock_timestamp())::float8"
    for_update = "FOR UPDATE"
    position = "position(? IN {})"

    def __init__(self, url: str, read_only: bool) -> None:
        self._read_only = read_only
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            kwargs=_set_up(url, read_only),
            min_size=1,
            max_size=_CONNECTIONS,
            timeout=WAIT_SECONDS,
            # Short, so that the pool never backs off for long after the server has returned.
            reconnect_timeout=WAIT_SECONDS - 1,
            name="ebbtide",
            num_workers=1,
            open=True,
        )

    def read(self, work: Callable[[Session], T]) -> T:
        return self._transact(_READ, work)

    def write(self, work: Callable[[Session], T]) -> T:
        if self._read_only:
            raise Outage("the store is read-only")
        return self._transact(_WRITE, work)

    def _transact(self, begin: str, work: Callable[[Session], T]) -> T:
        deadline = time.monotonic() + WAIT_SECONDS
        for _ in range(_CONNECTIONS + 1):  # after a restart, every pooled connection is dead
            connection, committing = self._borrow(), False
            try:
                connection.execute(begin.encode())
                result = work(_Session(connection))
                committing = True
                connection.commit()
                return result
            except psycopg.Error as error:
                lost = connection.closed
                failure = Outage("the connection to PostgreSQL was lost") if lost else _translate(error)
            finally:
                self._give_back(connection)
            # Once COMMIT is sent, the write may have happened.
            if not lost or (committing and begin != _READ) or time.monotonic() > deadline:
                break
        raise failure

    def _borrow(self) -> Connection:
        try:
            return self._pool.getconn()
        except PoolClosed:
            failure = Outage("the store is closed")
        except PoolTimeout:
            failure = Outage(f"PostgreSQL gave no connection within {WAIT_SECONDS:g} seconds")
        raise failure

    def _give_back(self, connection: Connection) -> None:
        if not connection.closed and connection.info.transaction_status != TransactionStatus.IDLE:
            with suppress(psycopg.Error):
                connection.rollback()
        self._pool.putconn(connection)

    def is_current(self, key: int, revision: int) -> bool:
        return False

    def changed(self, key: int, revision: int | None) -> None:
        pass

    def close(self) -> None:
        self._pool.close(timeout=2 * WAIT_SECONDS)


def _set_up(url: str, read_only: bool) -> dict[str, Any]:
    """Connects once without the pool, which would log a malformed URL and hide why it cannot connect."""
    try:
        options: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(url)}
        options.update(autocommit=True, prepare_threshold=None, client_encoding="utf8")
        with psycopg.connect(**options) as connection:
            connection.execute(b"BEGIN ISOLATION LEVEL READ COMMITTED")
            _check_tables(_Session(connection), read_only)
        return options
    except (psycopg.Error, ValueError) as error:
        if isinstance(error, psycopg.Error) and error.sqlstate:
            reason = type(error).__name__
        elif isinstance(error, psycopg.OperationalError):
            reason = next(
                (said for sign, said in _REASONS.items() if sign in str(error)), "it cannot be reached"
            )
        else:
            reason = "the URL is malformed"
    raise StoreError(f"cannot open the PostgreSQL store: {reason}")


def _check_tables(session: Session, read_only: bool) -> None:
    # Not to_regclass, whose cache would miss what another process created while this one waited.
    exists = "SELECT 1 FROM pg_tables WHERE tablename = 'ebbtide_format'"
    exists += " AND schemaname = ANY (current_schemas(false))"
    if not session.fetch(exists):
        if read_only:
            raise StoreError("the database holds no ebbtide store")
        session.run("SELECT pg_advisory_xact_lock(?)", [_SET_UP_LOCK])
        if not session.fetch(exists):
            for statement in (*schema.statements(**_TYPES), *postgres_words.SCHEMA):
                session.run(statement)
            session.run("CREATE TABLE ebbtide_format (version INTEGER NOT NULL)")
            session.run("INSERT INTO ebbtide_format VALUES (?)", [schema.VERSION])
    schema.check_version(session.fetch("SELECT coalesce(max(version), 0) FROM ebbtide_format")[0][0])


def _translate(error: psycopg.Error) -> StoreError:
    kind = Outage if isinstance(error, psycopg.errors.LockNotAvailable) else StoreError
    return kind(f"the PostgreSQL store failed: {type(error).__name__} (SQLSTATE {error.sqlstate})")
