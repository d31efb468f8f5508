"""A PostgreSQL server of one's own, which may be stopped, frozen, copied and promoted."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def programs() -> Path | None:
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in found if path), None)


class Cluster:
    """It listens only on a socket in its own folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._frozen: list[int] = []
        self._owner = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        self.url = f"postgresql://ebbtide@/postgres?host={folder}&port=5432&sslmode=disable"
        if self._owner:
            shutil.chown(folder, self._owner)

    def create(self) -> None:
        self._run(
            "initdb", "--username=ebbtide", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-locale"
        )

    def copy(self, primary: "Cluster") -> None:
        """Makes this a replica that lags: it never receives what the primary writes from now on."""
        self._run("pg_basebackup", "--dbname", primary.url, "--checkpoint=fast", "--no-sync")
        (self.folder / "data" / "standby.signal").touch()

    def promote(self) -> None:
        self._run("pg_ctl", "promote", "--wait")

    def start(self) -> None:
        options = f"-c listen_addresses= -k {self.folder} -p 5432"
        self._run("pg_ctl", "start", "--wait", "--log", str(self.folder / "log"), "-o", options)

    def crash(self) -> None:
        """Stops without a checkpoint, so that the next start has to recover."""
        self.thaw()
        if (self.folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def freeze(self) -> None:
        """Its sockets stay open and take connections, but nothing answers."""
        postmaster = int((self.folder / "data" / "postmaster.pid").read_text().split()[0])
        self._stop(postmaster)  # first, so that it starts no more children
        for child in _children(postmaster):  # each leads a process group of its own
            self._stop(child)

    def thaw(self) -> None:
        frozen, self._frozen = self._frozen, []
        for pid in reversed(frozen):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def _stop(self, pid: int) -> None:
        self._frozen.append(pid)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)

    def _run(self, program: str, *arguments: str) -> None:
        command = [f"{programs()}/{program}", "-D", str(self.folder / "data"), *arguments]
        subprocess.run(command, user=self._owner, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)


def _children(parent: int) -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has ended meanwhile
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                yield int(stat.parent.name)


@contextmanager
def empty_cluster() -> Iterator[Cluster]:
    """One that has yet to be created or copied."""
    with tempfile.TemporaryDirectory(prefix="ebbtide-pg-") as folder:
        cluster = Cluster(Path(folder))
        try:
            yield cluster
        finally:
            cluster.crash()


@contextmanager
def scratch_cluster() -> Iterator[Cluster]:
    with empty_cluster() as cluster:
        cluster.create()
        cluster.start()
        yield cluster
