"""Group commit: many conversations' writes in one transaction, in a fixed number of statements.

The first attempt assumes that every write will succeed. Only if one does not are they looked at one by one.
"""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from ebbtide_actors.model.errors import Locked, Outage, StoreError
from ebbtide_actors.ports import Commit, Outcome, hash_settings

from . import bodies, catalogue
from .database import (
    Database,
    Transaction,
    Values,
    ident,
    insert,
    marks,
    name_hash,
    pages,
    span,
    to_bytes,
    values_of,
)
from .removal import Remover
from .schema import DOCUMENTS

_MOST = 256  # conversations in one transaction, each once
_EARLIEST_USE = (
    "ON CONFLICT (key, digest, part) DO UPDATE SET first_index = excluded.first_index "
    "WHERE excluded.first_index < ebbtide_blobs.first_index"
)


class _Mismatch(Exception):
    pass


class _Write(Struct, frozen=True):
    """A commit, encoded before the write lock is taken."""

    commit: Commit
    messages: list[Values]
    blobs: list[Values]
    documents: list[Values]


class Committer:
    def __init__(self, database: Database, remover: Remover, clock: Callable[[], float]) -> None:
        self._database, self._remover, self._clock = database, remover, clock

    def commit(self, commits: Sequence[Commit]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        groups: list[dict[int, _Write]] = []
        keys: set[int] = set()
        for place, commit in enumerate(commits):
            try:
                write = _encode(commit)
            except Exception as error:
                outcomes[place] = StoreError(f"the write cannot be encoded ({type(error).__name__})")
                continue
            if not groups or commit.key in keys or len(keys) == _MOST:
                groups.append({})
                keys.clear()
            keys.add(commit.key)
            groups[-1][place] = write
        try:
            for group in groups:
                self._isolate(group, outcomes)
        except Outage as outage:
            return [outcomes.get(place, type(outage)(*outage.args)) for place in range(len(commits))]
        return [outcomes[place] for place in range(len(commits))]

    def _isolate(self, group: dict[int, _Write], outcomes: dict[int, Outcome]) -> None:
        try:
            outcomes.update(zip(group, self._transact(list(group.values())), strict=True))
        except Outage:
            raise
        except Exception as error:
            if len(group) > 1:
                for place, write in group.items():
                    self._isolate({place: write}, outcomes)
            elif isinstance(error, StoreError):
                outcomes[next(iter(group))] = error
            else:
                outcomes[next(iter(group))] = StoreError(f"the write failed ({type(error).__name__})")

    def _transact(self, writes: list[_Write]) -> list[Outcome]:
        screen = any(write.commit.fence for write in writes)
        try:
            return self._database.write(partial(self._write, writes, screen))
        except _Mismatch:
            return self._database.write(partial(self._write, writes, True))

    def _write(self, writes: list[_Write], screen: bool, transaction: Transaction) -> list[Outcome]:
        outcomes: list[Outcome] = ["written"] * len(writes)
        if screen:
            outcomes = self._screen(transaction, [write.commit for write in writes])
            writes = [write for write, outcome in zip(writes, outcomes, strict=True) if outcome == "written"]
        if writes:
            self._apply(transaction, writes)
        return outcomes

    def _screen(self, transaction: Transaction, commits: list[Commit]) -> list[Outcome]:
        lock, keys = self._database.for_update, [commit.key for commit in commits]
        sql = f"SELECT key, revision, trail FROM ebbtide_heads WHERE key IN {marks(len(commits))}"
        stored = {key for key, *_ in transaction.fetch_many("iib", sql, keys)}
        ours = transaction.fetch_many("iib", f"{sql} {self._database.skip_locked}", keys)
        states = {key: (revision, trail) for key, revision, trail in ours}
        earlier, holders = {}, {}
        if keyed := [(c.key, name_hash(c.append_key)) for c in commits if c.append_key is not None]:
            rows, values = values_of(keyed)
            sql = (
                f"SELECT key, start, stop FROM ({rows}) AS v "
                "JOIN ebbtide_append_keys ON key = v.column1 AND digest = v.column2"
            )
            earlier = {
                key: range(start, stop) for key, start, stop in transaction.fetch_many("iii", sql, values)
            }
        if fences := [name_hash(c.fence.conversation, c.fence.purpose) for c in commits if c.fence]:
            sql = f"SELECT digest, holder FROM ebbtide_leases WHERE digest IN {marks(len(fences))}"
            holders = dict(transaction.fetch_many("bb", f"{sql} ORDER BY digest {lock}", fences))

        def judge(commit: Commit) -> Outcome:
            if commit.key in earlier:
                return earlier[commit.key]
            fence = commit.fence
            if fence and holders.get(name_hash(fence.conversation, fence.purpose)) != to_bytes(fence.holder):
                return "fenced"
            if commit.key in stored and commit.key not in states:
                return Locked("the conversation is locked by another connection to the store")
            return (
                "written"
                if states.get(commit.key) == (commit.revision - 1, commit.earlier_trail)
                else "stale"
            )

        return [judge(commit) for commit in commits]

    def _apply(self, transaction: Transaction, writes: list[_Write]) -> None:
        commits = [write.commit for write in writes]
        database = self._database
        now = float(self._clock())
        rows, values = values_of([_new_head(commit, now) for commit in commits])
        sql = (
            "UPDATE ebbtide_heads SET revision = v.column2, trail = v.column4, "
            "updated_at = CASE WHEN v.column7 > updated_at THEN v.column7 ELSE updated_at END, "
            "base_revision = CASE WHEN v.column5 < 0 THEN base_revision ELSE v.column5 END, "
            "length = CASE WHEN v.column6 < 0 THEN length ELSE v.column6 END "
            f"FROM ({rows}) AS v WHERE key = v.column1 AND revision = v.column2 - 1 AND trail = v.column3"
        )
        if database.skip_locked:  # one locked conversation must not hold up the batch
            sql += f" AND key IN (SELECT key FROM ebbtide_heads WHERE key IN {marks(len(commits))}"
            sql += f" {database.skip_locked})"
            values += [commit.key for commit in commits]
        if transaction.run(sql, values) != len(commits):
            raise _Mismatch
        if labelled := [commit.key for commit in commits if commit.is_labelled]:
            catalogue.touch(transaction, labelled)
        keys = [
            (c.key, name_hash(c.append_key), *((c.rows[0].index, c.rows[-1].index + 1) if c.rows else (0, 0)))
            for c in commits
            if c.append_key is not None
        ]
        for commit in commits:
            if commit.replaced:
                self._vacate(transaction, commit)
            if commit.truncate is not None:
                self._remover.truncate(transaction, commit.key, commit.truncate)
            if commit.metadata is not None:
                catalogue.label(transaction, commit.key, commit.metadata)
            if commit.settings is not None:
                sql = "UPDATE ebbtide_heads SET settings_hash = ? WHERE key = ?"
                transaction.run(sql, [hash_settings(commit.settings), commit.key])
        if insert(transaction, "ebbtide_append_keys", keys, "ON CONFLICT DO NOTHING") != len(keys):
            raise _Mismatch
        insert(transaction, "ebbtide_messages", [row for write in writes for row in write.messages])
        insert(transaction, "ebbtide_blobs", [row for write in writes for row in write.blobs], _EARLIEST_USE)
        edits = [(ident(c.key, c.revision), c.edits) for c in commits if c.edits is not None]
        insert(transaction, "ebbtide_journal", edits)
        if covered := [span(c.key, 0, c.base.revision + 1) for c in commits if c.base]:
            where = " OR ".join(["id >= ? AND id < ?"] * len(covered))
            transaction.run(
                f"DELETE FROM ebbtide_journal WHERE {where}", [id for pair in covered for id in pair]
            )
        documents = [row for write in writes for row in write.documents]
        insert(
            transaction, "ebbtide_documents", documents, "ON CONFLICT (id) DO UPDATE SET body = excluded.body"
        )
        for commit in commits:
            database.reached(commit.key, commit.revision)

    def _vacate(self, transaction: Transaction, commit: Commit) -> None:
        """Makes way for the replaced rows. A long string that changed has changed in all that hold it."""
        indices = [row.index for row in commit.replaced]
        self._remover.unindex(transaction, commit.key, indices[0])
        kept = {name for row in commit.replaced for name in bodies.pack(row.message, row.size).blobs}
        for where, ids in pages(commit.key, indices):
            sql = f"SELECT body, blob_paths FROM ebbtide_messages WHERE {where} AND length(blob_paths) > 0"
            used = {name for row in transaction.fetch_many("jj", sql, ids) for name in bodies.digests(*row)}
            for name in used - kept:
                transaction.run("DELETE FROM ebbtide_blobs WHERE key = ? AND digest = ?", [commit.key, name])
            transaction.run(f"DELETE FROM ebbtide_messages WHERE {where}", ids)


def _new_head(commit: Commit, now: float) -> Values:
    """-1 for what stays. Without the log's length, losing the last messages would go unnoticed."""
    length = -1 if commit.truncate is None else commit.truncate
    length = commit.rows[-1].index + 1 if commit.rows else length
    base = commit.base.revision if commit.base else -1
    return (
        commit.key,
        commit.revision,
        commit.earlier_trail,
        commit.trail,
        base,
        length,
        now * commit.is_activity,
    )


def _encode(commit: Commit) -> _Write:
    write, key = _Write(commit, [], [], []), commit.key
    seen: set[str] = set()
    for row in (*commit.replaced, *commit.rows):
        packed = bodies.pack(row.message, row.size)
        write.messages.append(
            (ident(key, row.index), row.revision, row.size, row.stamp, packed.paths, packed.body)
        )
        for name in packed.blobs.keys() - seen:
            seen.add(name)
            write.blobs.extend((key, name, n, row.index, part) for n, part in enumerate(packed.blobs[name]))
    if commit.base:
        write.documents.append((ident(key, DOCUMENTS["base"]), commit.base.encode()))
    if commit.settings is not None:
        write.documents.append((ident(key, DOCUMENTS["settings"]), commit.settings))
    return write
