"""The tables. An `id` is a conversation's key in the high 32 bits, and an index or revision in the low."""

from collections.abc import Iterable, Mapping

from ebbtide_actors.model.errors import StoreError

from .database import Transaction

VERSION = 2
DOCUMENTS = {"base": 0, "settings": 1}

# Messages lie in order of arrival, with an index on `id`. Clustered by `id`, each conversation in a batch
# would split a page of its own, which makes a group commit on SQLite twice as slow.
TABLES = {
    "heads": """(
        key {int} PRIMARY KEY,
        digest {bytes} NOT NULL UNIQUE,
        format TEXT NOT NULL,
        revision {int} NOT NULL,
        base_revision {int} NOT NULL,
        length {int} NOT NULL,
        truncated_at {int} NOT NULL,
        indexed {int} NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        trail {bytes} NOT NULL,
        settings_hash {bytes} NOT NULL,
        metadata {bytes} NOT NULL,
        name {bytes} NOT NULL
    )""",
    # A digest of each key and value of the metadata, by which conversations are found. An application's
    # labels repeat the time of the head, so that their index is in the order of a listing.
    "labels": """(
        key {int} NOT NULL,
        digest {bytes} NOT NULL,
        at DOUBLE PRECISION,
        PRIMARY KEY (key, digest)
    ){clustered}""",
    "messages": """(
        id {int} {unclustered_key},
        revision {int} NOT NULL,
        size {int} NOT NULL,
        stamp {bytes} NOT NULL,
        blob_paths {bytes} NOT NULL,
        body {bytes} NOT NULL
    )""",
    "blobs": """(
        key {int} NOT NULL,
        digest TEXT NOT NULL,
        part {int} NOT NULL,
        first_index {int} NOT NULL,
        body {bytes} NOT NULL,
        PRIMARY KEY (key, digest, part)
    )""",
    "journal": "(id {int} PRIMARY KEY, edits {bytes} NOT NULL)",
    "documents": "(id {int} PRIMARY KEY, body {bytes} NOT NULL)",
    "append_keys": """(
        key {int} NOT NULL,
        digest {bytes} NOT NULL,
        start {int} NOT NULL,
        stop {int} NOT NULL,
        PRIMARY KEY (key, digest)
    ){clustered}""",
    "leases": """(
        digest {bytes} PRIMARY KEY,
        holder {bytes} NOT NULL,
        expires DOUBLE PRECISION NOT NULL
    ){clustered}""",
    "indexed": "(id {int} PRIMARY KEY, length {int} NOT NULL, checksum {int} NOT NULL)",
}
_INDEXES = {
    "heads": {"activity": "updated_at, name", "name": "name, updated_at"},
    "labels": {"digest": "digest, at, key"},
}


def create_tables(transaction: Transaction, types: Mapping[str, str], names: Iterable[str] = TABLES) -> None:
    for name in names:
        transaction.run(f"CREATE TABLE ebbtide_{name} {TABLES[name].format(**types)}")
        for index, columns in _INDEXES.get(name, {}).items():
            transaction.run(f"CREATE INDEX ebbtide_{name}_by_{index} ON ebbtide_{name} ({columns})")


def check_version(version: int, read_only: bool) -> None:
    if version > VERSION:
        raise StoreError(
            f"the store has format version {version}, and this ebbtide reads up to version {VERSION}: "
            "upgrade ebbtide"
        )
    if version < 1:
        raise StoreError("the store is damaged: it has no format version")
    if version < VERSION and read_only:
        raise StoreError(
            f"the store has format version {version}, and reading it would take a write: stop the workers "
            "that run an older ebbtide, then run `ebbtide upgrade STORE` or open it once without read_only"
        )
