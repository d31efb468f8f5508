"""How much each name and each file is in use. Both fade as the conversation moves on."""

import re
from collections.abc import Iterable, Sequence
from math import floor

from ...kernel.threads import breathe
from ...model.view import Step
from .digest import Digest, Note
from .names import entry_names, files_in, names_in

_MOST_NAMES, _MOST_FILES = 3_000, 200
_NAME_LIFE, _FILE_LIFE = 80, 25  # steps, after which a use counts half
_SAID = 5.0  # a name that someone used, against one that a result showed
_LISTING = 30  # names
_READING = re.compile(r"\d+\.\d+[a-z]{0,2}|.+\.[a-z]+-\d+")  # a timing, or a file with a line number


def faded(age: float, half_life: float) -> float:
    """Ages are in steps."""
    return float(0.5 ** min(age / half_life, 60))


def score(digest: Digest, steps: Sequence[Step], calls: Iterable[Note]) -> None:
    """Adds `steps`, which the digest's clock has counted already."""
    fade = faded(len(steps), _NAME_LIFE)
    names = {name: worth * fade for name, worth in digest.names.items()}
    _add_names(names, steps)
    # Room is in tokens, and names led by digits are seldom used again.
    values = [worth / (len(name) + (8 if name > ":" else 32)) for name, worth in names.items()]
    digest.names = _best(names, values, _MOST_NAMES)
    for reading in list(filter(_READING.fullmatch, [name for name in digest.names if "." in name])):
        del digest.names[reading]
    fade = faded(len(steps), _FILE_LIFE)
    heat = {file: worth * fade for file, worth in digest.heat.items()}
    for note in calls:
        _add_files(heat, note.files, faded(digest.clock - note.at, _FILE_LIFE))
    digest.heat = _best(heat, list(heat.values()), _MOST_FILES)


def with_tail(digest: Digest, tail: Sequence[Step]) -> tuple[dict[str, float], dict[str, float]]:
    """The names and the files in use, counting the steps that stay in the view."""
    names, heat = dict(digest.names), dict(digest.heat)
    _add_names(names, tail)
    for step in tail:
        for call in step.calls:
            _add_files(heat, files_in(call.plain_arguments()[:400]), 1.0)
        if step.kind == "user":
            _add_files(heat, files_in(step.entries[0].message.text), 1.0)
    return names, heat


def short_name(file: str) -> str:
    """Calls name one file by paths of several lengths."""
    return file.rpartition("/")[2]


def _add_files(heat: dict[str, float], files: Sequence[str], worth: float) -> None:
    for file in map(short_name, files):
        heat[file] = heat.get(file, 0.0) + worth / len(files)


def _add_names(names: dict[str, float], steps: Sequence[Step]) -> None:
    for position, step in enumerate(steps, 1):
        recency = faded(len(steps) - position, _NAME_LIFE)
        groups = [(names_in(step.shown.text), 1.0)] if step.kind == "note" and step.shown else []
        for entry in dict.fromkeys(step.all_entries()):
            groups += zip(entry_names(entry), (_SAID, 1.0), strict=True)
        for group, weight in groups:
            # One name in a long listing is less likely to matter than one in a short answer.
            worth = weight * recency / (1 + len(group) / _LISTING) ** 0.5
            for name in group:
                names[name] = names.get(name, 0.0) + worth
        if position % 8 == 0:
            breathe()


def _best(scores: dict[str, float], values: list[float], most: int) -> dict[str, float]:
    """`values` rank the scores, in the same order."""
    names, worths = list(scores), list(scores.values())
    ranked = sorted(range(len(values)), key=values.__getitem__, reverse=True)[:most]
    breathe()
    return {names[at]: floor(worths[at] * 4096.0) / 4096 for at in ranked}
