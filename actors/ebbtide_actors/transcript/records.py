"""Loads a conversation from the store.

A conversation is its latest base (a snapshot whose entries are log indices), then the messages and edits
written since. A base is written at each rewrite of the view, and now and then as the view grows.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import msgspec
from msgspec import Struct, structs

from ..model.errors import Conflict, StoreError
from ..model.message import Counts, Entry, Shown
from ..model.metadata import merged
from ..model.setup import Setup, Wire
from ..model.view import Snapshot, pin_tokens, total_load
from ..ports import Head, Reading, Session, Store
from . import codec
from .edits import Builder
from .trail import grew_from


class Loaded(Struct, frozen=True):
    snapshot: Snapshot
    head: Head
    continues: bool = False  # it is known to have grown from the state that the caller held


def count_entries(entries: Sequence[Entry], wire: Wire) -> None:
    for entry in entries:
        entry.counts = wire.count(entry.message, entry.stamp.sampled)


def load(store: Store, session: Session, known: Loaded | None, create: bool) -> Loaded:
    """The stored state, reading only what `known` lacks where that is possible. Empty if there is none."""
    look = partial(_read, name=session.name, setup=session.setup, known=known)
    loaded = store.read(look)
    if create and not loaded.head.key:
        store.create(session.name, session.setup.format, session.setup.settings, merged({}, session.metadata))
        if not (loaded := store.read(look)).head.key:
            raise Conflict("the conversation was deleted as it was being created")
    return loaded


def _read(reading: Reading, name: str, setup: Setup, known: Loaded | None) -> Loaded:
    head = reading.head(name)
    if head is None:
        empty = Snapshot(format=setup.format, fingerprints=setup.fingerprints)
        return Loaded(empty, Head(0, setup.format, 0, 0, b""))
    continues = known is not None and _grew_from(head, known.head)
    try:
        # Before its first write, a snapshot has the fingerprints of whichever handle loaded it.
        if known and continues and known.head.revision >= max(1, head.base_revision):
            snapshot = known.snapshot
        else:
            snapshot = _load_base(reading, head, setup)
        if snapshot.revision != head.revision:
            snapshot = _replay(reading, snapshot, head.revision, setup.wire)
    except (msgspec.DecodeError, zlib.error, LookupError, ValueError) as error:
        raise StoreError(f"the stored conversation is damaged ({type(error).__name__})") from None
    if (snapshot.trail, snapshot.metadata) != (head.trail, head.metadata):
        snapshot = structs.replace(snapshot, trail=head.trail, metadata=head.metadata)
    return Loaded(snapshot, head, continues)


def _grew_from(head: Head, earlier: Head) -> bool:
    return head.key == earlier.key and bool(
        grew_from(head.trail, earlier.trail, head.revision - earlier.revision)
    )


def _load_base(reading: Reading, head: Head, setup: Setup) -> Snapshot:
    document = reading.document(head.key, "base")
    if document is None:
        return Snapshot(key=head.key, format=head.format, fingerprints=setup.fingerprints)
    base = codec.decode_base(document)
    entries: dict[int, Entry] = {}
    for _, run in groupby(enumerate(sorted(base.counts)), lambda pair: pair[1] - pair[0]):
        indices = [index for _, index in run]
        for row in reading.rows(head.key, indices[0], indices[-1] + 1):
            entry = entries[row.index] = codec.to_entry(row, setup.wire, head.format)
            own, reasoning, results = base.counts[row.index]
            entry.counts = Counts(own=own, reasoning=reasoning, results=results)
    snapshot = codec.to_snapshot(base.snapshot, head, entries)
    if base.tokenizer == setup.tokenizer:
        return snapshot
    count_entries(list(entries.values()), setup.wire)
    return _recounted(snapshot, setup)


def _recounted(snapshot: Snapshot, setup: Setup) -> Snapshot:
    def counted(shown: Shown | None) -> Shown | None:
        return shown and Shown(shown.text, setup.count(shown.text))

    steps = tuple(
        step.changed(
            shown=counted(step.shown),
            answers=tuple(structs.replace(a, shown=counted(a.shown)) if a.entry else a for a in step.answers),
        )
        for step in snapshot.steps
    )
    pins = {key: Shown(p.text, pin_tokens(key, p.text, setup.count)) for key, p in snapshot.pins.items()}
    return structs.replace(snapshot, steps=steps, load=total_load(steps), pins=pins)


def _replay(reading: Reading, snapshot: Snapshot, revision: int, wire: Wire) -> Snapshot:
    entries = [
        codec.to_entry(row, wire, snapshot.format) for row in reading.rows(snapshot.key, snapshot.length)
    ]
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
            for edit in codec.decode_edits(write):
                builder.edit(edit, written_at)
    return builder.finish(revision)
