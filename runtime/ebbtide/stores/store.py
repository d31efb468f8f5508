"""The store, in SQL that SQLite and PostgreSQL share."""

import secrets
from collections.abc import Callable, Sequence

from ebbtide_actors.model.errors import Conflict, StoreError
from ebbtide_actors.model.metadata import Metadata
from ebbtide_actors.ports import Commit, Lease, Outcome, Row, hash_settings

from . import catalogue
from .commits import Committer
from .database import END, Database, T, TextOf, Transaction, ident, insert, name_hash, span, to_bytes
from .index import Index
from .lookup import Matches, holders, lengths, matches
from .reading import SqlReading
from .removal import Remover
from .schema import DOCUMENTS

_MOST_FOUND = 50
_FORK_PAGE = 1_000  # messages in one statement, which must not take long
_KEYS, _KEY_TRIES = (1 << 31) - 1, 20


class SqlStore:
    """Thread-safe. Every method but `is_current` blocks, and raises `StoreError` if the database fails."""

    def __init__(
        self, database: Database, text_of: TextOf, read_only: bool, clock: Callable[[], float]
    ) -> None:
        self.read_only = read_only
        self._database, self._clock = database, clock
        self._index = Index(database, text_of)
        self._remover = Remover(database, self._index)
        self._committer = Committer(database, self._remover, clock)

    def close(self) -> None:
        self._database.close()

    def is_current(self, key: int, revision: int, trail: bytes = b"") -> bool:
        return self._database.is_current(key, revision, trail)

    def read(self, look: Callable[[SqlReading], T]) -> T:
        return self._database.read(lambda transaction: look(SqlReading(transaction)))

    def names(self) -> list[str]:
        found = self._database.read(lambda s: s.fetch_many("b", "SELECT name FROM ebbtide_heads"))
        return sorted(name.decode("utf-8", "surrogatepass") for (name,) in found)

    def listings(self, query: catalogue.Query) -> list[catalogue.Listing]:
        return self._database.read(lambda transaction: catalogue.find(transaction, query))

    def create(self, name: str, format: str, settings: bytes, metadata: Metadata | None = None) -> None:
        self._database.write(
            lambda transaction: self._create(transaction, name, format, 0, 0, metadata, settings=settings)
        )

    def _create(
        self,
        transaction: Transaction,
        name: str,
        format: str,
        revision: int,
        length: int,
        metadata: Metadata | None,
        **documents: bytes,
    ) -> int | None:
        """The new key, or None if the name is taken."""
        now, hashed = float(self._clock()), hash_settings(documents["settings"])
        progress = revision, revision, length, 0, 0
        head = name_hash(name), format, *progress, now, now, b"", hashed, b"{}", to_bytes(name)
        for key in (secrets.randbelow(_KEYS) + 1 for _ in range(_KEY_TRIES)):
            if insert(transaction, "ebbtide_heads", [(key, *head)], "ON CONFLICT DO NOTHING"):
                rows = [(ident(key, DOCUMENTS[kind]), body) for kind, body in documents.items()]
                insert(transaction, "ebbtide_documents", rows)
                if metadata:
                    catalogue.label(transaction, key, metadata)
                self._database.reached(key, revision)
                return key
            if SqlReading(transaction).head(name):
                return None
        raise StoreError("the store has no room for another conversation")

    def commit(self, commits: Sequence[Commit]) -> list[Outcome]:
        return self._committer.commit(commits)

    def fork(
        self,
        source_key: int,
        revision: int,
        new_name: str,
        length: int,
        base: bytes,
        settings: bytes,
        metadata: Metadata | None = None,
    ) -> None:
        """Starts `new_name` at `revision`, with the first `length` messages that the source had then."""

        def work(transaction: Transaction) -> None:
            sql = "SELECT format FROM ebbtide_heads WHERE key = ? AND truncated_at <= ?"
            source = transaction.fetch(f"{sql} {self._database.for_update}", [source_key, revision])
            if not source or SqlReading(transaction).length(source_key) < length:
                raise Conflict("the conversation was rewound or deleted while it was being forked")
            key = self._create(
                transaction, new_name, source[0][0], revision, length, metadata, base=base, settings=settings
            )
            if key is None:
                raise Conflict("a conversation with the new id exists already")
            for start in range(0, length, _FORK_PAGE):
                stop = min(start + _FORK_PAGE, length)
                transaction.run(
                    "INSERT INTO ebbtide_messages SELECT id + ?, revision, size, stamp, blob_paths, body "
                    "FROM ebbtide_messages WHERE id >= ? AND id < ?",
                    [ident(key, 0) - ident(source_key, 0), *span(source_key, start, stop)],
                )
                transaction.run(
                    "INSERT INTO ebbtide_blobs SELECT ?, digest, part, first_index, body "
                    "FROM ebbtide_blobs WHERE key = ? AND first_index >= ? AND first_index < ?",
                    [key, source_key, start, stop],
                )

        self._database.write(work)

    def delete(self, name: str) -> None:
        """Does nothing if there is no such conversation."""
        if self._database.write(lambda transaction: self._remover.delete(transaction, name)):
            self._database.empty_log()

    def expire(self, names: Sequence[str], idle_since: float) -> list[str]:
        gone = self._database.write(lambda transaction: self._remover.expire(transaction, names, idle_since))
        self._database.shorten_log()
        return gone

    def empty_log(self) -> None:
        self._database.empty_log()

    def erase(self) -> None:
        self._database.erase()

    def acquire(self, lease: Lease, seconds: float) -> bool:
        database, (digest, holder) = self._database, _lease(lease)
        return bool(
            database.write(lambda transaction: database.take_leases(transaction, [digest], holder, seconds))
        )

    def renew(self, leases: Sequence[Lease], seconds: float) -> None:
        held = list(map(_lease, leases))

        def work(transaction: Transaction) -> None:
            for start in range(0, len(held), 256):
                page = held[start : start + 256]
                mine = " OR ".join(["digest = ? AND holder = ?"] * len(page))
                transaction.run(
                    f"UPDATE ebbtide_leases SET expires = {self._database.now} + ? WHERE digest IN "
                    f"(SELECT digest FROM ebbtide_leases WHERE {mine} {self._database.skip_locked})",
                    [float(seconds), *(value for pair in page for value in pair)],
                )

        self._database.write(work, urgent=True)

    def release(self, lease: Lease) -> None:
        sql = "DELETE FROM ebbtide_leases WHERE digest = ? AND holder = ?"
        self._database.write(lambda transaction: transaction.run(sql, _lease(lease)))

    def index_some(self, key: int, least: int = 0) -> bool:
        return self.read_only or self._index.extend(key, least)

    def find(self, key: int, needle: str) -> list[Row]:
        """The newest 50 messages whose JSON holds `needle`, newest first. It scans the conversation."""

        def look(reading: SqlReading) -> list[Row]:
            found = holders(reading.transaction, self._database, key, needle, None, _MOST_FOUND)
            return reading.rows_at(key, found)[::-1]

        return self.read(look)

    def holders(self, key: int, needle: str, among: Sequence[int] | None = None) -> list[int]:
        """The indices of all the messages that `find` would consider, or of those `among` the given ones."""
        return self._database.read(
            lambda transaction: holders(transaction, self._database, key, needle, among, END)
        )

    def matches(self, key: int, terms: Sequence[str]) -> Matches:
        """`terms` are words as `words.split` gives them."""
        return self._database.read(lambda transaction: matches(transaction, self._database, key, terms))

    def lengths(self, key: int, indices: Sequence[int]) -> dict[int, int]:
        """The characters of searchable text in each of these messages."""
        return self._database.read(lambda transaction: lengths(transaction, key, indices))


def _lease(lease: Lease) -> tuple[bytes, bytes]:
    return name_hash(lease.conversation, lease.purpose), to_bytes(lease.holder)
