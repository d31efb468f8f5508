"""Finds conversations by id, metadata and idle time, without loading any."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from ebbtide_actors.model.errors import StoreError
from ebbtide_actors.model.metadata import OWN, Metadata

from .database import Transaction, Values, insert, marks, name_hash, to_bytes

# So few matches are quicker to sort than to meet on a walk through the latest. Ids sort within their index.
_FEW_LABELLED, _FEW_NAMED = 1_000, 12_000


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
    rows = [(key, name_hash(*pair), None if pair[0].startswith(OWN) else 0.0) for pair in metadata.items()]
    insert(transaction, "ebbtide_labels", rows)
    touch(transaction, [key])


def touch(transaction: Transaction, keys: Sequence[int]) -> None:
    """After a write to conversations that have an application's metadata."""
    time = "(SELECT updated_at FROM ebbtide_heads AS h WHERE h.key = ebbtide_labels.key)"
    sql = f"UPDATE ebbtide_labels SET at = {time} WHERE key IN {marks(len(keys))} AND at IS NOT NULL"
    transaction.run(sql, keys)


def find(transaction: Transaction, query: Query) -> list[Listing]:
    """Latest first. The terms are written so that each database has only one index to choose."""
    source, time, terms = _plan(transaction, query)
    if query.idle_since is not None:
        terms.append((f"{time} <= ?", [float(query.idle_since)]))
    if query.after:
        at, name = float(query.after[0]), to_bytes(query.after[1])
        terms.append((f"{time} <= ? AND ({time} < ? OR name < ?)", [at, at, name]))
    where = " AND ".join(sql for sql, _ in terms) or "1 = 1"
    page = f"SELECT name FROM {source} WHERE {where} ORDER BY {time} DESC, name DESC LIMIT ?"
    rows = transaction.fetch_many(
        "fbjfi",
        f"SELECT updated_at, name, metadata, created_at, length FROM ebbtide_heads WHERE name IN ({page})",
        [*(value for _, values in terms for value in values), query.limit],
    )
    return [
        Listing(name.decode("utf-8", "surrogatepass"), decode_metadata(metadata), created, updated, length)
        for updated, name, metadata, created, length in reversed(rows)
    ]


def _plan(transaction: Transaction, query: Query) -> tuple[str, str, list[tuple[str, Values]]]:
    """What to select from, the time to order by, and the filters."""

    def are_few(source: str, values: Values, few: int) -> bool:
        return not transaction.fetch(f"SELECT 1 FROM {source} LIMIT 1 OFFSET {few}", values)

    labels, prefix = (
        {key: name_hash(key, value) for key, value in query.metadata.items()},
        to_bytes(query.prefix),
    )
    has_label = "(SELECT 1 FROM ebbtide_labels AS l WHERE l.key = h.key AND l.digest = ?) = 1"
    terms: list[tuple[str, Values]] = [(has_label, [digest]) for digest in labels.values()]
    terms += [(f"substr(name, 1, {len(prefix)}) = ?", [prefix])] * bool(prefix)
    heads, by_label, by_name = (
        "ebbtide_heads AS h",
        "ebbtide_labels WHERE digest = ?",
        "name >= ? AND name < ?",
    )
    ordered = next((digest for key, digest in labels.items() if not key.startswith(OWN)), None)
    for digest in labels.values() if len(terms) > 1 or not ordered else ():
        if are_few(by_label, [digest], _FEW_LABELLED):
            return heads, "updated_at + 0", [(f"key IN (SELECT key FROM {by_label})", [digest]), *terms]
    names = [prefix, prefix + b"\xff"]  # no UTF-8 holds that byte
    if prefix and are_few(f"{heads} WHERE {by_name}", names, _FEW_LABELLED if labels else _FEW_NAMED):
        return heads, "updated_at + 0", [(by_name, names), *terms[:-1]]
    if ordered:
        return (
            f"ebbtide_labels AS d CROSS JOIN {heads}",
            "d.at",
            [("h.key = d.key AND d.digest = ?", [ordered]), *terms],
        )
    return heads, "updated_at", terms
