"""What survives compaction on long coding transcripts, with no summariser.

python -m benchmarks.quality.retention CORPUS [--window N] [--policy default|economy]
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anyio

import ebbtide
from ebbtide.formats import FORMATS
from ebbtide.replay import POLICIES, Recording, Step, replay
from ebbtide.replay.engine import CONVERSATION
from ebbtide.replay.report import share
from ebbtide_actors.model.message import Entry, Stamp

from ..harness.corpus import long_transcripts

WINDOWS = (128_000, 64_000)
REPORTED = ("compactions", "calls_using_names", "blind_calls", "baseline_blind_calls")
SUMMED = (*REPORTED, "names_needed", "names_found", "results_dropped", "results_read_back")


async def measure(
    corpus: Path, windows: Sequence[int] = WINDOWS, policy: str = "default"
) -> list[dict[str, Any]]:
    """For each window, a row for each transcript and then one whose `transcript` is "total"."""
    recordings = long_transcripts(corpus, ["anthropic", "openai-responses"])
    rows: list[dict[str, Any]] = []
    for window in windows:
        setting = {"window": window, "policy": policy}
        group: list[dict[str, Any]] = [
            {"transcript": name, **setting, **await measure_one(recording, window, POLICIES[policy])}
            for name, recording in recordings.items()
        ]
        total = {key: sum(row[key] for row in group) for key in SUMMED}
        rows += [*group, {"transcript": "total", **setting, **total}]
    for row in rows:
        row["blind_share"] = share(row["blind_calls"], row["calls_using_names"])
        row["baseline_blind_share"] = share(row["baseline_blind_calls"], row["calls_using_names"])
    return rows


async def measure_one(recording: Recording, window: int, policy: ebbtide.Policy) -> dict[str, int]:
    wire = FORMATS[recording.format]
    found: list[bool] = []
    last_request: dict[str, Any] = {}

    async def search(step: Step) -> None:
        # Before the reply is recorded: afterwards the call itself would be a hit.
        last_request.update(step.params)
        history = await step.chat.history() if step.missing else []
        for name in step.missing:
            hits = await step.chat.search(name)
            found.append(any(name in wire.parse(history[hit.index]).searchable_text() for hit in hits))

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "replay.db")
        report = await replay(recording, window=window, policy=policy, store=store, observe=search)
        exact = await read_back(store, recording, last_request)
    return {
        **{key: getattr(report, key) for key in REPORTED},
        "names_needed": len(found),
        "names_found": sum(found),
        "results_dropped": len(exact),
        "results_read_back": sum(exact),
    }


async def read_back(store: Path, recording: Recording, last_request: dict[str, Any]) -> list[bool]:
    """For each recorded result that the last request does not hold whole: is its handle's text the same?"""
    wire = FORMATS[recording.format]
    shown = {
        (result.call_id, result.text)
        for message in last_request[wire.messages_key]
        for result in wire.parse(message).results
    }
    exact = []
    async with ebbtide.Runtime(store) as runtime:
        chat = await runtime.get(CONVERSATION)
        assert chat
        for index, message in enumerate(map(wire.parse, recording.messages)):
            for slot, result in enumerate(message.results):
                if (result.call_id, result.text) not in shown:
                    handle = Entry(index, 0, Stamp(0), message, 0).handle(slot)
                    try:
                        exact.append(await chat.read(handle) == result.text)
                    except ebbtide.UnknownHandle:
                        exact.append(False)
    return exact


def show(rows: list[dict[str, Any]]) -> None:
    print(
        "| Transcript | Window | Compactions | Blind calls | Baseline's | Names found | Results read back |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for row in rows:
        print(
            f"| {row['transcript']:16} | {row['window']:7,} | {row['compactions']:3} "
            f"| {row['blind_calls']:3} {row['blind_share']:6.2%} | {row['baseline_blind_share']:6.2%} "
            f"| {row['names_found']:3} of {row['names_needed']:3} "
            f"| {row['results_read_back']:4} of {row['results_dropped']:4} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a folder of transcripts")
    parser.add_argument("--window", type=int, help="default: 128,000 and 64,000")
    parser.add_argument("--policy", choices=POLICIES, default="default")
    args = parser.parse_args()
    show(anyio.run(partial(measure, args.corpus, [args.window] if args.window else WINDOWS, args.policy)))
