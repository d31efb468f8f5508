"""Answers the recall tools. Bad arguments get an error that the model can act on, never an exception."""

import re
from typing import Any

import msgspec

from ebbtide_actors.budget.rules import result_cap
from ebbtide_actors.model.errors import Error, StoreError, UnknownHandle
from ebbtide_actors.model.message import Entry, Json
from ebbtide_actors.model.tags import quote

from ..formats.fields import as_json
from ..formats.normalize import plain
from .log_reader import LogReader
from .tools import HITS_HEADING, READ_MESSAGES, READ_RESULT, RECALL_NAMES, SEARCH

_LARGEST_PAGE = 6_000  # tokens
_MOST_MESSAGES, _MOST_HITS = 50, 20
_PATH_STEP = re.compile(r"""\[\s*(?:(-?\d{1,9})|(\*)|"([^"]*)"|'([^']*)')\s*\]|\.?([^.\[\]]+)""")


class _Refusal(Exception):
    pass


def answer(log: LogReader, name: str, arguments: Any, calls: int = 1) -> tuple[str, bool]:
    """The answer, and whether it is an error. `calls` of one reply share the room. Blocks."""
    try:
        if name not in RECALL_NAMES:
            raise _Refusal(f"there is no such recall tool; use one of {', '.join(sorted(RECALL_NAMES))}")
        given = _arguments(arguments)
        text = {READ_RESULT: _result, READ_MESSAGES: _messages, SEARCH: _hits}[name](log, given)
        return _page(log, text, _integer(given, "offset", 0), calls), False
    except StoreError:
        raise
    except (_Refusal, Error) as refusal:
        return f"Error: {refusal}", True


def _arguments(arguments: Any) -> Json:
    arguments = plain(arguments, "arguments")
    try:
        if isinstance(arguments, str):
            return msgspec.json.decode(arguments, type=dict)
        return msgspec.convert(arguments, dict)
    except (msgspec.MsgspecError, RecursionError):
        raise _Refusal("the arguments must be a JSON object") from None


def _integer(given: Json, key: str, default: int | None) -> int:
    try:
        value = msgspec.convert(default if given.get(key) is None else given[key], int, strict=False)
    except msgspec.ValidationError:
        value = -1
    if value < 0:
        raise _Refusal(f"{key} must be a whole number, 0 or more")
    return value


def _string(given: Json, key: str, required: bool = False) -> str:
    value = given.get(key)
    if not isinstance(value, str | None) or (required and not value):
        raise _Refusal(f"{key} must be a non-empty string")
    return value or ""


def _result(log: LogReader, given: Json) -> str:
    try:
        text = log.read(_string(given, "handle", required=True).strip())
    except UnknownHandle as error:
        raise _Refusal(f"{error}. Copy the handle exactly, or find it with {SEARCH}") from None
    if path := _string(given, "path"):
        text = _at_path(text, path)
    if wanted := _string(given, "filter"):
        pattern = re.compile(f"{re.escape(wanted)}.{{0,300}}", re.IGNORECASE)
        lines = enumerate(text.split("\n"), 1)
        found = (f"{number}: {_around(line, pattern)}" for number, line in lines if pattern.search(line))
        text = "\n".join(found) or "No line holds that text."
    return text


def _around(line: str, pattern: re.Pattern[str]) -> str:
    """A long line is cut down to its matches."""
    if len(line) <= 1_000:
        return line
    matches = pattern.finditer(line)
    return " […] ".join(line[max(0, match.start() - 200) : match.end()] for match in matches)


def _at_path(text: str, path: str) -> str:
    try:
        values, several = [msgspec.json.decode(text)], False
    except (msgspec.DecodeError, RecursionError):
        raise _Refusal("this result is not JSON; use filter or offset instead of path") from None
    for match in _PATH_STEP.finditer(path.strip().removeprefix("$")):
        key, parents = match[match.lastindex or 0], values
        several |= key == "*"
        values = [child for parent in parents for child in _children(parent, key)]
        if not values:
            parent = parents[0]
            has = f"the keys {as_json(list(parent)[:30])[:600]}" if isinstance(parent, dict) else "no keys"
            has = f"{len(parent)} items" if isinstance(parent, list) else has
            raise _Refusal(f"path finds nothing at {key[:80]!r}; the value there has {has}")
    found = values if several else values[0]
    return found if isinstance(found, str) else as_json(found)


def _children(parent: Any, key: str) -> list[Any]:
    if isinstance(parent, dict):
        return list(parent.values()) if key == "*" else [parent[key]] if key in parent else []
    if isinstance(parent, list) and key == "*":
        return parent
    is_index = isinstance(parent, list) and re.fullmatch(r"-?\d{1,9}", key)
    return [parent[int(key)]] if is_index and -len(parent) <= int(key) < len(parent) else []


def _messages(log: LogReader, given: Json) -> str:
    first, length = _integer(given, "id", None), log.snapshot.length
    if first >= length:
        raise _Refusal(f"id must be between 0 and {length - 1}")
    count = min(max(1, _integer(given, "count", 1)), _MOST_MESSAGES)
    return "\n".join(map(_transcribed, log.entries(first, first + count)))


def _transcribed(entry: Entry) -> str:
    message = entry.message
    parts = [
        quote("tool-result", result.text, id=entry.index, handle=entry.handle(slot))
        for slot, result in enumerate(message.results)
    ]
    if message.rest is not None:
        attached = f"\n[{len(message.media)} attachment(s)]" if message.media else ""
        parts.append(quote(message.role, message.own_text() + attached, id=entry.index))
    return "\n".join(parts)


def _hits(log: LogReader, given: Json) -> str:
    lines = []
    for hit in log.search(
        _string(given, "query", required=True), min(_integer(given, "limit", 10) or 10, _MOST_HITS)
    ):
        for entry in log.entries(hit.index, hit.index + 1):
            handles = " ".join(entry.handle(slot) for slot in range(len(entry.message.results))[:20])
            if handles:
                lines.append(quote("tool-result", hit.snippet, id=hit.index, handle=handles))
            else:
                lines.append(quote(entry.message.role, hit.snippet, id=hit.index))
    return "\n".join((HITS_HEADING, *lines)) if lines else "Nothing found. Try other or fewer words."


def _page(log: LogReader, text: str, offset: int, calls: int) -> str:
    """Small enough that it never becomes a preview itself."""
    setup = log.setup
    if offset and offset >= len(text):
        raise _Refusal(f"offset must be under {len(text)}, the length of the text")
    tokens = max(30, min(result_cap(log.snapshot, setup) // calls - 60, _LARGEST_PAGE))
    size = max(1, min(tokens * 5, (setup.policy.max_output_size - 120) // (1 if text.isascii() else 4)))
    while (counted := setup.count(page := text[offset : offset + size])) > tokens and size > 1:
        size = max(1, int(len(page) * tokens / counted * 0.97))
    end = offset + len(page)
    if end < len(text):
        return (
            f"{page}\n[Characters {offset} to {end} of {len(text)}. For more, call again with offset={end}]"
        )
    return page or "(empty)"
