"""The examples run as a reader would run them, against their bundled fake provider."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import anyio
import httpx2
import pytest

from support.stores.fixtures import location

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
# With MODEL set, the examples would call a real provider.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("MODEL", "STORE", "WINDOW")}
PATIENCE = 120


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "summarizer.py",
            r"(?s)Saved \d+ tokens with .*llm_summarize.*<model-summary.{0,200}This is the fake provider",
        ),
        ("events.py", r"(?s)ok -> warning.*compacted from \d+ to \d+"),
        ("context_manager.py", r"(?s)Saved \d+ tokens with drop_old_turns.*tokens are left"),
    ],
)
def test_script(script, expected, tmp_path):
    command = [sys.executable, EXAMPLES / script]
    done = subprocess.run(
        command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(expected, done.stdout)


@contextmanager
def serving(folder, store):
    """Two workers on a free loopback port. Their log must be free of errors when they have stopped."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "server:app", "--port", str(port)]
    command += ["--workers", "2", "--no-access-log", "--timeout-worker-healthcheck", str(PATIENCE)]
    log = folder / "server.log"
    with log.open("w") as output:
        env = ENVIRONMENT | {"STORE": store}
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE
        while log.read_text().count("Application startup complete") < 2:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            assert "Traceback" not in log.read_text(), log.read_text()
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait(PATIENCE)
    assert [line for line in log.read_text().splitlines() if not line.startswith("INFO:")] == []


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with location(request.param, folder) as store, serving(folder, store) as url:
        yield url


@pytest.fixture
async def http(url):
    # No connection is reused, so that a conversation's requests reach both workers.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(base_url=url, limits=limits, timeout=PATIENCE, trust_env=False) as http:
        yield http


async def events_of(response):
    response.raise_for_status()
    async for line in response.aiter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


async def say(http, chat, text, *, leave_after=None, headers=None):
    tokens = []
    async with http.stream(
        "POST", f"/chats/{chat}/messages", json={"text": text}, headers=headers
    ) as response:
        async for name, data in events_of(response):
            if name == "token":
                tokens.append(data)
            if len(tokens) == leave_after:
                return "".join(tokens)
    assert name == "done" and data["usage"]["input_tokens"] > 0
    return "".join(tokens)


async def contents(http, chat):
    return [message["content"] for message in (await http.get(f"/chats/{chat}/messages")).json()]


@pytest.mark.anyio
async def test_a_hundred_clients_of_which_a_fifth_disconnect(http):
    continued = []

    async def client(number):
        chat, leaves = f"client-{number}", number % 5 == 0
        # The reply repeats the message, so one that is left has minutes still to run.
        asked = f"First from {number}" + " and so on" * 2_000 * leaves
        first = await say(http, chat, asked, leave_after=2 if leaves else None)
        second = await say(http, chat, f"Second from {number}")
        stored = await contents(http, chat)
        assert stored[0::2] == [asked, f"Second from {number}"]
        assert stored[1].startswith(first) and stored[1].endswith('".') != leaves
        assert stored[3] == second and "sent 4 messages" in second
        continued.append(number)

    async with anyio.create_task_group() as tasks:
        for number in range(100):
            tasks.start_soon(client, number)
    assert len(continued) == 100


@pytest.mark.anyio
async def test_tabs_take_turns(http):
    async with anyio.create_task_group() as tasks:
        for tab in range(3):
            tasks.start_soon(say, http, "tabs", f"Tab {tab}")
    stored = await contents(http, "tabs")
    assert len(stored) == 6
    assert all(f'"{asked}"' in answer for asked, answer in zip(stored[0::2], stored[1::2], strict=True))


@pytest.mark.anyio
async def test_the_events_endpoint_tells_of_requests(http):
    seen = []
    async with http.stream("GET", "/chats/watched/events") as response, anyio.create_task_group() as tasks:

        async def talk():  # events are per worker, so talk until the one that is watched takes a turn
            for _ in range(100):
                await say(http, "watched", "Hello", leave_after=1)

        async for name, data in events_of(response):
            if name == "subscribed":
                tasks.start_soon(talk)
            else:
                seen.append((name, data["conversation"]))
                break
        tasks.cancel_scope.cancel()
    assert seen == [("RequestAssembled", "watched")]


@pytest.mark.anyio
async def test_bad_requests_are_refused(http):
    assert (await http.get("/chats/nobody/messages")).status_code == 404
    assert (await http.post("/chats/empty/messages", json={"text": ""})).status_code == 422
    assert (await http.post(f"/chats/{'x' * 5_000}/messages", json={"text": "Hi"})).status_code == 422


@pytest.mark.anyio
async def test_a_user_lists_pages_and_deletes_only_their_own_chats(http):
    ann, bob = {"x-user": "u1"}, {"x-user": "u2"}
    for number in range(3):
        await say(http, f"c{number}", f"Topic {number}", headers=ann)
    await say(http, "c0", "More", headers=ann)
    await say(http, "c0", "Not the same chat", headers=bob)
    first = (await http.get("/chats", params={"limit": 2}, headers=ann)).json()
    second = (await http.get("/chats", params={"limit": 2, "after": first["next"]}, headers=ann)).json()
    listed = [(chat["id"], chat["title"], chat["messages"]) for chat in first["chats"] + second["chats"]]
    assert listed == [("c0", "Topic 0", 4), ("c2", "Topic 2", 2), ("c1", "Topic 1", 2)] and not second["next"]
    page = await http.get("/chats/c0/messages", params={"start": 2, "stop": 3}, headers=ann)
    assert page.json() == [{"role": "user", "content": "More"}]
    assert (await http.get("/chats", params={"after": "nonsense"}, headers=ann)).status_code == 422
    assert (await http.delete("/chats", headers=ann)).status_code == 204
    assert (await http.get("/chats", headers=ann)).json()["chats"] == []
    assert len((await http.get("/chats/c0/messages", headers=bob)).json()) == 2


BLOCKING = """
import multiprocessing, threading
from concurrent.futures import ThreadPoolExecutor
from blocking import app

def post(text):
    return app.test_client().post("/chats/shared", data={"text": text}).json["text"]

worker = multiprocessing.get_context("fork").Process(target=post, args=["From a forked worker"])
worker.start()
worker.join()
with ThreadPoolExecutor(8) as threads:
    list(threads.map(post, map(str, range(8))))
print(worker.exitcode, sum(thread.name == "ebbtide-write" for thread in threading.enumerate()), post("Last"))
"""


def test_the_blocking_recipe_serves_threads_and_forked_workers_with_one_runtime_each(tmp_path):
    env = ENVIRONMENT | {"PYTHONPATH": str(EXAMPLES)}
    command = [sys.executable, "-c", BLOCKING]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("0 1 ") and "sent 19 messages" in done.stdout
    assert not (tmp_path / "chats.db-wal").exists()  # it was closed at exit


def test_the_manual_shows_the_compaction_that_its_example_prints(tmp_path):
    printed = subprocess.check_output([sys.executable, EXAMPLES / "compaction.py"], cwd=tmp_path, text=True)
    assert (
        "<conversation-checkpoint>" in printed and printed in (EXAMPLES.parent / "compaction.md").read_text()
    )
