"""Moves every transcript and recorded exchange to each other format and back, with the test fake as judge.

python -m benchmarks.quality.moves CORPUS
"""

import gzip
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anyio

import ebbtide
from ebbtide.formats import FORMATS
from ebbtide.replay import load

from .exchanges import Exchange, FakeProvider, Rejected, head_of, messages_of, user

_WINDOW = 10_000_000  # so that nothing is compacted
_MODELS = {"anthropic": "claude-sonnet-4-5", "openai-chat": "gpt-4.1", "openai-responses": "gpt-5"}


def conversations(corpus: Path) -> Iterator[tuple[str, str, list[Any], list[Any]]]:
    for path in sorted(corpus.glob("transcripts/*.json*")):
        recording = load(path.read_bytes())
        yield "transcripts", recording.format, recording.messages, recording.tools
    for format in FORMATS:
        for line in gzip.decompress((corpus / "exchanges" / f"{format}.jsonl.gz").read_bytes()).splitlines():
            if (exchange := Exchange(format, json.loads(line))).self_contained and not exchange.failed:
                yield "exchanges", format, messages_of(exchange.params), head_of(exchange.params)[1]


def lost(format: str, originals: list[Any], other: str, sent: list[Any], system: Any) -> str:
    """The first text, call or result that the request lacks."""
    before, after = (
        list(map(FORMATS[name].parse, items)) for name, items in ((format, originals), (other, sent))
    )
    shown = "\n".join((*(message.searchable_text() for message in after), *_strings(system)))
    shown = shown.replace("&lt;", "<")
    for message in before:
        results = (result.text for result in message.results if len(result.text) < 200_000)  # else a preview
        calls = (call.plain_arguments() for call in message.calls)
        for text in (text.replace("&lt;", "<") for text in (message.text, *calls, *results)):
            lines = (line.strip().removeprefix("Error:") for line in text.split("\n"))
            # Logs hold no tool definitions, and a reference to a tool that is gone has to go.
            if text.strip() not in shown and not all(
                line in shown or '"tool_reference"' in line for line in lines
            ):
                return text[:80]
    return "a call" if sum(len(m.calls) for m in after) < sum(len(m.calls) for m in before) else ""


def refusal(format: str, params: dict[str, Any]) -> str:
    try:
        FakeProvider(format, window=_WINDOW).check(params)
    except Rejected as error:
        return str(error)
    return ""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings(item)


async def move(
    runtime: ebbtide.Runtime, format: str, messages: list[Any], tools: list[Any], other: str
) -> str:
    """What went wrong, if anything."""

    async def opened(name: str) -> ebbtide.Conversation:
        model = _MODELS.get(name, "gemini-3-pro")
        return await runtime.conversation(
            "moved",
            format=name,
            model=model,
            tools=tools if name == format else (),
            window=_WINDOW,
            policy=policy,
        )

    policy = ebbtide.Policy(warning_ratio=0.99, compact_ratio=0.99, hard_ratio=0.99)
    await runtime.delete("moved")
    await (own := await opened(format)).append(*messages)
    originals = await own.history()
    # Some recordings hold what only their own host and model take.
    was_valid = not refusal(format, (await own.request()).params)
    for name in (other, format):
        await (chat := await opened(name)).append(user(name, "Go on."))
        params = (await chat.request()).params
        if (name == other or was_valid) and (words := refusal(name, params)):
            return f"refused in {name}: {words}"
        system = params.get("system") or params.get("config")
        compacted = (await chat.status()).compactions
        if not compacted and (text := lost(format, originals, name, messages_of(params), system)):
            return f"lost in {name}: {text}"
    return "" if (await own.history())[: len(originals)] == originals else "the originals changed"


async def measure(corpus: Path) -> list[dict[str, Any]]:
    moves, faults = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    async with ebbtide.Runtime(":memory:") as runtime:
        for kind, format, messages, tools in conversations(corpus):
            for other in FORMATS.keys() - {format}:
                moves[kind, format] += 1
                if fault := await move(runtime, format, messages, tools, other):
                    faults[kind, format] += 1
                    print(f"{kind}, {format} to {other}: {fault!r}", file=sys.stderr)
    return [{"of": k, "format": f, "moves": n, "faults": faults[k, f]} for (k, f), n in moves.items()]


if __name__ == "__main__":
    for row in anyio.run(measure, Path(sys.argv[1])):
        print(row)
