"""Cuts a tool's text into pieces that make sense alone, and finds its telling part."""

import re
from bisect import bisect
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec

from ...model.tags import GAP, clip
from .digest import Piece

_LINES, _CHARACTERS, _RECORD = 8, 500, 900  # the most in a piece
_MOST = 120_000  # characters read of one text; search finds the rest
_DEEPEST = 12
_LINE_NUMBER = re.compile(r"^ *\d+(?:\t|→|: |\| ?|$)", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_ENVELOPE = re.compile(r"(?:[^\n]+\n){1,7}?Output:(?:\n|$)")
_STATUS = re.compile(r"^(?!Command:).*(?:exit|running|timed out).*\n", re.MULTILINE | re.IGNORECASE)
_OPENS_A_VERDICT = re.compile(  # after a quotation mark, such words are more likely source code
    r"\S+:\d+:\d+: |\W*+(?:FAIL|ERROR|Traceback|panic:|fatal:|(?:\w++\.)*\w*(?:Error|Exception):)"
    r'|[^"/#]{0,40}\b(?:failed|not found|Could not find|No such file)\b'
    r"|ok\s|PASS\b|OK\b|Ran \d+ tests"
)
_ERRORS = re.compile(r'[^"]{0,200}\b(?:error[:\[]|[1-9]\d* (?:fail|errors?\b))')
_OUTCOME = re.compile(
    r"(?:[Ee]xit(?:ed with)?[ _](?:code|status)|returncode)\W{1,3}[1-9]|\berror TS\d|\b\d+ (?:tests? )?pass"
)
# Plain words, which are quick to look for.
_HINT = re.compile(
    "xit|returncode|ail|rror|ERROR|FAIL|Exception|Traceback|panic|fatal|found|find|No such"
    "|pass|PASS|ok|OK|Ran |:[0-9]"
)
_ID = re.compile(r"(?:(.*)[_-])?(?:id|ID|uuid)|(.*)Id")
_OWNERS = ("user", "customer", "account", "owner", "tenant", "org", "session", "parent", "request", "project")
_UNIQUE = 6  # characters, from which two tables seldom share an id


def cut(text: str, tool: str = "") -> list[Piece]:
    """Without what wraps or numbers the text. JSON goes by record, so that values stay with their labels."""
    parts: Iterator[tuple[str, str]] | None = None
    if text.lstrip()[:1] in ("{", "[") and len(text) <= _MOST:
        try:
            parts = _records(msgspec.json.decode(text), tool.lower(), "", "", 0)
        except (msgspec.DecodeError, RecursionError):
            parts = None
    parts = parts or (("", part) for part in _chunks(_bare(clip(text, _MOST))))
    return [Piece(position, part, subject) for position, (subject, part) in enumerate(parts)]


def cut_lines(text: str) -> list[Piece]:
    """For text that must stay as it was written."""
    return [Piece(position, part) for position, part in enumerate(_chunks(clip(text, _MOST)))]


def _unwrapped(text: str) -> tuple[str, str]:
    """Of a header before a command's output, only the lines that say how the command stands."""
    envelope = _ENVELOPE.match(text, 0, 4_000)
    return ("".join(_STATUS.findall(envelope[0])), text[envelope.end() :]) if envelope else ("", text)


def unfinished(text: str) -> str:
    """The line which says that a command is still running, and under what id."""
    status = _unwrapped(text)[0].strip()
    return status if "running" in status else ""


def _bare(text: str) -> str:
    status, text = _unwrapped(text)
    first = text[:2_000].split("\n")[:8]
    if sum(bool(_LINE_NUMBER.match(line)) for line in first) > max(1, len(first) * 0.7) or text[:2] == "1\t":
        text = _LINE_NUMBER.sub("", text)
    return status + _COLOUR.sub("", text).replace("\r\n", "\n")


def _chunks(text: str) -> Iterator[str]:
    lines = text.strip("\n").split("\n") if text.strip() else []
    ends, at = list(accumulate(map(len, lines))), 0
    while at < len(lines):
        line, start = lines[at], 0
        while len(line) - start > _RECORD:
            end = line.rfind(" ", start + _CHARACTERS // 2, start + _CHARACTERS) + 1 or start + _CHARACTERS
            yield line[start:end] + GAP
            start = end
        lines[at] = line = line[start:]
        stop = bisect(ends, ends[at] - len(line) + _CHARACTERS, at + 1, min(at + _LINES, len(lines)))
        yield "\n".join(lines[at:stop])
        at = stop


def _identity(record: dict[str, Any], tool: str, label: str) -> tuple[str, str]:
    """A record's line with its own id, as against its owner's, and a subject that no other record has."""
    ids = {
        key: (found[1] or found[2] or "").lower()
        for key, value in record.items()
        if isinstance(value, str | int) and len(str(value)) < 80 and (found := _ID.fullmatch(key))
    }
    own = [key for key, noun in ids.items() if tool.rstrip("s").endswith(noun) or f"{noun}_details" in tool]
    own += [key for key, noun in ids.items() if noun not in _OWNERS]
    if not own:
        return next((f"{key}: {record[key]}" for key in ids), ""), ""
    line = f"{own[0]}: {record[own[0]]}"
    table = (label.rpartition(" ")[2] or tool.rpartition("_")[2]).rstrip("s")
    return line, line if ids[own[0]] or len(str(record[own[0]])) >= _UNIQUE else f"{table} {line}"


def _records(value: Any, tool: str, label: str, subject: str, depth: int) -> Iterator[tuple[str, str]]:
    """Each record with its subject. `label` says where in the whole it stands."""
    heading = f"{label}:\n" if label else ""
    if isinstance(value, dict) and value and depth < _DEEPEST:
        own, identity = _identity(value, tool, label)
        subject = identity or subject
        lines = {key: f"{key}: {_inline(item, depth)}" for key, item in value.items()}
        is_large = sum(map(len, lines.values())) > _RECORD
        apart = [key for key, line in lines.items() if is_large and len(line) > _CHARACTERS // 3]
        rest = "\n".join(line for key, line in lines.items() if key not in apart)
        for number, part in enumerate(_chunks(rest) if len(rest) > _RECORD else filter(None, [rest])):
            yield subject, heading + (f"{own}\n" if number and own else "") + part
        for key in apart:
            yield from _records(
                value[key], tool, ", ".join(filter(None, (label, own, key))), subject, depth + 1
            )
    elif isinstance(value, list) and depth < _DEEPEST and any(isinstance(item, dict) for item in value):
        for item in value:
            yield from _records(item, tool, label, subject, depth + 1)
    else:
        yield from ((subject, heading + part) for part in _chunks(_inline(value, depth)))


def _inline(value: Any, depth: int) -> str:
    if isinstance(value, dict) and depth < _DEEPEST:
        return "{" + ", ".join(f"{key}: {_inline(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and depth < _DEEPEST:
        return "[" + ", ".join(_inline(item, depth + 1) for item in value) + "]"
    return value if isinstance(value, str) and value else msgspec.json.encode(value).decode()


def verdict(text: str) -> list[str]:
    """The lines that tell of a failure or of a test run. They stand near the start or the end."""
    lines = (line.strip()[:240] for line in filter(_HINT.search, clip(text, 6_000).split("\n")))
    return list(filter(_is_verdict, dict.fromkeys(lines)))


def _is_verdict(line: str) -> bool:
    """The last two patterns are slow, so each is tried only on a line that has one of its words."""
    return bool(
        _OPENS_A_VERDICT.match(line)
        or (("error" in line or " fail" in line) and _ERRORS.match(line))
        or (
            ("xit" in line or "returncode" in line or "r TS" in line or " pass" in line)
            and _OUTCOME.search(line)
        )
    )
