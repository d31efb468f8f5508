"""Two processes write one conversation while they, or their database, are killed."""

import json
import random
import re
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import ebbtide
from support.fake import FakeProvider, user

from .cluster import Cluster
from .worker import FORMAT, SETTINGS, WINDOW, Process, read_report

NAMES = ("left", "right")


def kill_writers(url: str, folder: Path, kills: int, seed: int = 0) -> None:
    chance = random.Random(seed)
    with ExitStack() as stack:

        def start(name):
            return stack.enter_context(Process("write", url, folder / name, name))

        writers = {name: start(name) for name in NAMES}
        for _ in range(kills):
            for writer in writers.values():
                writer.await_progress()
            time.sleep(chance.uniform(0, 0.15))
            name = chance.choice(NAMES)
            writers[name].kill()
            writers[name].trim_report()
            writers[name] = start(name)
        for writer in writers.values():
            writer.await_progress()


def restart_database(cluster: Cluster, folder: Path, restarts: int, seed: int = 0) -> None:
    """The writers outlive each crash, and have to carry on by themselves."""
    chance = random.Random(seed)
    with ExitStack() as stack:
        writers = [stack.enter_context(Process("write", cluster.url, folder / name, name)) for name in NAMES]
        for restarts_left in range(restarts, -1, -1):
            for writer in writers:
                writer.forget_progress()
                writer.await_progress()
            if restarts_left:
                time.sleep(chance.uniform(0, 0.15))
                cluster.crash()
                cluster.start()


async def audit(url: str, folder: Path) -> dict[str, int]:
    """Compares the history with the writers' reports. Raises if the provider rejects a request."""
    provider = FakeProvider(FORMAT, window=WINDOW)
    async with ebbtide.Runtime(url) as runtime:
        chat = await runtime.conversation("shared", **SETTINGS)
        history = await chat.history()
        await chat.append(user(FORMAT, "Are you still there?"))
        provider.check((await chat.request()).params)
        compactions = (await chat.status()).compactions
    marks = [
        (mark, at) for at, m in enumerate(history) for mark in re.findall(r"\[\[[\w-]+\]\]", json.dumps(m))
    ]
    places = dict(marks)
    lines = [line for name in NAMES for line in read_report(folder / name)]
    for line in lines:
        if line[0] == "request":  # among them the first after each kill
            provider.check(line[1])
    acknowledged = {tuple(line[1:]) for line in lines if line[0] == "acknowledged"}
    appends = {mark.rpartition("-")[0] for mark in places if mark.endswith(("-first]]", "-second]]"))}
    return {
        "acknowledged": len(acknowledged),
        "compactions": compactions,
        "lost": sum(mark not in places or index not in (None, places[mark]) for mark, index in acknowledged),
        "doubled": sum(count > 1 for count in Counter(mark for mark, _ in marks).values()),
        "torn": sum(places.get(f"{a}-first]]", -9) + 1 != places.get(f"{a}-second]]") for a in appends),
    }
