"""Measures ebbtide beside its peers, and judges it against its targets."""

import argparse
import asyncio
import importlib.util
import json
import os
import sys
import time
import traceback
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from .harness import postgres, report, sections, targets
from .harness.common import Config, Table, in_child


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        metavar="SECTION,...",
        type=lambda text: text.split(","),
        default=sections.DEFAULT,
        help=f"by default {', '.join(sections.DEFAULT)}; also {', '.join(sections.OPTIONAL)}",
    )
    parser.add_argument("--corpus", metavar="DIR", type=Path, help="take tool results from real transcripts")
    parser.add_argument("--quick", action="store_true", help="only check that the sections work")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the results there")
    parser.add_argument(
        "--postgres", metavar="URL", help="'none' skips it; by default a scratch cluster, with pg_virtualenv"
    )
    args = parser.parse_args()
    for name in args.only:
        if name not in sections.DEFAULT + sections.OPTIONAL:
            parser.error(f"no section is called {name!r}; see --help")
        if name in sections.ON_CORPUS and not args.corpus:
            parser.error(f"{name} needs --corpus")
    if args.corpus and not args.corpus.is_dir():
        parser.error(f"{args.corpus} is not a folder")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"{args.json.parent} is not a folder")
    return args


def stay_offline() -> None:
    """Through the environment, which the child processes inherit."""
    os.environ.update(
        OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false"
    )
    if litellm := importlib.util.find_spec("litellm"):  # its wheel ships tiktoken's vocabulary
        vocabulary = Path(litellm.origin).parent / "litellm_core_utils" / "tokenizers"
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", str(vocabulary))


def main() -> int:
    args = parse()
    stay_offline()
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 130)
    url = None if args.postgres == "none" else args.postgres
    needs_server = not args.postgres and not set(args.only).isdisjoint(sections.ON_POSTGRES)
    tables: list[Table] = []
    seconds, failed = {}, []
    with postgres.scratch_server() if needs_server else nullcontext(url) as url:
        config = Config(args.quick, args.corpus, url)
        environment = report.environment(config)
        for key, value in environment.items():
            console.print(f"{key:>12}  {value}")
        for name in args.only:
            start = time.perf_counter()
            try:
                measured = asyncio.run(in_child(sections.measure, name, config))
            except Exception:  # the other sections are still worth having
                traceback.print_exc()
                failed.append(name)
                continue
            seconds[name] = round(time.perf_counter() - start, 1)
            tables += measured
            for table in measured:
                report.show(console, table)
    if (verdicts := targets.judge(tables)).rows:
        report.show(console, verdicts)
    console.print("Seconds:", ", ".join(f"{name} {taken}" for name, taken in seconds.items()), style="dim")
    if failed:
        console.print("Failed:", ", ".join(failed), style="bold red")
    if args.json:
        results = {
            "environment": environment,
            "tables": [asdict(table) for table in tables],
            "targets": verdicts.rows,
            "seconds": seconds,
            "failed": failed,
        }
        args.json.write_text(json.dumps(results, indent=2) + "\n")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
