"""`ebbtide replay`."""

import sys
from argparse import Namespace
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

from ebbtide_actors.model.policy import Policy

from ..replay import POLICIES, BadRecording, Recording, Report, Step, load, replay
from . import page, wording
from .terminal import console, plain, print_json, table

_LISTED_COMPACTIONS = 10


async def run(args: Namespace) -> None:
    if args.html:
        page.require_charts()
    name = "standard input" if args.file == "-" else args.file
    data = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    try:
        recording = load(data, format=args.format, model=args.model)
        report = await with_progress(recording, POLICIES[args.policy], args.window)
    except BadRecording as error:
        raise BadRecording(f"{name}: {error}") from None
    if args.html:
        page.write(args.html, f"Replay of {Path(name).name}", report)
    if args.json:
        print_json(report)
    else:
        _show(report)


async def with_progress(recording: Recording, policy: Policy, window: int | None = None) -> Report:
    errors = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Replaying", total=len(recording.messages))

        async def advance(step: Step) -> None:
            progress.update(task, completed=step.message)

        return await replay(recording, window=window, policy=policy, observe=advance)


def _show(report: Report) -> None:
    out = console()
    out.print(plain(wording.overview(report), "bold"), end="\n\n")
    out.print(table(wording.COMPARISON_HEADER, wording.comparison(report)))
    if rows := wording.compactions(report):
        out.print()
        out.print(table(wording.COMPACTION_HEADER, rows[:_LISTED_COMPACTIONS], words=2))
        if rows[_LISTED_COMPACTIONS:]:
            out.print(f"and {len(rows) - _LISTED_COMPACTIONS:,} more; --json and --html list them all")
    out.print()
    out.print(plain("\n".join(wording.notes(report)), "dim"))
