"""How often search finds the message that answers a question, beside plain BM25 with stemming.

python -m benchmarks.quality.search CORPUS [--store URL]
"""

import argparse
import gzip
import json
import random
import re
import sqlite3
import statistics
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import anyio

import ebbtide

HAYSTACK = 100_000
IDENTIFIERS = ("foo_bar.baz", "v1.2.3", "someName", "is_a_the", "9f86d081884c7d65")
Question = tuple[str, set[int]]  # with the messages that answer it
Case = tuple[list[dict[str, Any]], list[Question]]


async def measure(corpus: Path, store: str = ":memory:") -> list[dict[str, Any]]:
    """A row for each set: the share of questions with an answering message among the first `top` hits."""
    sets = {
        "LoCoMo": (10, recall(corpus, "*locomo")),
        "LongMemEval": (10, recall(corpus, "longmemeval")),
        "Chinese phrases": (10, chinese(corpus)),
        f"Identifiers in {HAYSTACK:,} messages": (1, identifiers()),
    }
    rows = []
    async with ebbtide.Runtime(store) as runtime:
        for name, (top, cases) in sets.items():
            ours, plain, seconds = [], [], []
            for messages, questions in cases:
                id = uuid.uuid4().hex
                chat = await runtime.conversation(
                    id, format="openai-chat", model="gpt-4.1", window=50_000_000
                )
                for start in range(0, len(messages), 5_000):
                    await chat.append(*messages[start : start + 5_000])
                for question, evidence in questions:
                    started = time.perf_counter()
                    hits = await chat.search(question, limit=top)
                    seconds.append(time.perf_counter() - started)
                    ours.append(any(hit.index in evidence for hit in hits))
                plain += plain_bm25(messages, questions, top)
                await runtime.delete(id)
            if ours:
                shares = {"found": statistics.mean(ours), "plain_bm25": statistics.mean(plain)}
                median = 1000 * statistics.median(seconds)
                rows.append({"set": name, "questions": len(ours), "top": top, **shares, "median_ms": median})
    return rows


def plain_bm25(messages: list[dict[str, Any]], questions: list[Question], top: int) -> Iterator[bool]:
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute("CREATE VIRTUAL TABLE t USING fts5(text, tokenize='porter unicode61')")
        index.executemany(
            "INSERT INTO t (rowid, text) VALUES (?, ?)", enumerate(m["content"] for m in messages)
        )
        for question, evidence in questions:
            query = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question))
            hits = index.execute("SELECT rowid FROM t WHERE t MATCH ? ORDER BY rank LIMIT ?", (query, top))
            yield any(hit in evidence for (hit,) in hits)


def load(corpus: Path, pattern: str) -> Iterator[dict[str, Any]]:
    return (json.loads(gzip.decompress(path.read_bytes())) for path in sorted(corpus.glob(pattern)))


def recall(corpus: Path, folder: str) -> Iterator[Case]:
    for data in load(corpus, f"recall/{folder}/*.json.gz"):
        yield (
            data["messages"],
            [(q["question"], set(q["evidence"])) for q in data["questions"] if q["evidence"]],
        )


def chinese(corpus: Path) -> Iterator[Case]:
    """Two phrases of a message, run together in the wrong order so that the query is nowhere verbatim."""
    for data in load(corpus, "transcripts/zh-*.json.gz"):
        messages = [
            {"role": m["role"], "content": m["content"]} for m in data["messages"] if m.get("content")
        ]
        questions = []
        for message in messages[::5]:
            phrases = re.findall("[\u4e00-\u9fff]{4}", message["content"])
            if len(phrases) > 2:
                first, second = phrases[1], phrases[-1]
                both = {n for n, m in enumerate(messages) if first in m["content"] and second in m["content"]}
                questions.append((second + first, both))
        yield messages, questions


def identifiers() -> Iterator[Case]:
    """Each occurs once, among messages that are made of its parts."""
    chance = random.Random(0)
    parts = [
        *re.findall("[a-z0-9]+", " ".join(IDENTIFIERS).lower())[:-1],
        "v1.2.30",
        "foo_bar",
        "build",
        "log",
    ]
    texts = [" ".join(chance.choices(parts, k=12)) for _ in range(HAYSTACK)]
    places = chance.sample(range(HAYSTACK), len(IDENTIFIERS))
    for name, place in zip(IDENTIFIERS, places, strict=True):
        texts[place] = f"The release notes, which nobody reads, mention {name} once. {'And more. ' * 30}"
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    yield messages, [(name, {place}) for name, place in zip(IDENTIFIERS, places, strict=True)]


def show(rows: list[dict[str, Any]]) -> None:
    print("| Set | Questions | Hits looked at | ebbtide | Plain BM25 | Median ms |")
    print("|---|--:|--:|--:|--:|--:|")
    for row in rows:
        print(
            f"| {row['set']} | {row['questions']} | {row['top']} | {row['found']:.1%} "
            f"| {row['plain_bm25']:.1%} | {row['median_ms']:.0f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a folder that holds recall/ and transcripts/")
    parser.add_argument("--store", default=":memory:", help="a scratch store")
    args = parser.parse_args()
    show(anyio.run(measure, args.corpus, args.store))
