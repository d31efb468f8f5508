"""A request as the simulated provider sees it: a run of counted blocks, some of them marked for caching."""

import functools
from typing import Any

import msgspec
from msgspec import Struct, structs

from ebbtide_actors.model.message import Json, leaves
from ebbtide_actors.model.setup import Counter

from ..formats import FORMATS
from ..formats.base import MARKERS
from ..formats.normalize import Malformed
from .names import Names, names_in

SHORT_TTL, LONG_TTL = 300.0, 3600.0
_MEDIA_TOKENS = 1_500  # for each image or file, whatever its size
# Changing one of these voids the cached messages, but not the tools and the system prompt.
_SETTINGS = ("tool_choice", "thinking", "output_config", "reasoning", "reasoning_effort")


class Block(Struct, frozen=True, gc=False):
    identity: int  # equal for equal content, markers aside
    tokens: int = 0
    names: Names = frozenset()
    ttl: float | None = None  # of its marker
    text: str = ""


class Reader:
    """Counts each distinct piece of content once, however many requests repeat it."""

    def __init__(self, format: str, count: Counter, ratio: float = 1.0) -> None:
        self._format = FORMATS[format]
        self._count, self._ratio = count, ratio
        self._identities: dict[bytes, int] = {}
        self._messages: dict[bytes, list[Block]] = {}
        self._measure = functools.cache(self._measure_text)

    def tokens(self, text: str) -> int:
        return round(self._count(text) * self._ratio)

    def request(self, params: Json) -> list[Block]:
        config = params.get("config") or {}
        system = params.get("system") or params.get("instructions") or config.get("system_instruction")
        blocks = self.head(params.get("tools") or config.get("tools") or [], system)
        blocks.append(Block(self._identify([params.get(name) for name in _SETTINGS])))
        for message in params[self._format.messages_key]:
            blocks += self.message(message)
        if ttl := _ttl(params):
            blocks[-1] = structs.replace(blocks[-1], ttl=ttl)
        return blocks

    def head(self, tools: list[Json], system: Any) -> list[Block]:
        blocks = [self._block("tool", tool, msgspec.json.encode(_bare(tool)).decode()) for tool in tools]
        for part in _parts(system):
            text = part.get("text") if isinstance(part, dict) else None
            blocks.append(self._block("system", part, text or "\n".join(leaves(part))))
        return blocks

    def message(self, message: Json) -> list[Block]:
        key = msgspec.json.encode(message)
        if key not in self._messages:
            self._messages[key] = self._split(message)
        return self._messages[key]

    def _split(self, message: Json) -> list[Block]:
        if not self._format.marks_blocks:
            return [self._parsed("item", message, message)]
        role, parts = message["role"], _parts(message.get("content"))
        return [self._parsed(role, part, {"role": role, "content": [part]}) for part in parts]

    def _parsed(self, place: str, value: Json, wire: Json) -> Block:
        try:
            message = self._format.parse(wire)
        except Malformed:  # counting is the job here, not validation
            return self._block(place, value, "\n".join(leaves(value)))
        results = (result.text for result in message.results)
        text = "\n".join(filter(None, (message.reasoning, message.own_text(), *results)))
        tokens, names = self._measure(text)
        if message.calls:
            names = names_in(text := message.searchable_text())
        media = len(message.media) + sum(len(result.media) for result in message.results)
        return Block(
            self._identify([place, _bare(value)]), tokens + media * _MEDIA_TOKENS, names, _ttl(value), text
        )

    def _block(self, place: str, value: Any, text: str) -> Block:
        return Block(self._identify([place, _bare(value)]), *self._measure(text), _ttl(value), text)

    def _measure_text(self, text: str) -> tuple[int, Names]:
        return self.tokens(text), names_in(text)

    def _identify(self, value: Any) -> int:
        return self._identities.setdefault(msgspec.json.encode(value), len(self._identities))


def size(blocks: list[Block]) -> int:
    return sum(block.tokens for block in blocks)


def _parts(content: Any) -> list[Any]:
    if not content:
        return []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]


def _bare(value: Any) -> Any:
    """Without markers, and without the wrapping that a string needs in order to carry one."""
    if not isinstance(value, dict):
        return value
    bare = {key: value[key] for key in sorted(value) if key not in MARKERS}
    for key in ("content", "output"):
        if isinstance(bare.get(key), list):
            parts = [_bare(part) for part in bare[key]]
            is_text = len(parts) == 1 and isinstance(parts[0], dict) and parts[0].keys() == {"text", "type"}
            bare[key] = parts[0]["text"] if is_text else parts
    return bare


def _ttl(value: Any) -> float | None:
    if not isinstance(value, dict):
        return None
    if isinstance(marker := value.get("cache_control"), dict):
        return LONG_TTL if marker.get("ttl") == "1h" else SHORT_TTL
    inner = value.get("content")
    return max(filter(None, map(_ttl, inner)), default=None) if isinstance(inner, list) else None
