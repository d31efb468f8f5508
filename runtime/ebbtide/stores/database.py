"""What the shared SQL needs from a database. Statements use `?` for their parameters."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from ebbtide_actors.model.message import Json

T = TypeVar("T")
TextOf = Callable[[str, Json], str]
Values = Sequence[Any]

END = (1 << 32) - 1  # past any index or revision
WAIT_SECONDS = 5.0  # for a lock or a connection
_ROWS_PER_INSERT, _BYTES_PER_INSERT = 512, 2_000_000


class Transaction(Protocol):
    """One open transaction."""

    def run(self, sql: str, values: Values = ()) -> int:
        """Returns the number of rows changed."""

    def fetch(self, sql: str, values: Values = ()) -> list[Any]: ...

    def fetch_many(self, kinds: str, sql: str, values: Values = ()) -> list[Any]:
        """Many rows at little cost, sorted. A letter for each column: `i`nt, `f`loat, `b`ytes or `j`son."""


class WordIndex(Protocol):
    """Which messages hold which words. The database stems them."""

    def prepare(self, text: str) -> str:
        """The form of a text that `add` takes. Called outside any transaction."""

    def add(self, transaction: Transaction, key: int, texts: Sequence[tuple[int, str]]) -> None: ...

    def remove(
        self, transaction: Transaction, key: int, start: int, texts: Iterator[tuple[int, str | None]]
    ) -> None:
        """Forgets messages from `start` on. `texts` is what was added, or None where that is not known."""

    def purge(self, transaction: Transaction, key: int) -> None:
        """Drops the traces that `remove` has left."""

    def matches(self, transaction: Transaction, key: int, terms: Sequence[str]) -> list[list[int]]:
        """For each term, the indices of the messages that hold it."""


class Database(ABC):
    words: WordIndex
    now: str  # SQL for the time in seconds
    for_update: str  # locks the rows selected; empty where a writer has the whole database
    skip_locked: str  # the same, but it leaves out the rows that another has locked
    position: str  # SQL for where, from 1, the bytes `?` occur in the column `{}`

    @abstractmethod
    def read(self, work: Callable[[Transaction], T]) -> T: ...

    @abstractmethod
    def write(self, work: Callable[[Transaction], T], urgent: bool = False) -> T:
        """Commits if `work` returns, and rolls back if it raises. `work` may be called twice.

        An urgent write waits for no connection.
        """

    def take_leases(
        self, transaction: Transaction, digests: Sequence[bytes], holder: bytes, seconds: float
    ) -> list[bytes]:
        """Those that were free, or the holder's already."""
        rows = ",".join([f"(?, ?, {self.now} + ?)"] * len(digests))
        sql = (
            f"INSERT INTO ebbtide_leases AS l VALUES {rows} ON CONFLICT (digest) "
            "DO UPDATE SET holder = excluded.holder, expires = excluded.expires "
            f"WHERE l.holder = excluded.holder OR l.expires <= {self.now} RETURNING digest"
        )
        values = [value for digest in digests for value in (digest, holder, float(seconds))]
        return [digest for (digest,) in transaction.fetch(sql, values)]

    def is_current(self, key: int, revision: int, trail: bytes) -> bool:
        return False

    def reached(self, key: int, revision: int | None) -> None:
        """Within a write: the conversation reaches `revision`, or with None it is deleted."""

    def removing(self, transaction: Transaction, *keys: int) -> None:
        """Within a write: text of these conversations is being removed, and must not outlive the runtime."""

    def empty_log(self) -> None:
        """Drops the old pages that the database's own log holds, if that takes no waiting."""

    def shorten_log(self) -> None:
        """After many removals: does the database's upkeep now, where no writer waits for it."""

    def erase(self) -> None:
        """Takes the last traces of removed text off the disk, where the database leaves that to us."""

    @abstractmethod
    def close(self) -> None: ...


def ident(key: int, number: int) -> int:
    """One integer for a conversation and a place in it, so that its rows are one range of an index."""
    return key << 32 | number


def span(key: int, start: int = 0, stop: int | None = None) -> tuple[int, int]:
    """The bounds for `id >= ? AND id < ?`."""
    return ident(key, min(max(start, 0), END)), ident(key, END if stop is None else min(max(stop, 0), END))


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def name_hash(*names: str) -> bytes:
    """Stands for names in an index, whatever their length and characters."""
    return hashlib.sha256(b"\xff".join(map(to_bytes, names))).digest()[:20]


def marks(count: int) -> str:
    return f"({','.join('?' * count)})"


def pages(key: int, indices: Iterable[int], size: int = 256) -> Iterator[tuple[str, list[int]]]:
    """Conditions that together select these messages, in order."""
    ids = sorted(ident(key, index) for index in indices)
    for start in range(0, len(ids), size):
        page = ids[start : start + size]
        yield f"id IN {marks(len(page))}", page


def values_of(rows: Sequence[Values]) -> tuple[str, list[Any]]:
    return "VALUES " + ",".join([marks(len(rows[0]))] * len(rows)), [value for row in rows for value in row]


def insert(transaction: Transaction, table: str, rows: Sequence[Values], conflict: str = "") -> int:
    """Few statements, because each one has to win the GIL back; bounded ones, because binding holds it."""
    inserted = start = size = 0
    for stop, row in enumerate(rows, 1):
        size += len(row[-1]) if isinstance(row[-1], bytes | str) else 0
        if stop == len(rows) or stop - start == _ROWS_PER_INSERT or size > _BYTES_PER_INSERT:
            sql, values = values_of(rows[start:stop])
            inserted += transaction.run(f"INSERT INTO {table} {sql} {conflict}", values)
            start, size = stop, 0
    return inserted
