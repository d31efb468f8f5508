"""What version_1.sql holds. `python -m support.stores.version_1` prints a store like it, as SQL.

That file stands for the stores that users have, so it never changes. A new format gets a file of its own.
"""

import tempfile
from pathlib import Path

import anyio

import ebbtide
from support.fake import assistant, results, user

from .direct import connect
from .worker import FORMAT, PADDING, SETTINGS

PIN, SUMMARY = "Answer in French.", "They talked about foxes."
LARGE = " ".join(f"line {number}" for number in range(2_000))
MESSAGES = [
    user(FORMAT, "Tell me about otters. 你好"),
    *(message for _ in range(7) for message in (*assistant(FORMAT, "And?"), user(FORMAT, PADDING))),
    *assistant(FORMAT, calls=[("call_1", "run", {"path": "log"})]),
    *results(FORMAT, [("call_1", "run", LARGE)]),
    user(FORMAT, "What does it say?"),
]


async def summarise(job):
    return SUMMARY


async def write(path):
    async with ebbtide.Runtime(path, clock=lambda: 1_700_000_000.0) as runtime:
        chat = await runtime.conversation("old", **SETTINGS, system="Be brief.", summarizer=summarise)
        await chat.append(*MESSAGES[:-3])
        await chat.pin("language", PIN)
        await chat.compact()
        await chat.search("otter")
        await chat.append(*MESSAGES[-3:-1])
        await chat.append(MESSAGES[-1], key="last")
        await chat.request()
        await chat.settle()


def dump(connection):
    """Unlike `iterdump`, it writes the FTS5 tables in a way that every SQLite reads back."""
    for pragma in ("application_id", "user_version"):
        yield f"PRAGMA {pragma} = {connection.execute(f'PRAGMA {pragma}').fetchone()[0]};"
    tables = connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
    for name, sql in tables:
        if name == "sqlite_sequence":
            continue
        yield f"DELETE FROM {name};" if sql.startswith("CREATE TABLE 'ebbtide_words") else f"{sql};"
        if "VIRTUAL" not in sql:
            columns = [f"quote({column[1]})" for column in connection.execute(f"PRAGMA table_info({name})")]
            for row in connection.execute(f"SELECT {', '.join(columns)} FROM {name}"):
                yield f"INSERT INTO {name} VALUES ({', '.join(row)});"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(write, Path(folder, "store.db"))
        with connect(Path(folder, "store.db")) as raw:
            print("\n".join(dump(raw)))
