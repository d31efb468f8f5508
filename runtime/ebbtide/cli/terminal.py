"""Output in which a transcript's text stays text: no markup, no escape sequences."""

import io
import json
import re
import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Controls other than tab and line feed, direction overrides, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def console(*, stderr: bool = False) -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = max(made.width, 120)
    return made


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, words: int = 1) -> Table:
    """The first `words` columns hold text, and the others numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, title in enumerate(header):
        made.add_column(plain(title), justify="left" if position < words else "right", overflow="fold")
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def print_json(value: object, *, indent: int | None = 2) -> None:
    """In ASCII, which is safe on any terminal and in any pipe."""
    print(json.dumps(msgspec.to_builtins(value), indent=indent))
