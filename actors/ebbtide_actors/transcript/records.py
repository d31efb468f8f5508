"""Snapshots as they are stored, and back.

A conversation is its latest base (a snapshot whose entries are log indices), then the messages and edits
written since. A base is written at each rewrite of the view, and now and then as the view grows.
"""

import zlib
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct, structs

from ..errors import StoreError
from ..message import Counts, Entry, Stamp
from ..ports import Reading, Row, Setup, Wire
from ..view import Snapshot
from .edits import Builder, Edit

_encode = msgspec.json.Encoder(enc_hook=lambda entry: entry.index).encode
_decode_stamp = msgspec.json.Decoder(Stamp).decode
_decode_edits = msgspec.json.Decoder(list[Edit]).decode


class _Base(Struct):
    tokenizer: str
    counts: dict[int, Counts]
    snapshot: msgspec.Raw


class Loaded(Struct, frozen=True):
    snapshot: Snapshot
    base_revision: int
    settings: bytes | None


def to_row(entry: Entry) -> Row:
    return Row(entry.index, entry.revision, _encode(entry.stamp), entry.message.wire, entry.size)


def to_entry(row: Row, wire: Wire) -> Entry:
    return Entry(row.index, row.revision, _decode_stamp(row.stamp), wire.parse(row.message), row.size)


def count_entries(entries: Sequence[Entry], wire: Wire) -> None:
    for entry in entries:
        entry.counts = wire.count(entry.message, entry.stamp.sampled)


def encode_edits(edits: Sequence[Edit]) -> bytes:
    return _encode(edits)


def encode_base(snapshot: Snapshot, tokenizer: str) -> bytes:
    counts = {entry.index: entry.counts for step in snapshot.steps for entry in step.all_entries()}
    return zlib.compress(_encode(_Base(tokenizer, counts, msgspec.Raw(_encode(snapshot)))), 1)


def load(reading: Reading, name: str, setup: Setup, known: Snapshot | None) -> Loaded | None:
    """The stored state, reading only what `known` lacks where that is possible."""
    head = reading.head(name)
    if head is None:
        return None
    if head.format != setup.format:
        raise ValueError(f"this conversation is stored in the {head.format} format, not {setup.format}")
    try:
        if not (known and known.key == head.key and head.base_revision <= known.revision <= head.revision):
            known = _decode_base(reading, head.key, setup)
        if known.revision != head.revision or not known.revision:
            known = _replay(reading, known, head.revision, setup.wire)
        settings = reading.document(head.key, "settings")
    except (msgspec.DecodeError, zlib.error, LookupError, ValueError) as error:
        raise StoreError(f"the stored conversation is damaged ({type(error).__name__})") from None
    return Loaded(known, head.base_revision, settings)


def _decode_base(reading: Reading, key: int, setup: Setup) -> Snapshot:
    document = reading.document(key, "base")
    if document is None:
        return Snapshot(key=key, frame=setup.frame)
    base = msgspec.json.decode(zlib.decompress(document), type=_Base)
    entries: dict[int, Entry] = {}
    for _, run in groupby(enumerate(sorted(base.counts)), lambda pair: pair[1] - pair[0]):
        indices = [index for _, index in run]
        for row in reading.rows(key, indices[0], indices[-1] + 1):
            entries[row.index] = to_entry(row, setup.wire)
            entries[row.index].counts = base.counts[row.index]

    def find(_: type, index: Any) -> Entry:
        return entries[index]

    snapshot = structs.replace(msgspec.json.decode(base.snapshot, type=Snapshot, dec_hook=find), key=key)
    if base.tokenizer != setup.tokenizer:
        count_entries(list(entries.values()), setup.wire)
        recounted = snapshot.with_steps(step.weighed() for step in snapshot.steps)
        snapshot = structs.replace(recounted, generation=snapshot.generation, edited=snapshot.edited)
    return snapshot


def _replay(reading: Reading, snapshot: Snapshot, revision: int, wire: Wire) -> Snapshot:
    entries = [to_entry(row, wire) for row in reading.rows(snapshot.key, snapshot.length)]
    if entries and entries[-1].index != snapshot.length + len(entries) - 1:
        raise LookupError("a message is missing")
    count_entries(entries, wire)
    writes: list[tuple[int, Entry | bytes]] = [(entry.revision, entry) for entry in entries]
    writes += reading.journal(snapshot.key, snapshot.revision)
    builder = Builder(snapshot)
    for written_at, write in sorted(writes, key=lambda pair: pair[0]):  # stable: messages before edits
        if isinstance(write, Entry):
            builder.add(write)
        else:
            for edit in _decode_edits(write):
                builder.edit(edit, written_at)
    return builder.finish(revision)
