"""What search asks of the database. Every figure is about one conversation only."""

from collections.abc import Sequence

from msgspec import Struct

from . import bodies
from .database import END, Database, Transaction, Values, pages, span, to_bytes
from .reading import SqlReading


class Matches(Struct, frozen=True):
    messages: int  # in the index
    missing: int  # not yet in it
    characters: int
    holders: list[list[int]]  # for each term


def matches(transaction: Transaction, database: Database, key: int, terms: Sequence[str]) -> Matches:
    sql = "SELECT count(*), coalesce(sum(length), 0) FROM ebbtide_indexed WHERE id >= ? AND id < ?"
    [(messages, characters)] = transaction.fetch(sql, span(key))
    missing = SqlReading(transaction).length(key) - messages
    return Matches(messages, missing, int(characters), database.words.matches(transaction, key, terms))


def lengths(transaction: Transaction, key: int, indices: Sequence[int]) -> dict[int, int]:
    return {
        id & END: length
        for where, ids in pages(key, indices, 1024)
        for id, length in transaction.fetch_many(
            "ii", f"SELECT id, length FROM ebbtide_indexed WHERE {where}", ids
        )
    }


def holders(
    transaction: Transaction,
    database: Database,
    key: int,
    needle: str,
    among: Sequence[int] | None,
    most: int,
) -> list[int]:
    """The last `most` messages that hold `needle`, found without the index."""
    holds = database.position.format("body") + " > 0"
    sql = f"SELECT DISTINCT digest FROM ebbtide_blobs WHERE key = ? AND {holds}"
    blobs = {name for (name,) in transaction.fetch(sql, [key, to_bytes(needle[: bodies.OVERLAP])])}
    scopes: list[tuple[str, Values]] = [("id >= ? AND id < ?", span(key))]
    if among is not None:
        scopes = list(pages(key, among, 1024))
    found: set[int] = set()
    for where, ids in scopes:
        sql = f"SELECT id FROM ebbtide_messages WHERE {where} AND {holds} ORDER BY id DESC LIMIT {most}"
        found.update(
            id & END for (id,) in transaction.fetch_many("i", sql, [*ids, bodies.encode(needle)[1:-1]])
        )
        if blobs:
            sql = (
                f"SELECT id, blob_paths, body FROM ebbtide_messages WHERE {where} AND length(blob_paths) > 0"
            )
            for id, paths, body in transaction.fetch_many("ijj", sql, ids):
                if not blobs.isdisjoint(bodies.digests(body, paths)):
                    found.add(id & END)
    return sorted(found)[-most:]
