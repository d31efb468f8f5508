"""SQLite: one connection that writes, one for each reader at work, and one for the event loop."""

import logging
import os
import random
import sqlite3
import threading
import time
from binascii import unhexlify
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from ebbtide_actors.kernel.logs import log
from ebbtide_actors.model.errors import Outage, Stalled, StoreError

from . import migrations, schema, sqlite_erasure
from .database import WAIT_SECONDS, Database, T, Transaction, Values, WordIndex
from .sqlite_words import SHARDS, SqliteWords

APPLICATION_ID = int.from_bytes(b"ebbt")
_TYPES = {
    "int": "INTEGER",
    "bytes": "BLOB",
    "unclustered_key": "NOT NULL UNIQUE",
    "clustered": " WITHOUT ROWID",
}
_PARSERS: dict[str, Callable[[bytes], Any]] = {"i": int, "f": float, "b": unhexlify, "j": bytes}
_PRINTED = {"b": "hex", "f": "quote"}  # `quote` keeps every digit
_LOG_WAIT_MS = 100
# Closing a descriptor drops all of this process's locks on the file, so none may be taken meanwhile.
_CREATING = threading.Lock()


class _Transaction:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def run(self, sql: str, values: Values = ()) -> int:
        return self._execute(sql, values).rowcount

    def fetch(self, sql: str, values: Values = ()) -> list[Any]:
        return self._execute(sql, values).fetchall()

    def fetch_many(self, kinds: str, sql: str, values: Values = ()) -> list[Any]:
        # As one value: sqlite3 gives up the GIL for each row, and a busy loop keeps it for 5 ms each time.
        [(lines,)] = self.fetch(_as_lines(kinds).replace("QUERY", sql), values)
        parsers = [_PARSERS[kind] for kind in kinds]
        with suppress(ValueError):
            return sorted(
                tuple([parse(field) for parse, field in zip(parsers, line.split(b"\t"), strict=True)])
                for line in ([] if lines is None else lines.split(b"\n")[:-1])
            )
        raise StoreError("the store is damaged: a row cannot be read")


@cache
def _as_lines(kinds: str) -> str:
    names = [f"c{place}" for place in range(len(kinds))]
    fields = [f"{_PRINTED.get(kind, '')}({name})" for kind, name in zip(kinds, names, strict=True)]
    line = " || char(9) || ".join(fields)
    lines = f"CAST(group_concat({line}, char(10)) || char(10) AS BLOB)"
    return f"WITH t({','.join(names)}) AS (QUERY) SELECT {lines} FROM t"


class _Sqlite(Database):
    words: WordIndex = SqliteWords()
    now = "((julianday('now') - 2440587.5) * 86400)"
    for_update = skip_locked = ""
    position = "instr({}, ?)"

    def __init__(self, writer: sqlite3.Connection | None) -> None:
        self._writer = writer
        self._writing = threading.RLock()
        self._locked_out = 0.0

    def write(self, work: Callable[[Transaction], T], urgent: bool = False) -> T:
        asked = time.monotonic()
        with self._writing:
            if self._writer is None:
                raise Outage("the store is closed or read-only")
            if self._locked_out > asked + WAIT_SECONDS / 2:  # the thread ahead has done the waiting
                raise Stalled("the SQLite store failed: database is locked")
            while True:  # an announcement has an end
                try:
                    return _transact(self._writer, "BEGIN IMMEDIATE", work)
                except Stalled:
                    if not sqlite_erasure.is_announced(_Transaction(self._writer), self.now):
                        self._locked_out = time.monotonic()
                        raise

    def close(self) -> None:
        with self._writing:
            if self._writer:
                self._writer.close()
            self._writer = None


class SqliteMemory(_Sqlite):
    def __init__(self) -> None:
        super().__init__(_connect(":memory:"))
        self._revisions: dict[int, int] = {}
        self.write(_set_up)

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self.write(work)

    def is_current(self, key: int, revision: int, trail: bytes) -> bool:
        return self._revisions.get(key) == revision

    def reached(self, key: int, revision: int | None) -> None:
        if revision is None:
            self._revisions.pop(key, None)
        else:
            self._revisions[key] = revision

    def close(self) -> None:
        super().close()
        self._revisions.clear()


class SqliteFile(_Sqlite):
    def __init__(self, path: str, read_only: bool) -> None:
        super().__init__(None)
        self._idle: list[sqlite3.Connection] = []
        self._prober: sqlite3.Connection | None = None
        self._lending, self._probing = threading.Lock(), threading.Lock()
        self._closed, self._read_only = False, read_only
        try:
            self._path = Path(os.path.realpath(path))
            self._open()
        except BaseException as error:
            super().close()
            if isinstance(error, OSError | ValueError | sqlite3.Error | StoreError):
                reason = getattr(error, "strerror", None) or error
                raise StoreError(f"cannot open the store at {path}: {reason}") from None
            raise

    def _open(self) -> None:
        if self._read_only:
            self._path.stat()
        else:
            with _CREATING, suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        with closing(self._reader(careful=True)) as connection:
            version = _patiently(lambda: _transact(connection, "BEGIN", partial(_version, self._read_only)))
        if not version and self._read_only:
            raise StoreError("the file is empty")
        if not self._read_only:
            if not version:
                with suppress(PermissionError):
                    self._path.chmod(0o600)  # SQLite gives -wal and -shm the same mode
            writer = self._writer = _connect(f"{self._path.as_uri()}?mode=rw")
            _patiently(lambda: _configure(writer))
            if not version:
                self.write(_set_up)
            elif version < schema.VERSION:
                with sqlite_erasure.announced(self, _Transaction(writer)):
                    self.write(_set_up)
                self._try_to_erase()
        self._prober = self._reader(wait=0)

    def _reader(self, wait: float = WAIT_SECONDS, careful: bool = False) -> sqlite3.Connection:
        mode = "mode=rw"  # which removes the empty -wal and -shm when it closes; mode=ro leaves them behind
        if careful or self._read_only:
            if os.path.exists(f"{self._path}-wal"):
                mode = "mode=ro"  # or closing would move another program's log into its file
            elif not os.access(self._path.parent, os.W_OK):
                mode = "immutable=1"
        connection = _connect(f"{self._path.as_uri()}?{mode}", wait)
        connection.execute("PRAGMA query_only = ON")
        return connection

    def read(self, work: Callable[[Transaction], T]) -> T:
        with self._lent() as connection:
            return _transact(connection, "BEGIN", work)

    @contextmanager
    def _lent(self) -> Iterator[sqlite3.Connection]:
        with self._lending:
            if self._closed:
                raise StoreError("the store is closed")
            connection = self._idle.pop() if self._idle else None
        try:
            connection = connection or self._reader()
        except sqlite3.Error as error:
            raise _translate(error) from None
        try:
            yield connection
        finally:
            with self._lending:
                if self._closed:
                    connection.close()
                else:
                    self._idle.append(connection)

    def is_current(self, key: int, revision: int, trail: bytes) -> bool:
        if not self._prober or not self._probing.acquire(blocking=False):
            return False
        try:
            sql = "SELECT revision, trail FROM ebbtide_heads WHERE key = ?"
            return self._prober.execute(sql, (key,)).fetchall() == [(revision, trail)]
        except sqlite3.Error:
            return False
        finally:
            self._probing.release()

    def removing(self, transaction: Transaction, *keys: int) -> None:
        sqlite_erasure.note_removal(transaction, *keys)

    def empty_log(self) -> None:
        """Waiting out a long reader would hold up every other write."""
        with self._writing, suppress(sqlite3.Error):
            if writer := self._writer:
                [(before,)] = writer.execute("PRAGMA busy_timeout").fetchall()
                writer.execute(f"PRAGMA busy_timeout = {_LOG_WAIT_MS}").fetchall()
                try:
                    writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                finally:
                    writer.execute(f"PRAGMA busy_timeout = {before}").fetchall()

    def shorten_log(self) -> None:
        """Or the commit that fills the log would have to copy it."""
        with suppress(sqlite3.Error), self._lent() as connection:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def erase(self) -> None:
        """If it fails, the removals stay noted, and the next runtime to close tries again."""
        with self._writing:
            try:
                if self._writer:
                    sqlite_erasure.erase(self, _Transaction(self._writer))
            except (sqlite3.Error, StoreError) as error:
                raise StoreError(f"removed text may still be in the store's file: {error}") from None

    def _try_to_erase(self) -> None:
        try:
            self.erase()
        except StoreError as error:
            log(logging.WARNING, str(error))

    def close(self) -> None:
        with self._lending, self._probing:
            for connection in filter(None, [*self._idle, self._prober]):
                connection.close()
            self._closed, self._idle, self._prober = True, [], None
        self._try_to_erase()
        super().close()


def _connect(uri: str, wait: float = WAIT_SECONDS) -> sqlite3.Connection:
    if sqlite3.sqlite_version_info < (3, 35):
        raise StoreError(f"ebbtide needs SQLite 3.35 or later, and Python has {sqlite3.sqlite_version}")
    return sqlite3.connect(uri, timeout=wait, isolation_level=None, check_same_thread=False, uri=True)


def _configure(writer: sqlite3.Connection) -> None:
    for pragma in (
        "journal_mode = WAL",
        "synchronous = FULL",
        "secure_delete = ON",
        "temp_store = MEMORY",
        "journal_size_limit = 8388608",
    ):
        writer.execute(f"PRAGMA {pragma}").fetchall()


def _patiently(step: Callable[[], T]) -> T:
    """While a file is being switched to WAL, SQLite reports it busy without waiting."""
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        try:
            return step()
        except (sqlite3.Error, Outage) as error:
            failure = error if isinstance(error, Outage) else _translate(error)
            if not isinstance(failure, Outage) or time.monotonic() > deadline:
                raise failure from None
        time.sleep(random.uniform(0.002, 0.02))


def _version(read_only: bool, transaction: Transaction) -> int:
    """0 for an empty file."""
    [(application, version, tables)] = transaction.fetch(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    )
    if not (application or version or tables):
        return 0
    if application != APPLICATION_ID:
        raise StoreError("it is another program's database")
    schema.check_version(version, read_only)
    return int(version)


def _set_up(transaction: Transaction) -> None:
    version = _version(False, transaction)
    if version == schema.VERSION:  # another process came first
        return
    transaction.run(sqlite_erasure.SCHEMA)
    if version:
        migrations.from_version_1(transaction, _TYPES)
        sqlite_erasure.note_removal(transaction, *range(SHARDS))  # credentials, and what rewinds left behind
    else:
        schema.create_tables(transaction, _TYPES)
    transaction.run(f"PRAGMA application_id = {APPLICATION_ID}")
    transaction.run(f"PRAGMA user_version = {schema.VERSION}")


def _transact(connection: sqlite3.Connection, begin: str, work: Callable[[Transaction], T]) -> T:
    try:
        try:
            connection.execute(begin)
            result = work(_Transaction(connection))
            connection.commit()
            return result
        finally:
            if connection.in_transaction:
                connection.rollback()
    except sqlite3.Error as error:
        failure = _translate(error)
    raise failure


def _translate(error: sqlite3.Error) -> StoreError:
    code = getattr(error, "sqlite_errorcode", None)
    if code is None:  # from Python's side, which may quote a value
        return StoreError(f"the SQLite store failed ({type(error).__name__})")
    locked = code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
    return (Stalled if locked else StoreError)(f"the SQLite store failed: {error}")
