"""Uses a store without a runtime, and its database without a store."""

import sqlite3
from contextlib import closing

from ebbtide.recall.search import search
from ebbtide.stores import open_store
from ebbtide_actors.ports import Commit, Row


def text_of(format, message):
    return message["content"]


def opened(url, **options):
    return closing(open_store(url, text_of, **options))


def connect(url):
    if str(url).startswith("postgres"):
        import psycopg

        return closing(psycopg.connect(url, autocommit=True))
    return closing(sqlite3.connect(url, isolation_level=None))


class Log:
    """One conversation in a store."""

    def __init__(self, store, name="chat", *texts):
        self.store, self.name = store, name
        store.create(name, "plain", b"settings")
        self.key = self.head().key
        if texts:
            assert self.write(*texts) == "written"

    def head(self):
        return self.store.read(lambda reading: reading.head(self.name))

    def rows(self, start=0, stop=None):
        return self.store.read(lambda reading: reading.rows(self.key, start, stop))

    def texts(self):
        return [row.message["content"] for row in self.rows()]

    def commit(self, *messages, **fields):
        """The next commit, not yet written."""
        revision = self.head().revision + 1
        start = fields.get("truncate", self.store.read(lambda reading: reading.length(self.key)))
        rows = [
            Row(index, revision, b"\0\t\n", {"content": m} if isinstance(m, str) else m, len(str(m)))
            for index, m in enumerate(messages, start)
        ]
        return Commit(**{"key": self.key, "revision": revision, "rows": rows, **fields})

    def write(self, *messages, **fields):
        [outcome] = self.store.commit([self.commit(*messages, **fields)])
        return outcome

    def search(self, query, limit=10):
        return search(self.store, self.key, "plain", text_of, query, limit)

    def found(self, query, limit=10):
        return [hit.index for hit in self.search(query, limit)]
