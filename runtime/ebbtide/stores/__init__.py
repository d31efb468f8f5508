"""Where conversations are kept: SQLite, in a file or in memory, or PostgreSQL."""

import os
import re
import time
from collections.abc import Callable

from ebbtide_actors.model.errors import StoreError

from .database import Database, TextOf
from .sqlite import SqliteFile, SqliteMemory
from .store import SqlStore

__all__ = ["SqlStore", "open_store"]


def open_store(
    location: str | os.PathLike[str],
    text_of: TextOf,
    *,
    read_only: bool = False,
    clock: Callable[[], float] = time.time,
) -> SqlStore:
    """Opens a path, ":memory:" or a PostgreSQL URL. `text_of(format, message)` is what search looks in."""
    return SqlStore(_connect(os.fspath(location), read_only), text_of, read_only, clock)


def _connect(location: str, read_only: bool) -> Database:
    if location == ":memory:":
        return SqliteMemory()
    if location.startswith(("postgresql://", "postgres://")):
        try:
            from .postgres import Postgres
        except ImportError:
            raise StoreError("a PostgreSQL store needs psycopg: pip install 'ebbtide[postgres]'") from None
        return Postgres(location, read_only)
    # Taken for a path, its password would end up in a file name or an error.
    if "://" in location or re.search(r"(?:^|\s)(?:host|dbname|user|password)\s*=", location):
        raise StoreError("a store is a SQLite path, ':memory:' or a postgresql:// URL")
    return SqliteFile(location, read_only)
