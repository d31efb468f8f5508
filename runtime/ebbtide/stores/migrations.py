"""Brings an older store up to this format version, within the caller's transaction."""

import time
from collections.abc import Mapping

import msgspec

from ebbtide_actors.ports import hash_settings
from ebbtide_actors.transcript.stored import Stamp

from . import schema
from .credentials import without_credentials
from .database import Transaction, Values, ident, insert, marks

_PAGE = 100  # conversations


def from_version_1(transaction: Transaction, types: Mapping[str, str]) -> None:
    """Messages, bases and journals are valid as they stand, so the cost is by conversation.

    The table of conversations gives way to one of another name. Every write of an older worker that is
    still running goes through it, and so fails.
    """
    schema.create_tables(transaction, types, ("heads", "labels"))
    sql = (
        "SELECT key, digest, format, revision, base_revision, length, truncated_at, indexed, name "
        f"FROM ebbtide_conversations WHERE key > ? ORDER BY key LIMIT {_PAGE}"
    )
    last = 0
    while page := transaction.fetch(sql, [last]):
        _move(transaction, page)
        last = page[-1][0]
    transaction.run("DROP TABLE ebbtide_conversations")


def _move(transaction: Transaction, conversations: list[Values]) -> None:
    def column(table: str, name: str, ids: list[int]) -> dict[int, bytes]:
        return dict(
            transaction.fetch(f"SELECT id, {name} FROM ebbtide_{table} WHERE id IN {marks(len(ids))}", ids)
        )

    ends = {row[0]: (ident(row[0], 0), ident(row[0], max(row[5] - 1, 0))) for row in conversations}
    stamps = column("messages", "stamp", [id for pair in ends.values() for id in pair])
    places = {key: ident(key, schema.DOCUMENTS["settings"]) for key in ends}
    documents, heads = column("documents", "body", list(places.values())), []
    for key, *kept, name in conversations:
        before = documents.get(places[key], b"")
        if (settings := settings_without_credentials(before)) != before:
            transaction.run("UPDATE ebbtide_documents SET body = ? WHERE id = ?", [settings, places[key]])
        times = [_time_of(stamps.get(id, b"")) for id in ends[key]]
        heads.append((key, *kept, *times, b"", hash_settings(settings), b"{}", name))
    insert(transaction, "ebbtide_heads", heads)


def settings_without_credentials(document: bytes) -> bytes:
    try:
        settings = msgspec.json.decode(document, type=dict)
    except msgspec.DecodeError:  # damaged: of no use, and it may still hold a credential
        return b""
    cleaned = {part: without_credentials(settings.get(part)) for part in ("options", "tools")}
    return msgspec.json.encode(settings | cleaned)


def _time_of(stamp: bytes) -> float:
    try:
        return msgspec.json.decode(stamp, type=Stamp).at
    except msgspec.DecodeError:  # the conversation has no message
        return time.time()
