"""A test that takes `store_url` runs on SQLite and on PostgreSQL.

PostgreSQL is reached through the PG* variables that `pg_virtualenv` sets.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest


def no_postgres(reason: str) -> None:
    (pytest.fail if os.environ.get("EBBTIDE_REQUIRE_POSTGRES") else pytest.skip)(reason)


@contextmanager
def scratch_database() -> Iterator[str]:
    # PGHOST alone may name a server that matters; pg_virtualenv also sets PGVERSION.
    scratch = os.environ.get("PGVERSION") or os.environ.get("EBBTIDE_REQUIRE_POSTGRES")
    if not (scratch and os.environ.get("PGHOST")):
        no_postgres("needs a scratch PostgreSQL: run the tests under pg_virtualenv")
    import psycopg

    name = f"ebbtide_test_{uuid.uuid4().hex}"
    with psycopg.connect(autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield f"postgresql:///{name}"
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def location(kind: str, folder: Path) -> Iterator[str]:
    if kind == "postgres":
        with scratch_database() as url:
            yield url
    else:
        yield ":memory:" if kind == "memory" else str(folder / "store.db")


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[str]:
    with location(request.param, tmp_path) as url:
        yield url


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def any_store_url(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[str]:
    with location(request.param, tmp_path) as url:
        yield url


@pytest.fixture
def postgres_url() -> Iterator[str]:
    with scratch_database() as url:
        yield url
