"""The store, in SQL that SQLite and PostgreSQL share."""

from collections.abc import Callable, Sequence

from ebbtide_actors.errors import Conflict
from ebbtide_actors.ports import Commit, Lease, Outcome, Row

from .commits import Committer, truncate
from .database import END, Database, Session, T, TextOf, digest, ident, insert, marks, span, to_bytes
from .index import Index
from .lookup import Matches, holders, lengths, matches
from .reading import SqlReading
from .schema import DOCUMENTS

_MOST_FOUND = 50


class SqlStore:
    """Thread-safe. Every method but `is_current` blocks, and raises `StoreError` if the database fails."""

    def __init__(self, database: Database, text_of: TextOf, read_only: bool) -> None:
        self.read_only = read_only
        self._database = database
        self._index = Index(database, text_of)
        self._committer = Committer(database, self._index)

    def close(self) -> None:
        self._database.close()

    def is_current(self, key: int, revision: int) -> bool:
        return self._database.is_current(key, revision)

    def read(self, look: Callable[[SqlReading], T]) -> T:
        return self._database.read(lambda session: look(SqlReading(session)))

    def names(self) -> list[str]:
        found = self._database.read(lambda s: s.fetch_many("b", "SELECT name FROM ebbtide_conversations"))
        return sorted(name.decode("utf-8", "surrogatepass") for (name,) in found)

    def create(self, name: str, format: str, settings: bytes) -> None:
        key = self._database.write(lambda session: _create(session, name, format, 0, settings=settings))
        if key is not None:
            self._database.changed(key, 0)

    def commit(self, commits: Sequence[Commit]) -> list[Outcome]:
        return self._committer.commit(commits)

    def fork(
        self, source_key: int, revision: int, new_name: str, length: int, base: bytes, settings: bytes
    ) -> None:
        """Starts `new_name` at `revision`, with the first `length` messages that the source had then."""

        def work(session: Session) -> int:
            sql = "SELECT format FROM ebbtide_conversations WHERE key = ? AND truncated_at <= ?"
            source = session.fetch(f"{sql} {self._database.for_update}", [source_key, revision])
            if not source or SqlReading(session).length(source_key) < length:
                raise Conflict("the conversation was rewound or deleted while it was being forked")
            key = _create(session, new_name, source[0][0], revision, base=base, settings=settings)
            if key is None:
                raise Conflict("a conversation with the new id exists already")
            session.run("UPDATE ebbtide_conversations SET length = ? WHERE key = ?", [length, key])
            session.run(
                "INSERT INTO ebbtide_messages SELECT id + ?, revision, size, stamp, blob_paths, body "
                "FROM ebbtide_messages WHERE id >= ? AND id < ?",
                [ident(key, 0) - ident(source_key, 0), *span(source_key, 0, length)],
            )
            session.run(
                "INSERT INTO ebbtide_blobs SELECT ?, digest, part, first_index, body "
                "FROM ebbtide_blobs WHERE key = ? AND first_index < ?",
                [key, source_key, length],
            )
            return key

        self._database.changed(self._database.write(work), revision)

    def delete(self, name: str) -> None:
        """Does nothing if there is no such conversation. A lease that is held stays with its holder."""
        database = self._database

        def work(session: Session) -> list[int]:
            sql = f"SELECT key FROM ebbtide_conversations WHERE digest = ? {database.for_update}"
            keys = [key for (key,) in session.fetch(sql, [digest(name)])]
            for key in keys:
                truncate(session, self._index, key, 0)
                database.words.purge(session, key)
                for table in ("ebbtide_journal", "ebbtide_documents"):
                    session.run(f"DELETE FROM {table} WHERE id >= ? AND id < ?", span(key))
                session.run("DELETE FROM ebbtide_conversations WHERE key = ?", [key])
                session.run(f"DELETE FROM ebbtide_leases WHERE expires <= {database.now}")
            return keys

        for key in database.write(work):
            database.changed(key, None)

    def acquire(self, lease: Lease, seconds: float) -> bool:
        now = self._database.now
        sql = (
            f"INSERT INTO ebbtide_leases AS l VALUES (?, ?, {now} + ?) ON CONFLICT (digest) "
            "DO UPDATE SET holder = excluded.holder, expires = excluded.expires "
            f"WHERE l.holder = excluded.holder OR l.expires <= {now}"
        )
        return self._database.write(lambda session: session.run(sql, [*_lease(lease), float(seconds)])) == 1

    def renew(self, leases: Sequence[Lease], seconds: float) -> None:
        held = sorted(map(_lease, leases))

        def work(session: Session) -> None:
            for start in range(0, len(held), 256):
                page = held[start : start + 256]
                mine = " OR ".join(["digest = ? AND holder = ?"] * len(page))
                session.run(
                    f"UPDATE ebbtide_leases SET expires = {self._database.now} + ? WHERE digest IN "
                    f"(SELECT digest FROM ebbtide_leases WHERE {mine} "
                    f"ORDER BY digest {self._database.for_update})",
                    [float(seconds), *(value for pair in page for value in pair)],
                )

        self._database.write(work)

    def release(self, lease: Lease) -> None:
        sql = "DELETE FROM ebbtide_leases WHERE digest = ? AND holder = ?"
        self._database.write(lambda session: session.run(sql, _lease(lease)))

    def index_some(self, key: int) -> bool:
        return self.read_only or self._index.extend(key)

    def find(self, key: int, needle: str) -> list[Row]:
        """The newest 50 messages whose JSON holds `needle`, newest first. It scans the conversation."""

        def look(reading: SqlReading) -> list[Row]:
            found = holders(reading.session, self._database, key, needle, None, _MOST_FOUND)
            return reading.rows_at(key, found)[::-1]

        return self.read(look)

    def holders(self, key: int, needle: str, among: Sequence[int] | None = None) -> list[int]:
        """The indices of all the messages that `find` would consider, or of those `among` the given ones."""
        return self._database.read(lambda session: holders(session, self._database, key, needle, among, END))

    def matches(self, key: int, terms: Sequence[str]) -> Matches:
        """`terms` are words as `words.split` gives them."""
        return self._database.read(lambda session: matches(session, self._database, key, terms))

    def lengths(self, key: int, indices: Sequence[int]) -> dict[int, int]:
        """The characters of searchable text in each of these messages."""
        return self._database.read(lambda session: lengths(session, key, indices))


def _create(session: Session, name: str, format: str, revision: int, **documents: bytes) -> int | None:
    created = session.fetch(
        "INSERT INTO ebbtide_conversations (digest, format, revision, base_revision, name) "
        f"VALUES {marks(5)} ON CONFLICT DO NOTHING RETURNING key",
        [digest(name), format, revision, revision, to_bytes(name)],
    )
    if not created:
        return None
    key: int = created[0][0]
    insert(
        session,
        "ebbtide_documents",
        [(ident(key, DOCUMENTS[kind]), body) for kind, body in documents.items()],
    )
    return key


def _lease(lease: Lease) -> tuple[bytes, bytes]:
    return digest(lease.conversation, lease.purpose), to_bytes(lease.holder)
