"""Exact names: the words that a model cannot guess back once they have left the window."""

import re
import string
from collections.abc import Iterable
from itertools import chain
from weakref import WeakKeyDictionary

from ...kernel.threads import breathe
from ...model.message import Entry
from ...model.view import Step

_WORD = frozenset((string.ascii_letters + string.digits + "_.-").encode())
_SPLIT = bytes(byte if byte in _WORD else 32 for byte in range(256))
_NAME = re.compile(  # in a text that `_SPLIT` has spaced; most words fail the first test
    r" (?=[^ ]{6})[.-]*+(?![A-Z]?+[a-z]*+[.-]*+ )([^ ]{5,79}[^ .-])[.-]*+(?= )"
)
_FILE = re.compile(
    r"(?<![\w./:@-])(?:[A-Z]:|~)?[\w./@+-]{0,240}(?:(?<!\.)\.[A-Za-z][A-Za-z0-9]{0,7}|[A-Z][a-z]+file)(?![\w/(-])"
)
_KNOWN = WeakKeyDictionary[Entry, tuple[str, str]]()  # beside the entries, which threads only read
_SLICE = 32_000
_MOST = 400_000  # characters read of one text; search finds the rest


def names_in(text: str) -> list[str]:
    """Words of 6 to 80 characters with a digit, an inner capital, `_`, `.` or `-`, in order of first use."""
    spaced = f" {text[:_MOST]} ".encode("ascii", "replace").translate(_SPLIT).decode()
    names, start = [], 0
    while (stop := spaced.find(" ", start + _SLICE)) > 0:
        names += _NAME.findall(spaced, start, stop + 1)
        start = stop
        breathe()
    names += _NAME.findall(spaced, start)
    return list(dict.fromkeys(names))


def files_in(text: str) -> tuple[str, ...]:
    found = _FILE.findall(text[:2_000].replace("\\", "/"))
    return tuple(dict.fromkeys(file.removeprefix("./") for file in found))[:12]


def entry_names(entry: Entry) -> tuple[list[str], list[str]]:
    """The names that the message's author used, and those that its results showed."""
    if entry not in _KNOWN:
        message = entry.message
        said = "\n".join((message.text, *(call.plain_arguments() for call in message.calls)))
        seen = (*(result.text for result in message.results), message.other, message.reasoning or "")
        _KNOWN[entry] = " ".join(names_in(said)), " ".join(chain(*map(names_in, filter(None, seen))))
        if entry.size > 2_000 or entry.index % 16 == 0:
            breathe()
    said, shown = _KNOWN[entry]
    return said.split(), shown.split()


def warm(steps: Iterable[Step]) -> None:
    """Does the slow part of a compaction ahead of it."""
    for entry in (entry for step in steps for entry in step.all_entries() if entry not in _KNOWN):
        entry_names(entry)
