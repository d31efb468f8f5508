"""What a call changed, and which earlier text that makes untrue."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from msgspec import Struct

from ...model.message import Call
from ...model.tags import GAP
from .digest import Note, Piece
from .names import files_in

_PATH_KEY = re.compile(r"\w*(?:path|file|file_?name)", re.IGNORECASE)
_COMMAND_KEY = re.compile(r"commands?|cmd|script|code|args|argv|input")
_OLD_KEY = re.compile(r"(?:old|search|find|before|original)(?:_?(?:str|string|text|content|code))?", re.I)
_NEW_KEY = re.compile(
    r"(?:new|replace|replacement|after|insert)(?:_?(?:str|string|text|content|code))?", re.I
)
_WHOLE_KEY = re.compile(r"(?:file_?|new_?)?(?:contents?|text|source|code|data)", re.IGNORECASE)
_WRITING_TOOL = re.compile(
    r"write|edit|patch|replace|insert|append|delete|remove|move|rename|save|create", re.I
)
_LOOKING_TOOL = re.compile(r"search|grep|find|read|view|list|get|show|open|test|lint|check", re.IGNORECASE)
_HEREDOC = re.compile(r"(<<-? ?['\"]?(\w+)[^\n]*)\n.*?(?:^\2$|\Z)", re.MULTILINE | re.DOTALL)
_PATCHED_FILE = re.compile(r"(?:\*\*\* (Add|Update|Delete) File: |\+\+\+ (?:b/)?)([^\t]+)")
_PATCH_START = re.compile(r"\*\*\* Begin Patch|\b(?:git apply|patch -p)\b")
_SEARCH_REPLACE = re.compile(r"^[<-]{5,9} SEARCH\n(.*?)^={5,9}\n(.*?)^[>+]{5,9} REPLACE", re.M | re.DOTALL)
_SHELL_WRITE = re.compile(
    r"\b(?:sed|perl)\b[^\n|]{0,40} (?:-\w*i|--in-place)\b[^\n]*|(?<![\d=<>-])>>? ?['\"]?[\w./~$-]+"
    r"|\b(?:tee|mv|rm|truncate|git (?:checkout|restore)) [^\n|;&]*|\bcp [^\n|;&]*"
)
_SCRIPT_WRITE = re.compile(r"\.write(?:_text|lines)?\(|writeFile|Set-Content|Out-File")
_PREFIX = re.compile(r"\n(?:(?:\S+[:-])?\d+[:-]|[+-])")  # from a search or a diff
_DISTINCT = 25  # characters, from which a line is seldom in a file twice


class Rewrite(Struct, frozen=True, gc=False):
    file: str
    old: str | None  # None where any part of the file may have changed
    new: str = ""


def rewrites(call: Call, fields: dict[str, Any]) -> list[Rewrite]:
    action = f"{call.name} {fields.get('command', '')}"[: len(call.name) + 20]
    found = _edits(fields or {"input": call.arguments}, "", action, 0)
    if found or _LOOKING_TOOL.search(call.name):
        return found
    # An unknown kind of edit: a file, and two more texts or one of several lines.
    texts = [value for value in fields.values() if isinstance(value, str)]
    files = [text for text in texts if files_in(text[:300]) == (text,)]
    is_edit = len(files) == 1 and (len(texts) > 2 or any("\n" in text for text in texts))
    return [Rewrite(files[0], None)] if is_edit and not any(map(_COMMAND_KEY.fullmatch, fields)) else []


def paths_in(fields: dict[str, Any]) -> list[str]:
    named = (value for key, value in fields.items() if isinstance(value, str) and _PATH_KEY.fullmatch(key))
    return [
        path.replace("\\", "/").removeprefix("./")
        for path in named
        if 0 < len(path) < 500 and "\n" not in path
    ]


def _edits(fields: dict[str, Any], file: str, action: str, depth: int) -> list[Rewrite]:
    file, found = next(iter(paths_in(fields)), file), list[Rewrite]()
    for key, value in fields.items():
        items = value if isinstance(value, list) else [value]
        for item in (item for item in items if isinstance(item, dict) and depth < 3):
            found += _edits(item, file, "", depth + 1)
        text = " ".join(item for item in items if isinstance(item, str))
        if _is_patch(text, file):
            found += _patch(text[max(0, text.find("*** Begin Patch")) :], file)
        elif _COMMAND_KEY.fullmatch(key):
            found += by_command(text)
        elif file:
            found += (Rewrite(file, old, new) for old, new in _SEARCH_REPLACE.findall(text))
    if file and (new := _field(fields, _NEW_KEY)) is not None:
        is_pattern = any("regex" in f"{key} {value}"[:40].lower() and value for key, value in fields.items())
        found.append(Rewrite(file, None if is_pattern else _field(fields, _OLD_KEY) or None, new))
    elif file and not found and _WRITING_TOOL.search(action):
        found.append(Rewrite(file, None, _field(fields, _WHOLE_KEY) or ""))
    return found


def by_command(text: str) -> list[Rewrite]:
    """The files that a shell command or a script appears to write to."""
    text = text[:20_000]
    if _SCRIPT_WRITE.search(text):
        return [Rewrite(file, None) for file in files_in(text)]
    command = _HEREDOC.sub(r"\1", text)
    parts = (part.split()[-1] if part.startswith("cp ") else part for part in _SHELL_WRITE.findall(command))
    return [Rewrite(file, None) for file in files_in(" ".join(parts))]


def _field(fields: dict[str, Any], pattern: re.Pattern[str]) -> str | None:
    return next((v for key, v in fields.items() if isinstance(v, str) and pattern.fullmatch(key)), None)


def _is_patch(text: str, file: str) -> bool:
    """A file that is being written may itself hold a patch."""
    return text.startswith(("@@", "--- ", "diff ")) or (not file and bool(_PATCH_START.search(text, 0, 400)))


def _patch(text: str, file: str) -> Iterator[Rewrite]:
    old: list[str] = []
    new: list[str] = []
    for line in (*text.split("\n"), "@@"):
        if line.startswith(("@@", "*** ", "+++ ", "--- a/", "--- /", "diff ")):
            if file and old != new:
                yield Rewrite(file, "\n".join(old), "\n".join(new))
            old, new = [], []
            if header := _PATCHED_FILE.match(line):
                file = header[2].strip().replace("\\", "/")
                if header[1] in ("Add", "Delete"):
                    yield Rewrite(file, None)
        else:
            old += [line[1:]] * (line[:1] != "+")
            new += [line[1:]] * (line[:1] != "-")


def same_file(one: str, other: str) -> bool:
    return f"/{one}".endswith(f"/{other.lstrip('/')}") or f"/{other}".endswith(f"/{one.lstrip('/')}")


class _Replaced:
    """The text that one file has lost."""

    def __init__(self) -> None:
        self.whole = False
        self.lines: set[str] = set()
        self.neighbours: set[tuple[str, str]] = set()
        self.fragments: set[str] = set()  # may be part of a line

    def add(self, old: str | None) -> None:
        lines = [line for line in map(str.strip, (old or "").split("\n")) if line]
        self.whole |= old is None
        self.lines.update(lines)
        self.neighbours.update(pairwise(lines))
        edges = lines if len(lines) == 1 else [line for line in lines[:1] + lines[-1:] if len(line) > 8]
        self.fragments.update(line for line in edges if any(map(str.isalnum, line)))

    def cut_from(self, text: str, is_own: bool) -> str:
        """Short lines recur all over a file, so they go only beside a line that stood beside them."""
        if not self.lines:
            return text
        fragments = [part for part in self.fragments if part in text and (is_own or len(part) > 8)]
        lines = text.split("\n")
        bare = list(map(str.strip, lines if is_own else _PREFIX.sub("\n", f"\n{text}").split("\n")[1:]))
        if not fragments and self.lines.isdisjoint(bare):
            return text
        filled = [(at, line) for at, line in enumerate(bare) if line and line != GAP]
        gone = {at for at, line in filled if len(line) >= _DISTINCT and line in self.lines}
        gone |= {at for at, line in filled[:1] + filled[-1:] if len(line) > 3 and line in self.lines}
        gone |= {at for at, line in enumerate(lines) if any(part in line for part in fragments)}
        for (first, one), (second, other) in pairwise(filled):
            if (one, other) in self.neighbours and len(one + other) > 8:
                gone.update(range(first, second + 1))
        return _without(lines, gone)


def _without(lines: Sequence[str], gone: set[int]) -> str:
    kept = [GAP if at in gone else line for at, line in enumerate(lines) if not {at, at - 1} <= gone]
    return "\n".join(kept) if any(line != GAP and line.strip() for line in kept) else ""


class Later:
    """All that happened after a note. Walk from the newest note to the oldest."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, _Replaced]] = {}  # by the last part of the name
        self._anywhere = _Replaced()
        self._labels: dict[str, set[str]] = {}  # the fields that a newer record with this id has

    def add(self, changes: Iterable[Rewrite], records: Iterable[Piece] = ()) -> None:
        for change in changes:
            namesakes = self._files.setdefault(change.file.rpartition("/")[2], {})
            namesakes.setdefault(change.file, _Replaced()).add(change.old)
            self._anywhere.add(change.old or "")
        for piece in records:
            if piece.subject:
                labels = {line.partition(": ")[0] for line in piece.text.split("\n") if ": " in line}
                self._labels.setdefault(piece.subject, set()).update(labels)

    def correct(self, note: Note) -> None:
        """Cuts from the note what is no longer true."""
        changed = [
            replaced
            for file in note.files
            for name, replaced in self._files.get(file.rpartition("/")[2], {}).items()
            if same_file(name, file)
        ]
        is_one_file = len(note.files) == 1 and "." in note.files[0].rpartition("/")[2].lstrip(".")
        quotes_any = bool(self._files) and not is_one_file  # as a search or a diff may
        if not (changed or quotes_any or self._labels):
            return

        def still_true(text: str, subject: str = "") -> str:
            if self._labels.get(subject):
                text = self._without_fields(text, subject)
            for replaced in changed:
                text = "" if replaced.whole else replaced.cut_from(text, len(note.files) == 1)
            return self._without_hits(self._anywhere.cut_from(text, False)) if quotes_any else text

        texts = ((piece, still_true(piece.text, piece.subject)) for piece in note.pieces)
        note.pieces = tuple([Piece(piece.position, text, piece.subject) for piece, text in texts if text])
        if note.told and not note.is_check:
            note.told = still_true(note.told)

    def _without_fields(self, text: str, subject: str) -> str:
        """Drops the fields that a newer record has."""
        labels, lines = self._labels[subject], text.split("\n")
        stale = {at for at, line in enumerate(lines) if line.partition(": ")[0] in labels}
        is_part = lines[0].endswith(":") and lines[0][:-1].rpartition(", ")[2] in labels
        if is_part or len(stale) == len(lines):
            return ""
        return _without(lines, {at for at in stale if not subject.endswith(lines[at])})

    def _without_hits(self, text: str) -> str:
        """Drops a search's hits in files that have changed."""
        lines, gone = text.split("\n"), set()
        for at, line in enumerate(lines):
            file, _, hit = line.partition(":")
            for name, replaced in self._files.get(file.rpartition("/")[2], {}).items() if hit else ():
                if same_file(name, file.removeprefix("./")) and (
                    replaced.whole or any(part in hit for part in replaced.fragments)
                ):
                    gone.add(at)
        return _without(lines, gone) if gone else text
