"""`ebbtide replay`."""

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

from ebbtide_actors.model.message import Json
from ebbtide_actors.model.policy import Policy

from ..replay import POLICIES, BadRecording, Recording, Report, Step, load, replay
from . import page, wording
from .request_text import transcribed
from .terminal import console, plain, print_json, table

_LISTED_COMPACTIONS = 10


async def run(args: Namespace) -> None:
    if args.html:
        page.require_charts()
    name = "standard input" if args.file == "-" else args.file
    data = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    chosen = _Chosen(args.show)
    try:
        recording = load(data, format=args.format, model=args.model)
        report = await with_progress(recording, POLICIES[args.policy], args.window, chosen.watch)
    except BadRecording as error:
        raise BadRecording(f"{name}: {error}") from None
    if args.html:
        page.write(args.html, f"Replay of {Path(name).name}", report)
    if args.show and chosen.params is None:
        raise BadRecording(
            f"{name}: no request follows compaction {args.show}; there are {report.compactions}"
        )
    if args.json:
        print_json(chosen.params or report)
    elif chosen.params:
        console().print(plain(transcribed(chosen.params, recording.format)), soft_wrap=True)
    else:
        _show(report)


class _Chosen:
    """The first request after one compaction."""

    def __init__(self, ordinal: int | None) -> None:
        self._ordinal = ordinal
        self.params: Json | None = None

    def watch(self, step: Step) -> None:
        if self._ordinal and self.params is None and step.compactions >= self._ordinal:
            self.params = step.params


async def with_progress(
    recording: Recording,
    policy: Policy,
    window: int | None = None,
    watch: Callable[[Step], None] | None = None,
) -> Report:
    errors = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Replaying", total=len(recording.messages))

        async def advance(step: Step) -> None:
            progress.update(task, completed=step.message)
            if watch:
                watch(step)

        return await replay(recording, window=window, policy=policy, observe=advance)


def _show(report: Report) -> None:
    out = console()
    out.print(plain(wording.overview(report), "bold"), end="\n\n")
    out.print(table(wording.COMPARISON_HEADER, wording.comparison(report)))
    out.print()
    out.print(table(wording.MISSES_HEADER, wording.misses(report)))
    if rows := wording.compactions(report):
        out.print()
        out.print(table(wording.COMPACTION_HEADER, rows[:_LISTED_COMPACTIONS], words=3))
        if rows[_LISTED_COMPACTIONS:]:
            out.print(f"and {len(rows) - _LISTED_COMPACTIONS:,} more; --json and --html list them all")
    out.print()
    out.print(plain("\n".join(wording.notes(report)), "dim"))
