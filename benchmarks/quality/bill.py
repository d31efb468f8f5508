"""The simulated bill on long Anthropic-format transcripts, as a share of the baseline's.

python -m benchmarks.quality.bill CORPUS [--window N] [--policy default|economy] [--summarizer with|without]
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from ebbtide.replay import POLICIES, replay
from ebbtide.replay.report import share

from ..harness.corpus import long_transcripts

WINDOW = 128_000
SUMMARY_TOKENS = 2_000
SUMMED = (
    *("requests", "compactions", "summaries", "bill", "baseline_bill"),
    *("calls_using_names", "blind_calls", "baseline_blind_calls"),
)


async def measure(
    corpus: Path,
    window: int = WINDOW,
    policies: Sequence[str] = tuple(POLICIES),
    summarizers: Sequence[bool] = (False, True),
) -> list[dict[str, Any]]:
    """For each setting, a row for each transcript and then one whose `transcript` is "total"."""
    recordings, rows = long_transcripts(corpus, ["anthropic"]), []
    for policy in policies:
        for summarizer in summarizers:
            setting, group = {"window": window, "policy": policy, "summarizer": summarizer}, []
            for name, recording in recordings.items():
                report = await replay(
                    recording,
                    window=window,
                    policy=POLICIES[policy],
                    summary_tokens=SUMMARY_TOKENS * summarizer,
                )
                group.append({"transcript": name, **setting, **{key: getattr(report, key) for key in SUMMED}})
            total = {key: sum(row[key] for row in group) for key in SUMMED}
            rows += [*group, {"transcript": "total", **setting, **total}]
    for row in rows:
        row["bill_ratio"] = share(row["bill"], row["baseline_bill"])
        row["blind_share"] = share(row["blind_calls"], row["calls_using_names"])
        row["baseline_blind_share"] = share(row["baseline_blind_calls"], row["calls_using_names"])
    return rows


def show(rows: list[dict[str, Any]]) -> None:
    print("| Transcript | Policy | Summaries | Requests | Compactions | Bill | Blind calls | Baseline's |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for row in rows:
        summaries = row["summaries"] if row["summarizer"] else "-"
        print(
            f"| {row['transcript']:16} | {row['policy']:7} | {summaries:>3} "
            f"| {row['requests']:5} | {row['compactions']:3} | {row['bill_ratio']:.3f} "
            f"| {row['blind_calls']:3} {row['blind_share']:6.2%} | {row['baseline_blind_share']:6.2%} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a folder of transcripts")
    parser.add_argument("--window", type=int, default=WINDOW)
    parser.add_argument("--policy", choices=POLICIES, help="default: both")
    parser.add_argument("--summarizer", choices=("with", "without"), help="default: both")
    args = parser.parse_args()
    policies = [args.policy] if args.policy else list(POLICIES)
    summarizers = [args.summarizer == "with"] if args.summarizer else [False, True]
    show(anyio.run(partial(measure, args.corpus, args.window, policies, summarizers)))
