"""Finds conversations by id, metadata and idle time, without loading any."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from ebbtide_actors.model.errors import StoreError
from ebbtide_actors.model.metadata import OWN, Metadata

from .database import Transaction, Values, insert, marks, name_hash, to_bytes

_FEW = 1_000  # matches, which are quicker to sort than to meet on a walk through the latest
_SHORT_WALK = 3_000  # conversations

Term = tuple[str, Values]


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


class _Plan(Struct, frozen=True):
    """Written so that each database has only one index to choose."""

    source: str
    time: str  # with `+ 0`, its index is out of the question
    terms: list[Term]
    walk: int | None = None  # how many of the latest conversations it looks at, if not all


def find(transaction: Transaction, query: Query) -> list[Listing]:
    """Latest first."""
    for plan in _plans(transaction, query):
        if len(rows := _page(transaction, query, plan)) == query.limit:
            break
    return [
        Listing(name.decode("utf-8", "surrogatepass"), decode_metadata(metadata), created, updated, length)
        for updated, name, metadata, created, length in reversed(rows)
    ]


def _page(transaction: Transaction, query: Query, plan: _Plan) -> list[Any]:
    time, bounds = plan.time, list[Term]()
    if query.idle_since is not None:
        bounds.append((f"{time} <= ?", [float(query.idle_since)]))
    if query.after:
        at, name = float(query.after[0]), to_bytes(query.after[1])
        bounds.append((f"{time} <= ? AND ({time} < ? OR name < ?)", [at, at, name]))

    def latest(columns: str, source: str, terms: list[Term], limit: int) -> Term:
        where = " AND ".join(sql for sql, _ in terms) or "1 = 1"
        sql = f"SELECT {columns} FROM {source} WHERE {where} ORDER BY {time} DESC, name DESC LIMIT {limit}"
        return sql, [value for _, values in terms for value in values]

    if plan.walk:
        walked, first = latest("name, updated_at", plan.source, bounds, plan.walk)
        page, values = latest("name", f"({walked}) AS h", plan.terms, query.limit)
    else:
        first, (page, values) = (), latest("name", plan.source, plan.terms + bounds, query.limit)
    sql = f"SELECT updated_at, name, metadata, created_at, length FROM ebbtide_heads WHERE name IN ({page})"
    return transaction.fetch_many("fbjfi", sql, [*first, *values])


def _plans(transaction: Transaction, query: Query) -> list[_Plan]:
    """The last gives the whole answer. One before it is quicker, but counts only if it fills the page."""

    def are_few(source: str, values: Values) -> bool:
        return not transaction.fetch(f"SELECT 1 FROM {source} LIMIT 1 OFFSET {_FEW}", values)

    labels = {key: name_hash(key, value) for key, value in query.metadata.items()}
    has_label = "(SELECT 1 FROM ebbtide_labels AS l WHERE l.key = h.key AND l.digest = ?) = 1"
    by_labels: list[Term] = [(has_label, [digest]) for digest in labels.values()]
    heads, prefix = "ebbtide_heads AS h", to_bytes(query.prefix)
    terms = by_labels + [(f"substr(name, 1, {len(prefix)}) = ?", [prefix])] * bool(prefix)
    ordered = next((digest for key, digest in labels.items() if not key.startswith(OWN)), None)
    for digest in labels.values() if len(terms) > 1 or not ordered else ():
        if are_few(labelled := "ebbtide_labels WHERE digest = ?", [digest]):
            return [
                _Plan(heads, "updated_at + 0", [(f"key IN (SELECT key FROM {labelled})", [digest]), *terms])
            ]
    named = "name >= ? AND name < ?", [prefix, prefix + b"\xff"]  # no UTF-8 holds that byte
    by_name = _Plan(heads, "updated_at + 0", [named, *by_labels])
    if prefix and are_few(f"{heads} WHERE {named[0]}", named[1]):
        return [by_name]
    if ordered:
        joined = "h.key = d.key AND d.digest = ?", [ordered]
        return [_Plan(f"ebbtide_labels AS d CROSS JOIN {heads}", "d.at", [joined, *terms])]
    return (
        [_Plan(heads, "updated_at", terms, _SHORT_WALK), by_name]
        if prefix and not labels
        else [_Plan(heads, "updated_at", terms)]
    )
