"""Two processes write one conversation, and are killed at random; then PostgreSQL is.

python -m benchmarks.quality.crashes [--kills N] [--restarts N]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import anyio

sys.path.append(str(Path(__file__).parents[2] / "tests"))  # the trials are the tests', run for longer

from support.stores import cluster
from support.stores.crashes import audit, kill_writers, restart_database


async def measure(kills: int = 100, restarts: int = 10) -> list[dict[str, Any]]:
    """A row for each trial. PostgreSQL's run on scratch servers, where its programs are installed."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "store.db"))
        rows = [await trial("SQLite, writer killed", kills, path, partial(kill_writers, path))]
    if cluster.programs():
        with cluster.scratch_cluster() as server:
            rows.append(
                await trial("PostgreSQL, writer killed", kills, server.url, partial(kill_writers, server.url))
            )
        with cluster.scratch_cluster() as server:
            rows.append(
                await trial(
                    "PostgreSQL, server crashed", restarts, server.url, partial(restart_database, server)
                )
            )
    return rows


async def trial(name: str, times: int, url: str, upset: Callable[[Path, int], None]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        await anyio.to_thread.run_sync(upset, Path(folder), times)
        return {"trial": name, "times": times, **await audit(url, Path(folder))}


def show(rows: list[dict[str, Any]]) -> None:
    print("| Trial | Times | Acknowledged | Compactions | Lost | Doubled | Torn |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for row in rows:
        print("| " + " | ".join(map(str, row.values())) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--restarts", type=int, default=10)
    args = parser.parse_args()
    show(rows := anyio.run(measure, args.kills, args.restarts))
    sys.exit(any(row["lost"] or row["doubled"] or row["torn"] for row in rows))
