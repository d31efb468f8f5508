"""Takes messages and whole conversations out of the store, within the caller's transaction."""

import time
from collections.abc import Sequence

from ebbtide_actors.kernel.leases import TURN
from ebbtide_actors.model.metadata import PARENT

from .database import Database, Transaction, name_hash, span
from .index import Index

_SWEEP_SECONDS = 0.003  # in one transaction, for which other writes wait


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
        database, heads = self._database, "SELECT key, name FROM ebbtide_heads"
        found = transaction.fetch(f"{heads} WHERE digest = ? {database.for_update}", [name_hash(name)])
        children = f"{heads} WHERE key IN (SELECT key FROM ebbtide_labels WHERE digest = ?)"
        for key, _ in found:
            self._remove(transaction, key, purge=True)
        found += (young := transaction.fetch(f"{children} {database.for_update}", [name_hash(PARENT, name)]))
        for _, child in young:
            self.delete(transaction, child.decode())
        expired = f"SELECT digest FROM ebbtide_leases WHERE expires <= {database.now}"
        transaction.run(f"DELETE FROM ebbtide_leases WHERE digest IN ({expired} {database.skip_locked})")
        return bool(found)

    def expire(self, transaction: Transaction, names: Sequence[str], idle_since: float) -> list[str | None]:
        """For the first few of `names`: the name if it was removed, or None if it is in use after all."""
        database, deadline = self._database, time.monotonic() + _SWEEP_SECONDS
        idle = "SELECT key, indexed FROM ebbtide_heads WHERE digest = ? AND updated_at <= ? "
        idle += database.skip_locked
        outcomes: list[str | None] = []
        for name in names:
            turn, found = name_hash(name, TURN), transaction.fetch(idle, [name_hash(name), float(idle_since)])
            # With the turn in hand, nobody can start one until this transaction has ended.
            if is_free := bool(found) and database.take_lease(transaction, turn, b"expiry", 0):
                self._remove(transaction, found[0][0], purge=bool(found[0][1]))
                transaction.run("DELETE FROM ebbtide_leases WHERE digest = ?", [turn])
            outcomes.append(name if is_free else None)
            if time.monotonic() > deadline:
                break
        return outcomes

    def _remove(self, transaction: Transaction, key: int, purge: bool) -> None:
        self.truncate(transaction, key, 0)
        if purge:
            self._database.words.purge(transaction, key)
        for table in ("ebbtide_journal", "ebbtide_documents"):
            transaction.run(f"DELETE FROM {table} WHERE id >= ? AND id < ?", span(key))
        for table in ("ebbtide_labels", "ebbtide_heads"):
            transaction.run(f"DELETE FROM {table} WHERE key = ?", [key])
        self._database.reached(key, None)
