"""Finds conversations by id, metadata and idle time, without loading any."""

import msgspec
from msgspec import Struct

from ebbtide_actors.model.errors import StoreError
from ebbtide_actors.model.metadata import Metadata

from .database import Transaction, Values, insert, name_hash, to_bytes

_FEW = 2_000  # matches, which are quicker to sort than to meet on a walk through the latest


class Listing(Struct, frozen=True):
    """A conversation as `Runtime.find` lists it.

    Attributes:
        id: The conversation's.
        metadata: As it is stored.
        created_at: In seconds, by the runtime's clock.
        updated_at: Likewise, of the latest write. Opening and reading do not count.
        messages: How many the log holds.
    """

    id: str
    metadata: dict[str, str]
    created_at: float
    updated_at: float
    messages: int


class Query(Struct, frozen=True, kw_only=True):
    prefix: str = ""
    metadata: Metadata = {}
    idle_since: float | None = None
    after: tuple[float, str] | None = None  # the time and the id of the last one already seen
    limit: int = 100


def decode_metadata(stored: bytes) -> Metadata:
    try:
        return msgspec.json.decode(stored, type=Metadata)
    except msgspec.DecodeError:
        raise StoreError("the store is damaged: a conversation's metadata cannot be read") from None


def label(transaction: Transaction, key: int, metadata: Metadata) -> None:
    transaction.run(
        "UPDATE ebbtide_heads SET metadata = ? WHERE key = ?", [msgspec.json.encode(metadata), key]
    )
    transaction.run("DELETE FROM ebbtide_labels WHERE key = ?", [key])
    insert(transaction, "ebbtide_labels", [(key, name_hash(*pair)) for pair in metadata.items()])


def find(transaction: Transaction, query: Query) -> list[Listing]:
    """Latest first. The terms are written so that each database has only one index to choose."""
    prefix, labels = to_bytes(query.prefix), [name_hash(*pair) for pair in query.metadata.items()]
    has_label = "(SELECT 1 FROM ebbtide_labels AS l WHERE l.key = h.key AND l.digest = ?) = 1"
    terms: list[tuple[str, Values]] = [(has_label, [digest]) for digest in labels]
    if prefix:
        terms.append((f"substr(name, 1, {len(prefix)}) = ?", [prefix]))
    time = "updated_at"
    if narrow := _narrow_term(transaction, prefix, labels):
        terms, time = [narrow, *terms], "updated_at + 0"
    if query.idle_since is not None:
        terms.append((f"{time} <= ?", [float(query.idle_since)]))
    if query.after:
        terms.append((f"({time}, name) < (?, ?)", [float(query.after[0]), to_bytes(query.after[1])]))
    where = " AND ".join(sql for sql, _ in terms) or "1 = 1"
    rows = transaction.fetch_many(
        "fbjfi",
        f"SELECT updated_at, name, metadata, created_at, length FROM ebbtide_heads AS h WHERE {where} "
        f"ORDER BY {time} DESC, name DESC LIMIT ?",
        [*(value for _, values in terms for value in values), query.limit],
    )
    return [
        Listing(name.decode("utf-8", "surrogatepass"), decode_metadata(metadata), created, updated, length)
        for updated, name, metadata, created, length in reversed(rows)
    ]


def _narrow_term(transaction: Transaction, prefix: bytes, labels: list[bytes]) -> tuple[str, Values] | None:
    """A filter that few conversations pass, in a form that its own index serves."""
    by_label = "FROM ebbtide_labels WHERE digest = ?"
    filters: list[tuple[str, str, Values]] = [
        (by_label, f"key IN (SELECT key {by_label})", [digest]) for digest in labels
    ]
    if prefix:  # no UTF-8 holds the byte 255
        by_name = "name >= ? AND name < ?"
        filters.append((f"FROM ebbtide_heads WHERE {by_name}", by_name, [prefix, prefix + b"\xff"]))
    for source, term, values in filters:
        if not transaction.fetch(f"SELECT 1 {source} LIMIT 1 OFFSET {_FEW}", values):
            return term, values
    return None
