"""Nothing acknowledged is lost or doubled. benchmarks/crashes.py runs the same trials at length."""

import pytest

from support.stores import cluster
from support.stores.crashes import audit, kill_writers, restart_database
from support.stores.fixtures import no_postgres

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def assert_intact(found):
    assert found["acknowledged"] and (found["lost"], found["doubled"], found["torn"]) == (0, 0, 0), found


async def test_writers_killed_at_random_lose_and_double_nothing(store_url, tmp_path):
    kill_writers(store_url, tmp_path, kills=2)
    assert_intact(await audit(store_url, tmp_path))


@pytest.mark.usefixtures("postgres_url")  # runs and skips with the other PostgreSQL tests
async def test_writers_carry_on_after_postgres_crashes(tmp_path):
    if not cluster.programs():
        no_postgres("needs initdb and pg_ctl")
    with cluster.scratch_cluster() as server:
        restart_database(server, tmp_path, restarts=1)
        assert_intact(await audit(server.url, tmp_path))
