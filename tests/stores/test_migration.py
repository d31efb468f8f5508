"""Stores of format version 1, as its last release wrote them, under this code."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import anyio
import psycopg
import pytest

import ebbtide
from ebbtide.cli import main
from ebbtide.stores import migrations
from support import Agent, Summariser, prose, section, shown
from support.fake import FORMATS, FakeProvider, messages_of, user
from support.stores import version_1_stores
from support.stores.direct import connect
from support.stores.version_1_stores import NOW, SECRET, WINDOW, WITH_CREDENTIALS, observe

pytestmark = pytest.mark.anyio

RELEASED = version_1_stores.answers()
HAD_CREDENTIALS = {id for id, answered in RELEASED.items() if SECRET in json.dumps(answered["request"])}

KILLED_HALF_WAY = """
import itertools, os, signal, sys
import anyio, ebbtide
from ebbtide.stores import migrations

clean, calls = migrations.settings_without_credentials, itertools.count(1)

def clean_or_die(*arguments, **keywords):
    if next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return clean(*arguments, **keywords)

async def start():
    async with ebbtide.Runtime(sys.argv[1], tokenizer="estimate"):
        pass

migrations.settings_without_credentials = clean_or_die
anyio.run(start)
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def old_store(store_url):
    version_1_stores.restore(store_url)
    return store_url


def running(url, **options):
    return ebbtide.Runtime(url, clock=lambda: NOW, **options)


def is_postgres(url):
    return url.startswith("postgres")


def version_of(url):
    with connect(url) as raw:
        sql = "SELECT version FROM ebbtide_format" if is_postgres(url) else "PRAGMA user_version"
        [(version,)] = raw.execute(sql).fetchall()
    return version


def rows_of(url):
    listing = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE '%VIRTUAL%'"
    if is_postgres(url):
        listing = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    with connect(url) as raw:
        tables = [table for (table,) in raw.execute(listing).fetchall()]
        return {table: sorted(map(repr, raw.execute(f"SELECT * FROM {table}"))) for table in tables}


def holds_credentials(url):
    if is_postgres(url):
        return SECRET in str(rows_of(url))
    return any(SECRET.encode() in file.read_bytes() for file in Path(url).parent.iterdir())


def like(released, value):
    """`value` without the fields that have been added since."""
    if isinstance(released, dict) and isinstance(value, dict):
        return {key: like(released[key], value[key]) for key in released if key in value}
    if isinstance(released, list) and isinstance(value, list) and len(released) == len(value):
        return list(map(like, released, value))
    return value


def encoded(params):
    return {argument: json.dumps(value) for argument, value in params.items()}


async def assert_whole(runtime):
    """Returns each conversation's next request."""
    assert await runtime.conversations() == list(RELEASED)
    requests = {}
    for id, released in RELEASED.items():
        seen = await observe(await runtime.get(id))
        requests[id] = seen["request"]
        for part in ("history", "times", "found", "handles"):
            assert seen[part] == released[part], (id, part)
        for part in ("pending", "evidence"):
            assert like(released[part], seen[part]) == released[part], (id, part)
        # A credential in a tool was counted among the tokens.
        figures = (
            ("messages", "compactions", "usage", "cost") if id in HAD_CREDENTIALS else released["status"]
        )
        status = {figure: released["status"][figure] for figure in figures}
        assert like(status, seen["status"]) == status, id
        assert messages_of(seen["request"]) == messages_of(released["request"]), id
        if id not in HAD_CREDENTIALS:  # byte for byte, so that the provider's cache outlives the upgrade
            assert encoded(seen["request"]) == encoded(released["request"]), id
    return requests


async def test_every_conversation_opens_whole_with_a_valid_next_request(old_store):
    assert version_of(old_store) == 1
    async with running(old_store) as runtime:
        requests = await assert_whole(runtime)
    assert version_of(old_store) == 2
    for id, params in requests.items():
        format = RELEASED[id]["status"]["format"]
        FakeProvider(format, window=WINDOW, binds_reasoning=id == "signed").check(params)


async def test_a_repeated_append_key_still_changes_nothing(old_store):
    async with running(old_store) as runtime:
        for format in FORMATS:
            chat, history = await runtime.get(format), RELEASED[format]["history"]
            last = history.index(user(format, "What is the latest?"))
            assert await chat.append(history[0], key="first") == [0]
            assert await chat.append(history[last], key="last") == [last]
            assert await chat.history() == history


async def test_conversations_go_on_through_replies_compaction_search_and_rewind(old_store):
    histories = {}
    async with running(old_store, summarizer=Summariser("They moved on to badgers.")) as runtime:
        for format in FORMATS:
            chat, released = await runtime.get(format), RELEASED[format]
            agent = Agent(chat, FakeProvider(format, window=WINDOW))
            for call in await chat.pending_calls():
                await chat.tool_result(call.id, "late")
            await agent.reply("All three have run.")
            assert (await chat.status()).cost > released["status"]["cost"]
            [asked] = await agent.say("And wombats?")
            await agent.talk(7, 200)
            await chat.compact()
            text, status = await agent.sees(), await chat.status()
            assert "badgers" in text and "Answer in French." in text and "Answer in verse." not in text
            assert status.compactions > released["status"]["compactions"]
            assert [hit.index for hit in await chat.search("wombat")] == [asked]
            assert {handle: await chat.read(handle) for handle in released["handles"]} == released["handles"]

            # To before both old compactions, which takes words out of the index that version 1 built.
            await chat.rewind(4)
            assert await chat.search("needle") == []
            assert [hit.index for hit in await chat.search("otters")] == released["found"]["otters"]
            await agent.exchange("Start again.")
            histories[format] = await chat.history()
            assert histories[format][:5] == [*released["history"][:4], user(format, "Start again.")]
        await runtime.delete("empty")
        await (await Agent.open(runtime, id="new")).say("Hello.")

    histories["new"] = [user("anthropic", "Hello.")]
    untouched = {id: released["history"] for id, released in RELEASED.items() if id != "empty"}
    async with running(old_store) as runtime:
        stored = {id: await (await runtime.get(id)).history() for id in await runtime.conversations()}
    assert stored == untouched | histories


async def test_stored_credentials_go_even_from_conversations_that_nobody_opens(old_store):
    assert holds_credentials(old_store)
    async with running(old_store):
        pass
    assert not holds_credentials(old_store)

    async with running(old_store) as runtime:
        exports = {id: json.dumps(await (await runtime.get(id)).export()) for id in HAD_CREDENTIALS}
    assert exports.keys() > WITH_CREDENTIALS.keys()
    assert [id for id, exported in exports.items() if SECRET in exported] == []
    assert "mcp.invalid" in exports["hosted tool"]
    assert "files-api-2025-04-14" in exports["gateway"]
    assert "temperature" in exports["bedrock"]


async def test_credentials_that_the_application_passes_again_are_sent_and_not_stored(old_store):
    async with running(old_store) as runtime:
        for id, settings in WITH_CREDENTIALS.items():
            request = await (await Agent.open(runtime, id=id, **settings)).request()
            # The cache key was a digest of the credentials too.
            ignored = {"prompt_cache_key": None}
            assert request.params | ignored == RELEASED[id]["request"] | ignored
            assert "Go on." in shown(request)
    assert not holds_credentials(old_store)


async def test_workers_that_start_at_once_migrate_once(old_store, monkeypatch):
    clean, cleaned = migrations.settings_without_credentials, []

    def clean_slowly(*arguments, **keywords):
        cleaned.append(arguments)
        if len(cleaned) == 1:
            time.sleep(0.5)  # so that the others find version 1 too
        return clean(*arguments, **keywords)

    async def work(number):
        async with running(old_store) as runtime:
            await (await Agent.open(runtime, id="new")).say(str(number))

    monkeypatch.setattr(migrations, "settings_without_credentials", clean_slowly)
    async with anyio.create_task_group() as tasks:
        for number in range(5):
            tasks.start_soon(work, number)
    assert len(cleaned) == len(RELEASED)
    async with running(old_store) as runtime:
        history = await (await runtime.get("new")).history()
        assert sorted(message["content"] for message in history) == list("01234")
        await runtime.delete("new")
        await assert_whole(runtime)


async def test_a_kill_during_the_migration_loses_nothing(old_store):
    before = rows_of(old_store)
    no_leases = {"ebbtide_leases": []}  # on SQLite one announces the migration, and expires by itself
    for fatal_call in (2, len(RELEASED)):
        command = [sys.executable, "-c", KILLED_HALF_WAY, old_store, str(fatal_call)]
        assert subprocess.run(command, timeout=120).returncode == -signal.SIGKILL
        assert version_of(old_store) == 1
        assert rows_of(old_store) | no_leases == before
    async with running(old_store) as runtime:
        await assert_whole(runtime)
    assert not holds_credentials(old_store)


async def test_a_read_only_runtime_says_how_to_upgrade_and_changes_nothing(old_store, tmp_path):
    def state():
        files = {name: (tmp_path / name).read_bytes() for name in os.listdir(tmp_path)}
        return files, rows_of(old_store)

    before = state()
    with pytest.raises(ebbtide.StoreError, match="ebbtide upgrade"):
        async with running(old_store, read_only=True):
            pass
    assert state() == before
    assert version_of(old_store) == 1


def test_the_upgrade_command_makes_a_store_readable(old_store, capsys):
    assert main(["export", old_store, "gemini"]) == 1
    assert "ebbtide upgrade" in capsys.readouterr().err

    assert main(["upgrade", old_store]) == 0
    assert version_of(old_store) == 2
    assert not holds_credentials(old_store)

    upgraded = rows_of(old_store)
    assert main(["upgrade", old_store]) == 0
    assert rows_of(old_store) == upgraded

    capsys.readouterr()
    assert main(["export", old_store, "gemini"]) == 0
    assert json.loads(capsys.readouterr().out)["messages"] == RELEASED["gemini"]["history"]


async def test_a_worker_that_still_runs_the_old_code_can_neither_read_nor_write(old_store):
    # Version 1 checks the format only when it starts, but each of its reads and writes names this table.
    statements = (
        "SELECT revision FROM ebbtide_conversations WHERE key = 2",
        "UPDATE ebbtide_conversations SET revision = revision WHERE key = 2",
    )
    with connect(old_store) as old_worker:
        for statement in statements:
            old_worker.execute(statement).close()
        async with running(old_store):
            for statement in statements:
                with pytest.raises((sqlite3.OperationalError, psycopg.errors.UndefinedTable)):
                    old_worker.execute(statement)


@pytest.mark.parametrize("id", FORMATS)
async def test_the_persons_words_come_back_from_the_log_at_the_next_compaction(old_store, id):
    questions = [f"Question {turn}. {prose(200, turn)}" for turn in range(7)]
    async with running(old_store) as runtime:
        agent = await Agent.open(runtime, id, id=id, window=64_000)
        assert questions[0] not in await agent.checkpoint()
        await agent.say("Go on.")
        for step in range(50):
            await agent.use(prose(1_200, step), path=f"job {step}")
        await agent.chat.settle()
        checkpoint = await agent.checkpoint()
        assert [checkpoint.count(question) for question in questions] == [2] * 7
        assert "Tell me about otters. 你好" in section(checkpoint, "root-goal")


async def test_a_stored_preset_becomes_todays_and_chosen_fields_stay(old_store):
    async with running(old_store) as runtime:
        chat = await runtime.get("rewound \0 会话")
        assert chat._session.setup.policy == ebbtide.Policy(keep_turns=3)
