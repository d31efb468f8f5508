"""The tables. An `id` is a conversation's key in the high 32 bits, and an index or revision in the low."""

from ebbtide_actors.errors import StoreError

VERSION = 1
DOCUMENTS = {"base": 0, "settings": 1}

# Messages lie in order of arrival, with an index on `id`. Clustered by `id`, each conversation in a batch
# would split a page of its own, which makes a group commit on SQLite twice as slow.
_TABLES = """
CREATE TABLE ebbtide_conversations (
    key {serial},
    digest {bytes} NOT NULL UNIQUE,
    format TEXT NOT NULL,
    revision {int} NOT NULL,
    base_revision {int} NOT NULL,
    length {int} NOT NULL DEFAULT 0,
    truncated_at {int} NOT NULL DEFAULT 0,
    indexed {int} NOT NULL DEFAULT 0,
    name {bytes} NOT NULL
);
CREATE TABLE ebbtide_messages (
    id {int} {unclustered_key},
    revision {int} NOT NULL,
    size {int} NOT NULL,
    stamp {bytes} NOT NULL,
    blob_paths {bytes} NOT NULL,
    body {bytes} NOT NULL
);
CREATE TABLE ebbtide_blobs (
    key {int} NOT NULL,
    digest TEXT NOT NULL,
    part {int} NOT NULL,
    first_index {int} NOT NULL,
    body {bytes} NOT NULL,
    PRIMARY KEY (key, digest, part)
);
CREATE TABLE ebbtide_journal (id {int} PRIMARY KEY, edits {bytes} NOT NULL);
CREATE TABLE ebbtide_documents (id {int} PRIMARY KEY, body {bytes} NOT NULL);
CREATE TABLE ebbtide_append_keys (
    key {int} NOT NULL,
    digest {bytes} NOT NULL,
    start {int} NOT NULL,
    stop {int} NOT NULL,
    PRIMARY KEY (key, digest)
){clustered};
CREATE TABLE ebbtide_leases (
    digest {bytes} PRIMARY KEY,
    holder {bytes} NOT NULL,
    expires DOUBLE PRECISION NOT NULL
){clustered};
CREATE TABLE ebbtide_indexed (id {int} PRIMARY KEY, length {int} NOT NULL, checksum {int} NOT NULL)
"""


def statements(**types: str) -> list[str]:
    return [statement.strip() for statement in _TABLES.format(**types).split(";")]


def check_version(version: int) -> None:
    if version > VERSION:
        raise StoreError(
            f"the store has format version {version}, and this ebbtide reads up to version {VERSION}: "
            "upgrade ebbtide"
        )
    if version < 1:
        raise StoreError("the store is damaged: it has no format version")
