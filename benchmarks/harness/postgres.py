"""A PostgreSQL server for the length of a run, and an empty schema for each measurement."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

_ANNOUNCE_AND_WAIT = 'echo "postgresql://$PGUSER:$PGPASSWORD@$PGHOST:$PGPORT/$PGDATABASE"; read -r _; true'


@contextmanager
def scratch_server() -> Iterator[str | None]:
    """Its URL, or None where one cannot be started."""
    if not shutil.which("pg_virtualenv"):
        yield None
        return
    # pg_virtualenv turns fsync off unless it is told otherwise.
    command = ["pg_virtualenv", "-t", "-o", "fsync=on", "sh", "-c", _ANNOUNCE_AND_WAIT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next((line.strip() for line in server.stdout if line.startswith("postgresql://")), None)
        finally:
            server.communicate("\n")


def describe(url: str) -> str:
    import psycopg

    with psycopg.connect(url) as connection:
        version, fsync, commit = (
            connection.execute("SELECT current_setting(%s)", [name]).fetchone()[0]
            for name in ("server_version", "fsync", "synchronous_commit")
        )
    warning = " (NOT DURABLE)" if "off" in (fsync, commit) else ""
    return f"{version.split()[0]}, fsync {fsync}, synchronous_commit {commit}{warning}"


@contextmanager
def scratch_schema(url: str) -> Iterator[str]:
    """A URL under which the database looks empty. Nothing else in it is touched."""
    import psycopg

    schema = f"ebbtide_bench_{uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        try:
            yield f"{url}{'&' if '?' in url else '?'}options=-csearch_path%3D{schema}"
        finally:
            connection.execute(f"DROP SCHEMA {schema} CASCADE")
