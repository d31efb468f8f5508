"""How far `request.tokens` is from the input that providers reported for the corpus's transcripts.

python -m benchmarks.quality.forecast CORPUS
"""

import gzip
import json
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

import anyio

import ebbtide
from ebbtide.formats import FORMATS

WINDOW = 2_000_000  # never compacted, so that each request holds what the recorded one did
RESPONSES = {
    "anthropic": lambda messages: {
        "content": [block for message in messages for block in message["content"]]
    },
    "openai-chat": lambda messages: {"choices": [{"message": messages[0]}]},
    "openai-responses": lambda messages: {"output": messages},
}


async def errors_of(transcript: dict[str, Any]) -> list[float]:
    format, usages = FORMATS[transcript["format"]], transcript["usage"]
    messages = transcript["messages"][: transcript.get("usage_valid_before")]
    errors = []
    async with ebbtide.Runtime(":memory:", clock=lambda: 0.0) as runtime:
        chat = await runtime.conversation(
            "forecast",
            format=format.name,
            model=transcript["model"],
            system=transcript["system"],
            window=WINDOW,
        )
        runs = groupby(range(len(messages)), lambda index: format.parse(messages[index]).role == "assistant")
        for is_reply, run in runs:
            indices = list(run)
            starts = [index for index in indices if usages[index] or index == indices[0]]
            for start, stop in zip(starts, [*starts[1:], indices[-1] + 1], strict=True):
                if not (is_reply and usages[start]):
                    await chat.append(*messages[start:stop])
                    continue
                request = await chat.request()
                response = RESPONSES[format.name](messages[start:stop]) | {"usage": usages[start]}
                if reported := (await chat.record(request, response)).usage.input_tokens:
                    errors.append(request.tokens / reported - 1)
    return errors


def row(name: str, errors: list[float]) -> dict[str, Any]:
    sizes = sorted(map(abs, errors))
    return {
        "transcript": name,
        "requests": len(sizes),
        "p50": sizes[len(sizes) // 2],
        "p95": sizes[len(sizes) * 95 // 100],
    }


async def measure(corpus: Path) -> list[dict[str, Any]]:
    """A row for each transcript that has usage, then the pooled one. First requests are included."""
    rows, pooled = [], []
    for path in sorted((corpus / "transcripts").glob("*.json.gz")):
        transcript = json.loads(gzip.decompress(path.read_bytes()))
        if any(transcript["usage"] or ()):
            errors = await errors_of(transcript)
            rows.append(row(path.name.partition(".")[0], errors))
            pooled += errors
    return [*rows, row("total", pooled)]


if __name__ == "__main__":
    for result in anyio.run(measure, Path(sys.argv[1])):
        print("{transcript:20} {requests:5} requests   p50 {p50:6.2%}   p95 {p95:6.2%}".format(**result))
