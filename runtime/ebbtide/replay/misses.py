"""Six measures of what a request no longer shows. Each is a proxy, and none says whether a task succeeds.

They judge only the text of a request, and share no rule with the compactor.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from ebbtide_actors.model.message import Message

from .names import Names, names_used, unseen
from .prompt import Block

MEASURES = ("person", "replies", "plan", "lines", "context", "names")

_INJECTED = re.compile(r"<[\w-]+[ >]|# \S+\.md instructions|\[Request interrupted|Base directory|Caveat:")
_SENTENCE_END = re.compile(r"(?<=[.!?。！？])\s+|\n")
_LINE_PREFIX = re.compile(r"^(?:\s*\d+[\t→]|(?:\S+[:-])?\d+[:-]|[+-])")
_WORD = re.compile(r"\w(?:[\w.-]*\w)?", re.ASCII)
_CLOSED = ("completed", "done", "cancelled")
_SHORTEST_LINE, _AROUND = 25, 200


class Share(Struct):
    missed: int = 0
    of: int = 0


class Misses:
    """Give it each message with `add`, and each request with `judge` before the messages of its reply."""

    def __init__(self, head: Sequence[Block]) -> None:
        self.shares = {measure: Share() for measure in MEASURES}
        self._typed: dict[str, None] = {}
        self._replies: deque[list[str]] = deque(maxlen=3)
        self._last_reply: list[str] = []  # its sentences, for as long as it may have ended a turn
        self._open_items: list[str] = []
        self._lines: set[str] = set()
        self._holders: defaultdict[str, list[Block]] = defaultdict(list)  # of each name
        self._originals: set[int] = set()
        self._found: dict[str, int] = {}  # the block in which each text was last found
        self._absent: defaultdict[str, set[int]] = defaultdict(set)
        self._note(head)

    def add(self, message: Message, blocks: Sequence[Block]) -> None:
        self._note(blocks)
        if message.calls:
            self._last_reply = []
            for call in message.calls:
                if (items := _open_items(call.parsed_arguments())) is not None:
                    self._open_items = items
        elif message.role == "assistant" and message.text:
            self._last_reply = [s.strip() for s in _SENTENCE_END.split(message.text) if len(s.strip()) >= 20]
        elif message.role == "user" and message.text:
            self._typed |= dict.fromkeys(_typed_in(message))
            if self._last_reply:
                self._replies.append(self._last_reply)
                self._last_reply = []

    def judge(self, request: Sequence[Block], reply: Sequence[Message]) -> Names:
        """Returns the names that the reply's calls need and the request lacks."""
        shown = {block.identity: block for block in request}

        def lacks(text: str) -> bool:
            return not self._shows(shown, text)

        self._count("person", map(lacks, self._typed))
        self._count("replies", (lacks(sentence) for reply in self._replies for sentence in reply))
        self._count("plan", [any(map(lacks, self._open_items))] if self._open_items else [])
        for call in (call for message in reply for call in message.calls):
            if repeated := set(_lines_in(call.plain_arguments())) & self._lines:
                self._count("lines", [2 * sum(map(lacks, repeated)) > len(repeated)])
        missing: Names = frozenset()
        for needed in self.needs(reply):
            absent = unseen(needed, [block.names for block in request])
            self._count("names", [bool(absent)])
            self._count("context", [bool(absent) or not all(self._in_context(n, request) for n in needed)])
            missing |= absent
        return missing

    def needs(self, reply: Sequence[Message]) -> list[Names]:
        """For each call that uses names from earlier, those names."""
        used = (frozenset(name for name in names if name in self._holders) for names in names_used(reply))
        return list(filter(None, used))

    def _note(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            self._originals.add(block.identity)
            self._lines.update(_lines_in(block.text))
            for name in block.names:
                self._holders[name].append(block)

    def _count(self, measure: str, misses: Iterable[bool]) -> None:
        share = self.shares[measure]
        for missed in misses:
            share.missed, share.of = share.missed + missed, share.of + 1

    def _shows(self, shown: dict[int, Block], text: str) -> bool:
        if self._found.get(text) in shown:
            return True
        absent = self._absent[text]
        for identity in shown.keys() - absent:
            if text in shown[identity].text:
                self._found[text] = identity
                return True
            absent.add(identity)
        return False

    def _in_context(self, name: str, request: Sequence[Block]) -> bool:
        holders = [block for block in request if name in block.names]
        if any(block.identity in self._originals for block in holders):
            return True
        runs = {run for block in holders for run in _runs(name, block.text)}
        return any(not runs.isdisjoint(_runs(name, block.text)) for block in reversed(self._holders[name]))


def _typed_in(message: Message) -> Iterator[str]:
    content = message.wire.get("content", message.wire.get("parts"))
    for text in [content] if isinstance(content, str) else (part.get("text") for part in content or ()):
        if isinstance(text, str) and 12 <= len(text := text.strip()) <= 2_000 and not _INJECTED.match(text):
            yield text


def _open_items(arguments: Any) -> list[str] | None:
    """None unless the call sets a list of items that each have a status."""
    for value in arguments.values() if isinstance(arguments, dict) else ():
        if isinstance(value, list) and value and all(isinstance(i, dict) and "status" in i for i in value):
            texts = (
                [t for key, t in i.items() if key not in ("status", "id")]
                for i in value
                if i["status"] not in _CLOSED
            )
            return [str(text[0]) for text in texts if text]
    return None


def _lines_in(text: str) -> Iterator[str]:
    lines = (_LINE_PREFIX.sub("", line).strip() for line in text.split("\n") if len(line) >= _SHORTEST_LINE)
    return (line for line in lines if len(line) >= _SHORTEST_LINE)


def _runs(name: str, text: str) -> Iterator[tuple[str, ...]]:
    """Each run of three words that holds the name."""
    for match in re.finditer(re.escape(name), text):
        words = _WORD.findall(text, max(0, match.start() - _AROUND), match.end() + _AROUND)
        for at in (at for at, word in enumerate(words) if word == name):
            yield from (
                tuple(words[start : start + 3])
                for start in range(max(0, at - 2), min(at + 1, len(words) - 2))
            )
