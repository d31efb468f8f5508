"""Keeps the search index in step with the log, a bounded part at a time and never on the way of a request."""

import threading
import zlib
from collections.abc import Iterator
from functools import partial
from weakref import WeakValueDictionary

from ebbtide_actors.ports import Row
from ebbtide_actors.transcript.codec import format_of

from .database import END, Database, TextOf, Transaction, ident, insert, span, to_bytes
from .reading import SqlReading

_MESSAGES, _CHARACTERS = 512, 400_000  # in one transaction


class Index:
    def __init__(self, database: Database, text_of: TextOf) -> None:
        self._database, self._text_of = database, text_of
        self._turns: WeakValueDictionary[int, threading.Semaphore] = WeakValueDictionary()
        self._lending = threading.Lock()

    def extend(self, key: int, least: int = 0) -> bool:
        """True once nothing is missing, or less than `least` bytes."""
        with self._lending:
            turn = self._turns.setdefault(key, threading.Semaphore())
        with turn:  # or two threads would prepare the same text, and one of them in vain
            return self._extend(key, least)

    def _extend(self, key: int, least: int) -> bool:
        missing = self._database.read(partial(_missing, key, least))
        if missing is None:
            return True
        format, truncated_at, rows, last = missing
        texts, entries = [], []
        for row in rows:
            text = self._text_of(format_of(row, format), row.message)
            prepared = self._database.words.prepare(text)
            texts.append((row.index, prepared))
            entries.append((ident(key, row.index), len(text), zlib.crc32(to_bytes(prepared))))

        def write(transaction: Transaction) -> bool:
            sql = "UPDATE ebbtide_heads SET indexed = ? "
            sql += "WHERE key = ? AND indexed = ? AND truncated_at = ?"
            if not transaction.run(sql, [rows[-1].index + 1, key, rows[0].index, truncated_at]):
                return False  # another indexer, or a truncation, came first
            insert(transaction, "ebbtide_indexed", entries)
            self._database.words.add(transaction, key, texts)
            return last

        return self._database.write(write)

    def truncate(self, transaction: Transaction, key: int, length: int) -> None:
        """Call it while the messages are still there."""
        [(format, indexed)] = transaction.fetch(
            "SELECT format, indexed FROM ebbtide_heads WHERE key = ?", [key]
        )
        if indexed > length:
            transaction.run("UPDATE ebbtide_heads SET indexed = ? WHERE key = ?", [length, key])
            self._database.words.remove(
                transaction, key, length, self._added(transaction, key, format, length, indexed)
            )
            transaction.run("DELETE FROM ebbtide_indexed WHERE id >= ? AND id < ?", span(key, length))

    def _added(
        self, transaction: Transaction, key: int, format: str, start: int, stop: int
    ) -> Iterator[tuple[int, str | None]]:
        sql = "SELECT id, checksum FROM ebbtide_indexed WHERE id >= ? AND id < ?"
        checksums = dict(transaction.fetch_many("ii", sql, span(key, start)))
        try:
            for row in SqlReading(transaction).rows_at(key, range(start, stop)):
                text = self._database.words.prepare(self._text_of(format_of(row, format), row.message))
                # Another release may have seen other text in the same message.
                same = zlib.crc32(to_bytes(text)) == checksums.pop(ident(key, row.index))
                yield row.index, text if same else None
            if checksums:  # their messages are lost
                yield start, None
        except Exception:  # a damaged conversation can still be deleted
            yield start, None


def _missing(key: int, least: int, transaction: Transaction) -> tuple[str, int, list[Row], bool] | None:
    found = transaction.fetch("SELECT format, indexed, truncated_at FROM ebbtide_heads WHERE key = ?", [key])
    if not found:
        return None
    format, start, truncated_at = found[0]
    sql = f"SELECT id, size FROM ebbtide_messages WHERE id >= ? AND id < ? ORDER BY id LIMIT {_MESSAGES + 1}"
    sizes = transaction.fetch_many("ii", sql, span(key, start))
    stop, total = start, 0
    for id, size in sizes[:_MESSAGES]:
        total += size
        if total > _CHARACTERS and stop > start:
            break
        stop = (id & END) + 1
    if stop == start or (total < least and len(sizes) <= _MESSAGES):
        return None
    return format, truncated_at, SqlReading(transaction).rows(key, start, stop), stop - start == len(sizes)
