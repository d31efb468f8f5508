"""What requests still show after compactions, beside CliffCompaction at the same bill. A simulation.

python -m benchmarks.quality.memory CORPUS [--only coding|support|chat]
"""

import argparse
import gzip
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import anyio

import ebbtide
from ebbtide.formats import FORMATS
from ebbtide.replay import POLICIES, Recording, load, replay
from ebbtide.replay.cache import PrefixCache
from ebbtide.replay.misses import MEASURES, Share
from ebbtide.replay.prompt import LONG_TTL, Reader, size
from ebbtide.replay.report import share
from ebbtide.tokens.text import load_tokenizer

from ..harness.corpus import long_transcripts
from .cliff import cliff, play

WINDOW, SMALL_WINDOW = 128_000, 8_000
HELD_OUT = ("claude-code-03", "claude-code-09", "codex-03")  # the defaults were not tuned on these
THRESHOLDS = (45_000, 64_000, 96_000, 128_000, 160_000)
# Its defaults, and the longer tails that served it best of the settings that were tried.
PEER_SETTINGS = ({}, *({"keep_thinking": False, "keep_recent": steps} for steps in (10, 20)))

Row = dict[str, Any]
Run = tuple[float, dict[str, Share]]


def pooled(runs: Iterable[Run]) -> Row:
    bills, shares = zip(*runs, strict=True)
    missed = {m: share(sum(s[m].missed for s in shares), sum(s[m].of for s in shares)) for m in MEASURES}
    return {"bill": sum(bills), **missed}


def at_bill(points: Sequence[Row], bill: float) -> Row:
    """Between the two nearest thresholds; beyond the last, that one."""
    ordered = sorted(points, key=lambda point: point["bill"])
    low, high = next((pair for pair in pairwise(ordered) if pair[1]["bill"] >= bill), ordered[-2:])
    part = min(1.0, max(0.0, share(bill - low["bill"], high["bill"] - low["bill"])))
    return {key: low[key] + part * (high[key] - low[key]) for key in low}


async def ours(recording: Recording, policy: ebbtide.Policy, window: int) -> Run:
    cache = None if FORMATS[recording.format].marks_blocks else PrefixCache(LONG_TTL)
    report = await replay(recording, window=window, policy=policy, cache=cache)
    return report.bill, report.misses


async def coding(corpus: Path) -> list[Row]:
    """On each measure the peer gets the better of its settings."""
    recordings = long_transcripts(corpus, ["anthropic", "openai-responses"])
    groups = {
        "all": list(recordings),
        "tuned on": [name for name in recordings if name not in HELD_OUT],
        "held out": [name for name in recordings if name in HELD_OUT],
    }
    curves = [
        [
            {name: play(r, cliff(r, threshold_tokens=tokens, **settings)) for name, r in recordings.items()}
            for tokens in THRESHOLDS
        ]
        for settings in PEER_SETTINGS
    ]
    rows = []
    for label, policy in POLICIES.items():
        runs = {name: await ours(recording, policy, WINDOW) for name, recording in recordings.items()}
        for group, names in filter(lambda item: item[1], groups.items()):
            own = pooled(runs[name] for name in names)
            points = ([pooled(point[name] for name in names) for point in curve] for curve in curves)
            peers = [at_bill(curve, own["bill"]) for curve in points]
            best = {key: min(peer[key] for peer in peers) for key in own}
            rows += [
                {"transcripts": group, "who": label, **own},
                {"transcripts": group, "who": "peer", **best},
            ]
    return rows


def masking(recording: Recording, budget: int) -> Callable[[Row], Row]:
    """Masks the oldest results, and only as many as each request needs."""
    reader = Reader(recording.format, load_tokenizer("o200k_base")[1])
    head = size(reader.head(recording.tools, recording.system))

    def prepare(body: Row) -> Row:
        messages = list(body["messages"])
        for at in (at for at, message in enumerate(messages) if message["role"] == "tool"):
            if head + sum(size(reader.message(message)) for message in messages) <= budget:
                break
            messages[at] = messages[at] | {"content": "[omitted]"}
        return body | {"messages": messages}

    return prepare


async def support(corpus: Path) -> list[Row]:
    """Masking gets the room up to our hard limit, in every request."""
    recordings = [load(path.read_bytes()) for path in sorted(corpus.glob("transcripts/tau*.json*"))]
    if not recordings:
        return []
    budget = (await replay(recordings[0], window=SMALL_WINDOW)).watermarks["hard"]
    runs = {
        "default": [await ours(recording, POLICIES["default"], SMALL_WINDOW) for recording in recordings],
        "masking": [play(recording, masking(recording, budget)) for recording in recordings],
    }
    return [{"transcripts": "support", "who": who, **pooled(group)} for who, group in runs.items()]


def _chats(corpus: Path) -> Iterator[Row]:
    for path in sorted(corpus.glob("recall/*locomo/*.json.gz")):
        for message in json.loads(gzip.decompress(path.read_bytes()))["messages"]:
            yield {"role": message["role"], "content": message["content"]}


async def chat(corpus: Path) -> list[Row]:
    """The share of the budget that messages still fill as themselves, after each compaction."""
    rows: list[Row] = []
    async with ebbtide.Runtime(":memory:") as runtime:
        talk = await runtime.conversation("chat", format="openai-chat", model="gpt-4.1", window=WINDOW)
        for message in _chats(corpus):
            await talk.append(message)
            await talk.settle()
            if (status := await talk.status()).compactions > len(rows):
                filled = {part: status.parts[part] / status.budget for part in ("messages", "checkpoint")}
                rows.append({"compaction": status.compactions, **filled})
    return rows


PARTS = {"coding": coding, "support": support, "chat": chat}


async def measure(corpus: Path, parts: Iterable[str] = PARTS) -> list[Row]:
    return [row for part in parts for row in await PARTS[part](corpus)]


def show(rows: list[Row]) -> None:
    print(f"| Transcripts | Who | Bill, M | {' | '.join(MEASURES)} |\n|---|---|{'--:|' * 7}")
    for row in (row for row in rows if "who" in row):
        missed = " | ".join(f"{row[measure]:.1%}" for measure in MEASURES)
        print(f"| {row['transcripts']} | {row['who']} | {row['bill'] / 1e6:.2f} | {missed} |")
    for row in (row for row in rows if "compaction" in row):
        print(
            f"After compaction {row['compaction']} of a plain chat, messages fill {row['messages']:.0%} "
            f"of the budget, and the checkpoint {row['checkpoint']:.0%}."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a folder with transcripts/ and recall/")
    parser.add_argument("--only", choices=PARTS)
    args = parser.parse_args()
    show(anyio.run(measure, args.corpus, [args.only] if args.only else list(PARTS)))
