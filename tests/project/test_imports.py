"""What importing and starting needs, seen from a fresh interpreter."""

import subprocess
import sys

import pytest

OFFLINE = """
import threading, warnings
import anyio, tiktoken

def load(name):
    {failure}

tiktoken.get_encoding = load
import ebbtide, ebbtide.tokens.text
ebbtide.tokens.text._LOAD_SECONDS = 0.1

async def main():
    async with ebbtide.Runtime(":memory:") as runtime:
        chat = await runtime.conversation("chat", format="openai-chat", model="m", window=8_000)
        await chat.append(dict(role="user", content="word " * 1_000))
        print((await chat.request()).tokens)

warnings.simplefilter("always")
anyio.run(main)
anyio.run(main)
ebbtide.ContextManager()
"""


def run(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True
    )


@pytest.mark.parametrize("failure", ["raise OSError", "threading.Event().wait()"], ids=["fails", "hangs"])
def test_without_a_vocabulary_it_starts_on_a_cautious_estimate_and_warns_once(failure):
    done = run(OFFLINE.format(failure=failure))
    assert done.stderr.count("TIKTOKEN_CACHE_DIR") == 1
    assert [1_000 <= int(tokens) < 2_000 for tokens in done.stdout.split()] == [True, True]


def test_importing_loads_no_vocabulary_and_nothing_heavy():
    script = "import sys, tiktoken; tiktoken.get_encoding = sys.exit; import ebbtide; print(*sys.modules)"
    loaded = set(run(script).stdout.split())
    assert "ebbtide" in loaded
    assert not loaded & {"genai_prices", "psycopg", "rich", "anthropic", "openai"}


@pytest.mark.parametrize(
    ("module", "framework"),
    [
        ("langchain", "langchain"),
        ("pydantic_ai", "pydantic_ai"),
        ("openai_agents", "agents"),
        ("otel", "opentelemetry"),
    ],
)
def test_an_integration_without_its_framework_names_the_extra(module, framework):
    with pytest.raises(subprocess.CalledProcessError) as failed:
        run(f"import sys; sys.modules[{framework!r}] = None; import ebbtide.integrations.{module}")
    last = failed.value.stderr.splitlines()[-1]
    assert last.startswith("ModuleNotFoundError")
    assert f"pip install 'ebbtide[{module.replace('_', '-')}]'" in last
