"""Takes messages and whole conversations out of the store, within the caller's transaction."""

from collections.abc import Mapping, Sequence

from ebbtide_actors.kernel.leases import TURN
from ebbtide_actors.model.metadata import PARENT

from .database import Database, Transaction, marks, name_hash, span
from .index import Index


class Remover:
    def __init__(self, database: Database, index: Index) -> None:
        self._database, self._index = database, index

    def unindex(self, transaction: Transaction, key: int, start: int) -> None:
        """Comes before messages from `start` on are removed or changed."""
        self._database.removing(transaction, key)
        self._index.truncate(transaction, key, start)
        transaction.run("UPDATE ebbtide_heads SET truncated_at = revision WHERE key = ?", [key])

    def truncate(self, transaction: Transaction, key: int, length: int) -> None:
        self.unindex(transaction, key, length)
        transaction.run("DELETE FROM ebbtide_messages WHERE id >= ? AND id < ?", span(key, length))
        # Whatever else uses a blob comes after the message that brought it, and so is gone too.
        transaction.run("DELETE FROM ebbtide_blobs WHERE key = ? AND first_index >= ?", [key, length])
        transaction.run(
            "DELETE FROM ebbtide_append_keys WHERE key = ? AND (stop > ? OR ? = 0)", [key, length, length]
        )

    def delete(self, transaction: Transaction, name: str) -> bool:
        """With the conversations that it is the parent of. A lease that is held stays with its holder."""
        database, heads = self._database, "SELECT key, indexed, name FROM ebbtide_heads"
        children = f"{heads} WHERE key IN (SELECT key FROM ebbtide_labels WHERE digest = ?)"
        found = transaction.fetch(f"{heads} WHERE digest = ? {database.for_update}", [name_hash(name)])
        for key, indexed, _ in found:
            self._remove(transaction, {key: indexed})
            database.words.purge(transaction, key)
        found += (young := transaction.fetch(f"{children} {database.for_update}", [name_hash(PARENT, name)]))
        for *_, child in young:
            self.delete(transaction, child.decode())
        expired = f"SELECT digest FROM ebbtide_leases WHERE expires <= {database.now}"
        transaction.run(f"DELETE FROM ebbtide_leases WHERE digest IN ({expired} {database.skip_locked})")
        return bool(found)

    def expire(self, transaction: Transaction, names: Sequence[str], idle_since: float) -> list[str]:
        """Removes those that are still idle and in no turn, and gives their names."""
        database = self._database
        sql = f"SELECT key, indexed, name FROM ebbtide_heads WHERE digest IN {marks(len(names))}"
        idle = transaction.fetch_many(
            "iib",
            f"{sql} AND updated_at + 0 <= ? {database.skip_locked}",
            [*map(name_hash, names), float(idle_since)],
        )
        turns = {name_hash(name.decode(), TURN): (key, indexed, name.decode()) for key, indexed, name in idle}
        # With a turn in hand, nobody can start one until this transaction has ended.
        if not turns or not (taken := database.take_leases(transaction, sorted(turns), b"expiry", 0)):
            return []
        self._remove(transaction, {key: indexed for key, indexed, _ in map(turns.__getitem__, taken)})
        transaction.run(f"DELETE FROM ebbtide_leases WHERE digest IN {marks(len(taken))}", taken)
        return [turns[digest][2] for digest in taken]

    def _remove(self, transaction: Transaction, indexed: Mapping[int, int]) -> None:
        """`indexed` has the conversations' keys, each with how many messages the search index holds."""
        keys = list(indexed)
        self._database.removing(transaction, *keys)
        for key in filter(indexed.get, keys):
            self._index.truncate(transaction, key, 0)
        where, bounds = (
            " OR ".join(["id >= ? AND id < ?"] * len(keys)),
            [id for key in keys for id in span(key)],
        )
        for table in ("messages", "journal", "documents"):
            transaction.run(f"DELETE FROM ebbtide_{table} WHERE {where}", bounds)
        for table in ("blobs", "append_keys", "labels", "heads"):
            transaction.run(f"DELETE FROM ebbtide_{table} WHERE key IN {marks(len(keys))}", keys)
        for key in keys:
            self._database.reached(key, None)
