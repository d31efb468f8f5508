import gzip
import io
import json
import subprocess
import sys

import anyio
import pytest

import ebbtide
from ebbtide.cli import main
from support.samples import conversation

AWKWARD = "[bold]<script>alert(1)</script> $\\frac{ \x1b[31m :smile:"
HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps(conversation("anthropic", 30)))
    return path


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One compacted conversation, in which the model has used a recall tool."""
    path = tmp_path_factory.mktemp("store") / "agent.db"

    async def fill():
        async with ebbtide.Runtime(path) as runtime:
            chat = await runtime.conversation(
                AWKWARD, format="anthropic", model="claude-sonnet-4-5", window=8000, recall=True
            )
            await chat.append(
                {"role": "user", "content": AWKWARD}, *conversation("anthropic", 30)["messages"][1:]
            )
            call = {
                "type": "tool_use",
                "id": "own",
                "name": "conversation_search",
                "input": {"query": "step"},
            }
            reply = {"content": [call], "stop_reason": "tool_use"}
            await chat.record(await chat.request(), reply)

    anyio.run(fill)
    return path


def test_replay_reports_json(run, saved):
    status, out, err = run("replay", saved, "--window", "8k", "--json")
    report = json.loads(out)
    assert (status, err, report["requests"], report["simulated"]) == (0, "", 31, True)
    assert report["compactions"] > 0
    assert report["peak_tokens"] < 8000
    assert report["bill_ratio"] == pytest.approx(report["bill"] / report["baseline_bill"], abs=0.001)
    economy = json.loads(run("replay", saved, "--window", "8k", "--json", "--policy", "economy")[1])
    assert economy["peak_tokens"] < report["peak_tokens"]


def test_replay_reads_standard_input_and_states_its_assumptions(run, monkeypatch):
    data = json.dumps({"role": "user", "content": "half a pair: \ud83d"}).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    status, out, _ = run("replay", "-")
    assert status == 0
    assert "simulation" in out
    assert "--model" in out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \n", "empty"),
        (b'{"messages": [', "not JSON at line 1"),
        (b'{"role": "user", "content": "a"}\n\n{oops}\n', "not JSON at line 3"),
        ("[]".encode("utf-16"), "UTF-8"),
        (gzip.compress(b"[]" * 99, mtime=0)[:-9], "gzip"),
        pytest.param(b"[" * 100_000, "nested", id="nested"),
        (42, "not a conversation"),
        ([], "no messages"),
        ([HELLO, "text"], "messages[1]"),
        ([HELLO, {"role": "wizard", "content": "a"}], "message 2"),
        ([HELLO, {"role": "tool", "tool_call_id": "none", "content": "a"}], "message 2"),
        ([{"messages": [HELLO]}] * 2, "several conversations"),
        ({"messages": [HELLO], "model": "home-made"}, "--window"),
        ({"messages": [HELLO], "format": "telex"}, "--format"),
        ({"messages": [HELLO], "times": [1, 2]}, "times"),
        ({"messages": [HELLO], "system": 5}, "system"),
        ({"messages": [HELLO], "system": "word " * 900, "window": 500}, "system is too big"),
    ],
)
def test_a_bad_file_gives_one_line(run, tmp_path, content, cause):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    status, out, err = run("replay", path)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err.replace(str(path), "")


def test_html_without_matplotlib_names_the_extra(run, saved, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = run("replay", saved, "--html", tmp_path / "report.html")
    assert status == 1
    assert "ebbtide[report]" in err


def test_inspect_shows_text_as_text_and_writes_nothing(run, store):
    before = store.read_bytes()
    listing, detail = run("inspect", store)[1], run("inspect", store, AWKWARD)[1]
    shown = AWKWARD.replace("\x1b", "\\x1b")
    assert "[bold]" in listing
    assert shown in detail.partition("Checkpoint")[2]
    assert "\x1b" not in listing + detail
    (state,) = json.loads(run("inspect", store, "--json")[1])
    assert (state["id"], state["messages"]) == (AWKWARD, 63)
    assert sum(state["parts"].values()) == state["tokens"]
    assert store.read_bytes() == before


def test_the_html_report_is_self_contained_and_escaped(run, store, tmp_path):
    assert run("inspect", store, "--html", tmp_path / "report.html")[0] == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "replaying" in page
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("src=") == page.count('src="data:') == 1


def test_replay_reads_an_export(run, store, tmp_path):
    (tmp_path / "export.json").write_text(run("export", store, AWKWARD)[1])
    report = json.loads(run("replay", tmp_path / "export.json", "--json")[1])
    assert (report["messages"], report["window"], report["requests"]) == (63, 8000, 32)


def test_a_missing_store_or_conversation_is_an_error(run, store, saved, tmp_path):
    missing = tmp_path / "missing.db"
    for arguments in (
        ("inspect", missing),
        ("export", missing, "a"),
        ("export", store, "a"),
        ("inspect", saved),
    ):
        status, out, err = run(*arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
    assert not missing.exists()


def test_the_demo_reads_a_dropped_fact_back(tmp_path):
    command = [sys.executable, "-m", "ebbtide", "demo"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True)
    milestones = ("Compacted", "no longer in the request", "tool_result_read", "The rollback phrase is")
    places = [done.stdout.index(milestone) for milestone in milestones]
    assert places == sorted(places)
    assert not done.stderr
    assert not list(tmp_path.iterdir())


def test_replay_says_what_requests_lack_and_shows_the_one_after_a_compaction(run, saved):
    replay = ("replay", saved, "--window", "8k")
    report = json.loads(run(*replay, "--json")[1])
    assert list(report["misses"]) == ["person", "replies", "plan", "lines", "context", "names"]
    assert "Earlier messages of the person's" in run(*replay)[1]
    first, second = (run(*replay, "--show", number)[1] for number in (1, 2))
    assert first != second and all("\n<conversation-checkpoint>\n" in text for text in (first, second))
    assert "<conversation-checkpoint>" in str(json.loads(run(*replay, "--show", 1, "--json")[1])["messages"])
    status, out, error = run(*replay, "--show", 99)
    assert (status, out) == (1, "") and f"there are {report['compactions']}" in error
