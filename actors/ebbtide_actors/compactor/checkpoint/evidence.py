"""What `Conversation.evidence` lists: snippets of the latest reads, word for word as they were read."""

import hashlib
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from ...model.message import Call
from ...model.policy import Policy
from ...model.tags import clip
from ...model.view import Step
from .names import entry_names

ENTRIES, SNIPPETS, SNIPPET_CHARACTERS = 12, 4, 1_200
_SCANNED = 40  # snippets considered in one result


class Evidence(Struct, frozen=True):
    """Snippets of one result: its `source` call, and its `handle` and `index` in the log."""

    key: str  # the same for the same tool and arguments
    source: str
    handle: str
    index: int
    snippets: tuple[str, ...]


def call_key(call: Call) -> str:
    canonical = msgspec.json.encode([call.name, call.parsed_arguments()], order="sorted")
    return hashlib.sha256(canonical).hexdigest()[:12]


def describe(call: Call, characters: int) -> str:
    return f"{call.name}({clip(' '.join(call.plain_arguments()[:4_000].split()), characters)})"


def collect(known: Sequence[Evidence], steps: Sequence[Step], policy: Policy) -> list[Evidence]:
    """The latest reads, newest first."""
    found: dict[str, Evidence] = {}
    used_since: set[str] = set()
    for step in reversed(steps):
        if len(found) >= ENTRIES:
            break
        for answer in reversed(step.answers if step.kind == "reply" else ()):
            call, result = step.calls[answer.call], answer.result
            readable = (
                result and result.text.strip() and not result.is_error and policy.is_read_tool(call.name)
            )
            if answer.entry and result and readable and (key := call_key(call)) not in found:
                used = used_since.intersection(entry_names(answer.entry)[1])
                handle, snippets = answer.entry.handle(answer.slot), _snippets(result.text, used)
                found[key] = Evidence(key, describe(call, 160), handle, answer.entry.index, snippets)
        for entry in step.entries:
            used_since.update(entry_names(entry)[0])
    return [*found.values(), *(item for item in known if item.key not in found)][:ENTRIES]


def _snippets(text: str, used: set[str]) -> tuple[str, ...]:
    """Pieces cut at line ends, those first whose names the agent went on to use."""
    pieces: list[str] = []
    start = 0
    while start < len(text) and len(pieces) < _SCANNED:
        end = start + SNIPPET_CHARACTERS
        if end < len(text):
            end = text.rfind("\n", start + SNIPPET_CHARACTERS // 2, end) + 1 or end
        pieces.append(text[start:end].strip("\n"))
        start = end
    pieces.sort(key=lambda piece: -sum(map(piece.__contains__, used)))
    return tuple(filter(str.strip, pieces))[:SNIPPETS]
