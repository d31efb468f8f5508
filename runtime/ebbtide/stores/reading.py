"""Queries within one transaction."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Literal

from ebbtide_actors.model.errors import StoreError
from ebbtide_actors.ports import Head, Row

from . import bodies
from .catalogue import decode_metadata
from .database import END, Transaction, Values, ident, name_hash, pages, span
from .schema import DOCUMENTS

_PAGE = 256  # rows


class SqlReading:
    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self._lengths: dict[int, int] = {}

    def head(self, name: str) -> Head | None:
        columns = "length, metadata, key, format, revision, base_revision, settings_hash, trail"
        sql = f"SELECT {columns} FROM ebbtide_heads WHERE digest = ?"
        for length, metadata, key, format, *state in self.transaction.fetch(sql, [name_hash(name)]):
            self._lengths[key] = length
            revision, base_revision, settings_hash, trail = state
            return Head(key, format, revision, base_revision, settings_hash, trail, decode_metadata(metadata))
        return None

    def document(self, key: int, name: Literal["base", "settings"]) -> bytes | None:
        sql = "SELECT body FROM ebbtide_documents WHERE id = ?"
        found = self.transaction.fetch(sql, [ident(key, DOCUMENTS[name])])
        return found[0][0] if found else None

    def journal(self, key: int, after: int) -> list[tuple[int, bytes]]:
        sql = "SELECT id, edits FROM ebbtide_journal WHERE id >= ? AND id < ?"
        return [
            (id & END, edits) for id, edits in self.transaction.fetch_many("ib", sql, span(key, after + 1))
        ]

    def length(self, key: int) -> int:
        if key not in self._lengths:
            found = self.transaction.fetch("SELECT length FROM ebbtide_heads WHERE key = ?", [key])
            self._lengths[key] = found[0][0] if found else 0
        return self._lengths[key]

    def rows(self, key: int, start: int, stop: int | None = None) -> list[Row]:
        start, stop = max(start, 0), min(self.length(key), END if stop is None else stop)
        rows: list[Row] = []
        for first in range(start, stop, _PAGE):
            rows += self._select(key, "id >= ? AND id < ?", span(key, first, min(first + _PAGE, stop)))
        if len(rows) < stop - start:
            raise StoreError("the store is damaged: a message is missing")
        return rows

    def rows_at(self, key: int, indices: Sequence[int]) -> list[Row]:
        """Those that exist, oldest first."""
        return [row for where, ids in pages(key, indices) for row in self._select(key, where, ids)]

    def _select(self, key: int, where: str, values: Values) -> list[Row]:
        sql = f"SELECT id, revision, size, stamp, blob_paths, body FROM ebbtide_messages WHERE {where}"
        found = self.transaction.fetch_many("iiibjj", sql, values)
        blob = cache(partial(self._blob, key))
        try:
            return [
                Row(id & END, revision, stamp, bodies.unpack(body, paths, blob), size)
                for id, revision, size, stamp, paths, body in found
            ]
        except (ValueError, LookupError, TypeError):
            pass  # raised below, so that the text which the cause quotes is not kept
        raise StoreError("the store is damaged: a message cannot be read")

    def _blob(self, key: int, name: str) -> str:
        sql = "SELECT body FROM ebbtide_blobs WHERE key = ? AND digest = ? ORDER BY part"
        return bodies.join(name, (part for (part,) in self.transaction.fetch(sql, [key, name])))
