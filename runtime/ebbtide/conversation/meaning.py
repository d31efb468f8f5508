"""When two messages say the same, although a framework has stored and rebuilt one of them."""

import base64
import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from ebbtide_actors.model.message import Message

from ..formats.base import MARKERS, STAND_IN_SIGNATURE
from ..formats.fields import as_json
from ..recall.tools import RECALL_NAMES

_SEAL = re.compile(r'"(?:signature|thought_?[sS]ignature|encrypted_content)":"([^"]+)"')
_ONE_ALPHABET = str.maketrans("-_", "+/", "=")
# What frameworks sign a call with when they have lost its signature, as text and as Google's SDK encodes it.
_STAND_INS = {
    spelling.translate(_ONE_ALPHABET)
    for text in (STAND_IN_SIGNATURE, "context_engineering_is_the_way_to_go")
    for spelling in (text, base64.b64encode(text.encode()).decode())
}
_DISTINCTIVE = 80  # characters
_TEXT_BLOCKS = ({"type": "text"}, {"type": "input_text"}, {"type": "output_text"})


def canonical(value: Any) -> Any:
    """Without what a message may gain or lose unnoticed. Every word of it stays."""
    if isinstance(value, dict):
        return {
            key: canonical(item)
            for key, item in value.items()
            if item is not None
            and item != []
            and (key, item) != ("type", "message")
            and not _is_marker(key, item)
        }
    if not isinstance(value, list):
        return value
    items = [canonical(item) for item in value]
    lone = items[0] if len(items) == 1 and isinstance(items[0], dict) else {}
    is_text = "text" in lone and {key: item for key, item in lone.items() if key != "text"} in _TEXT_BLOCKS
    return lone["text"] if is_text else items


def _is_marker(key: str, item: Any) -> bool:
    return key in MARKERS and isinstance(item, dict) and item.keys() <= {"type", "ttl", "mode", "scope"}


class Gist(Struct):
    """What every echo of a reply keeps: its words, and its calls of the caller's tools."""

    words: str = ""
    calls: list[tuple[str, Any]] = []
    ids: list[str] = []  # none where the provider gave none
    thoughts: str = ""  # an echo may lack these two, but cannot have others
    seals: set[str] = set()

    def add(self, message: Message) -> None:
        if message.reasoning is not None:
            self.thoughts += "".join(message.reasoning.split())
            self.seals |= {
                seal.translate(_ONE_ALPHABET) for seal in _SEAL.findall(as_json(message.wire))
            } - _STAND_INS
        self.words += "".join(message.text.split())
        for call in message.calls:
            if call.name not in RECALL_NAMES:
                self.calls.append((call.name, call.parsed_arguments()))
                self.ids += [] if call.anonymous else [call.id]

    @classmethod
    def of(cls, messages: Iterable[Message]) -> "Gist":
        gist = cls()
        for message in messages:
            gist.add(message)
        return gist

    def is_echo_of(self, reply: "Gist", by_name: bool) -> bool:
        """`by_name` where results find their calls without ids, so that a caller may make some up."""
        same_ids = self.ids == reply.ids or (by_name and not reply.ids)
        same_reasoning = self.thoughts in reply.thoughts and self.seals <= reply.seals
        return same_ids and same_reasoning and self.words == reply.words and self.calls == reply.calls

    @property
    def is_distinctive(self) -> bool:
        """Whether only a caller that got this very reply could have sent it."""
        return bool(self.ids or self.seals) or len(self.words) + len(self.thoughts) >= _DISTINCTIVE

    def stems_from(self, reply: "Gist") -> bool:
        """Whether its caller has seen `reply`, whatever it has done to it."""
        if reply.calls:
            return self.ids == reply.ids if reply.ids else self.calls == reply.calls
        return bool(reply.words) and reply.words in self.words
