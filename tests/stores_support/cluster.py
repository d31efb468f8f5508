"""A PostgreSQL server of one's own, which may be stopped and started."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def programs() -> Path | None:
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in found if path), None)


class Cluster:
    """It listens only on a socket in its own folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._owner = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        self.url = f"postgresql://ebbtide@/postgres?host={folder}&port=5432&sslmode=disable"
        if self._owner:
            shutil.chown(folder, self._owner)
        self._run(
            "initdb", "--username=ebbtide", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-locale"
        )

    def start(self) -> None:
        options = f"-c listen_addresses= -k {self._folder} -p 5432"
        self._run("pg_ctl", "start", "--wait", "--log", str(self._folder / "log"), "-o", options)

    def crash(self) -> None:
        """Stops without a checkpoint, so that the next start has to recover."""
        if (self._folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _run(self, program: str, *arguments: str) -> None:
        command = [f"{programs()}/{program}", "-D", str(self._folder / "data"), *arguments]
        subprocess.run(command, user=self._owner, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def scratch_cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="ebbtide-pg-") as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.crash()
