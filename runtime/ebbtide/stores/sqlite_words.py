"""The word index on SQLite: FTS5 tables that hold neither text nor positions.

Conversations are spread over several tables, because really removing words means rewriting a whole table.
"""

from collections.abc import Iterator, Sequence

from . import words
from .database import END, Transaction, ident, insert, span, values_of

SHARDS = 64
_AS_IT_IS = 64_000  # characters; a longer text is cut down to its distinct words before the lock is taken
_MOST_REMOVED = 4_000_000  # characters; past that it is quicker to start the table again


class SqliteWords:
    def prepare(self, text: str) -> str:
        return text if len(text) <= _AS_IT_IS and text.isascii() else " ".join(words.distinct(text))

    def add(self, transaction: Transaction, key: int, texts: Sequence[tuple[int, str]]) -> None:
        transaction.run(
            f"CREATE VIRTUAL TABLE IF NOT EXISTS {_table(key)} "
            "USING fts5(text, content='', detail=none, columnsize=0, tokenize='porter ascii')"
        )
        insert(
            transaction, f"{_table(key)} (rowid, text)", [(ident(key, index), text) for index, text in texts]
        )

    def remove(
        self, transaction: Transaction, key: int, start: int, texts: Iterator[tuple[int, str | None]]
    ) -> None:
        table = _table(key)
        sql = "SELECT total(length + 100) FROM ebbtide_indexed WHERE id >= ? AND id < ?"
        if transaction.fetch(sql, span(key, start))[0][0] <= _MOST_REMOVED:
            rows = [("delete", ident(key, index), text) for index, text in texts]
            if all(text is not None for *_, text in rows):
                insert(transaction, f"{table} ({table}, rowid, text)", rows)
                return
        # The conversations that share the table are indexed again when they are next searched.
        transaction.run(f"INSERT INTO {table} ({table}) VALUES ('delete-all')")
        shard = f"key % {SHARDS} = {shard_of(key)}"
        transaction.run(
            "DELETE FROM ebbtide_indexed WHERE id IN (SELECT id FROM ebbtide_heads "
            f"CROSS JOIN ebbtide_indexed ON id >= key << 32 AND id < (key + 1) << 32 WHERE {shard})"
        )
        transaction.run(f"UPDATE ebbtide_heads SET indexed = 0 WHERE {shard}")

    def purge(self, transaction: Transaction, key: int) -> None:
        if _exists(transaction, key):
            transaction.run(f"INSERT INTO {_table(key)} ({_table(key)}) VALUES ('optimize')")

    def matches(self, transaction: Transaction, key: int, terms: Sequence[str]) -> list[list[int]]:
        if not terms or not _exists(transaction, key):
            return [[] for _ in terms]
        table = _table(key)
        rows, values = values_of([(place, f'"{term}"') for place, term in enumerate(terms)])
        found = transaction.fetch_many(
            "ij",
            f"SELECT v.column1, (SELECT coalesce(group_concat(rowid & {END}), '') FROM {table} "
            f"WHERE {table} MATCH v.column2 AND rowid >= ? AND rowid < ?) FROM ({rows}) AS v",
            [*span(key), *values],
        )
        return [[int(index) for index in indices.split(b",") if index] for _, indices in found]


def shard_of(key: int) -> int:
    return key % SHARDS


def _table(key: int) -> str:
    return f"ebbtide_words_{shard_of(key)}"


def _exists(transaction: Transaction, key: int) -> bool:
    return bool(transaction.fetch("SELECT 1 FROM sqlite_master WHERE name = ?", [_table(key)]))
