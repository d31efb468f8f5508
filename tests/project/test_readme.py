"""The README's code runs as written, with the real SDK clients pointed at the fake provider."""

import re
from pathlib import Path

import anthropic
import openai

from support.fake import FakeProvider, Turn

ROOT = Path(__file__).parents[2]
TOOL_LOOP, STREAMED = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_tool_loop_runs(tmp_path, monkeypatch, capsys):
    provider = FakeProvider("anthropic", script=[Turn(calls=[("list_files", {})]), Turn("A database.")])
    client = provider.client()
    monkeypatch.setattr(anthropic, "AsyncAnthropic", lambda: client)
    monkeypatch.chdir(tmp_path)
    exec(TOOL_LOOP, {})
    assert capsys.readouterr().out == "A database.\n"
    assert "agent.db" in str(provider.last["messages"][-1])


def test_the_streamed_example_runs(tmp_path, monkeypatch, capsys):
    client = FakeProvider("openai-chat", script=[Turn("The Moon pulls on both sides.")]).client()
    monkeypatch.setattr(openai, "AsyncOpenAI", lambda: client)
    monkeypatch.chdir(tmp_path)
    exec(STREAMED, {})
    assert capsys.readouterr().out == "The Moon pulls on both sides."


def test_links_between_the_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
