"""Connections to PostgreSQL on which no wait is endless.

A frozen server still acknowledges packets, so neither its own timeouts nor TCP's end a wait for it. A
watchdog shuts the socket instead. psycopg's pool has no such deadline, and waits for the server as it closes.
"""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from ebbtide_actors.model.errors import Outage, Stalled, StoreError

from .database import WAIT_SECONDS, Values

CONNECTIONS = 8  # one of them is kept for urgent writes
_WATCH_SECONDS = 0.1
# The URL overrides these.
_DEFAULTS = {
    "connect_timeout": int(WAIT_SECONDS),
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "fallback_application_name": "ebbtide",
}
_REASONS = {
    "authentication failed": "authentication failed",
    "no password": "it needs a password",
    "pg_hba.conf": "pg_hba.conf does not admit this client",
    "does not exist": "the database or the role does not exist",
    "refused": "the connection was refused",
    "No such file": "no server is listening",
    "resolve host": "the host name is unknown",
    "translate host": "the host name is unknown",
    "too many": "the server has too many connections",
    "the database system is": "the server is starting or stopping",
    "SSL": "SSL failed",
}


class Link:
    """One connection, and the `Transaction` of its transaction."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection, self._cursor = connection, psycopg.RawCursor(connection)
        # A descriptor of its own, since the driver's number may be another file's by the time it is shut.
        self._socket = socket.socket(fileno=socket.dup(connection.fileno()))
        self.asked_at = math.inf  # of the statement under way
        self.was_cut = False

    @property
    def is_lost(self) -> bool:
        return self._connection.closed or self.was_cut

    def command(self, sql: str) -> None:
        self._execute(sql.encode(), None, False)

    def run(self, sql: str, values: Values = ()) -> int:
        self._execute(_numbered(sql), values, True)
        return self._cursor.rowcount

    def fetch(self, sql: str, values: Values = ()) -> list[Any]:
        self.run(sql, values)
        return self._cursor.fetchall()

    def fetch_many(self, kinds: str, sql: str, values: Values = ()) -> list[Any]:
        return sorted(self.fetch(sql, values))

    def _execute(self, sql: bytes, values: Values | None, binary: bool) -> None:
        self.asked_at = time.monotonic()
        try:
            self._cursor.execute(sql, values, binary=binary)
        finally:
            self.asked_at = math.inf

    def reset(self) -> None:
        with suppress(psycopg.Error):
            if not self.is_lost and self._connection.info.transaction_status != TransactionStatus.IDLE:
                self.command("ROLLBACK")
            self._cursor = psycopg.RawCursor(self._connection)  # the old one holds its last values

    def cut(self) -> None:
        self.was_cut = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


@lru_cache(256)
def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return (first + "".join(f"${number}{piece}" for number, piece in enumerate(rest, 1))).encode()


class Pool:
    def __init__(self, url: str, patience: Callable[[], float]) -> None:
        self._url, self._patience = url, patience
        self._idle: list[Link] = []
        self._lent: set[Link] = set()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._places = {False: threading.Semaphore(CONNECTIONS - 1), True: threading.Semaphore(1)}
        self._watchdog = threading.Thread(target=self._watch, name="ebbtide-watchdog", daemon=True)
        self._watchdog.start()

    @contextmanager
    def lend(self, urgent: bool) -> Iterator[Link]:
        if not self._places[urgent].acquire(timeout=WAIT_SECONDS):
            raise Stalled(f"no connection to PostgreSQL came free within {WAIT_SECONDS:g} seconds")
        try:
            link = self._take()
            try:
                yield link
            finally:
                self._give_back(link)
        finally:
            self._places[urgent].release()

    def _take(self) -> Link:
        with self._lock:
            if self._closed.is_set():
                raise Outage("the store is closed")
            link = self._idle.pop() if self._idle else None
        link = link or _connect(self._url)
        with self._lock:
            self._lent.add(link)
        return link

    def _give_back(self, link: Link) -> None:
        link.reset()
        with self._lock:
            self._lent.remove(link)
            self._idle.append(link)
            if link.is_lost or self._closed.is_set():  # the others went to the same server
                self._close_idle()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            with self._lock:
                for link in self._lent:
                    if time.monotonic() - link.asked_at > self._patience():
                        link.cut()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._close_idle()
        self._watchdog.join()


def _connect(url: str) -> Link:
    failure: StoreError
    try:
        options: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(url)}
        options.update(autocommit=True, prepare_threshold=None, client_encoding="utf8")
        return Link(psycopg.connect(**options))
    except psycopg.errors.ConnectionTimeout:
        failure = Stalled("the connection to PostgreSQL timed out")
    except psycopg.OperationalError as error:
        reason = next((said for sign, said in _REASONS.items() if sign in str(error)), "it cannot be reached")
        failure = Outage(f"no connection to PostgreSQL: {reason}")
    except (psycopg.Error, ValueError):
        failure = Outage("the URL is malformed")
    raise failure
