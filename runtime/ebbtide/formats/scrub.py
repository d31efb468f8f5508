"""Replaces a text in JSON of any format, and leaves alone what makes a message valid."""

import base64
import json
import re
from collections.abc import Iterator
from copy import copy
from typing import Any

from .fields import as_json

_MARKS = ("[redacted]", "***")
_HANDLE = re.compile(r"trh_[0-9a-f]{8,14}")
_PIECE = 8  # characters; fewer tell little, and stand in other words too
_STRUCTURAL = re.compile(
    r"role|type|status|name|namespace|toolset_name|tool_name|detail|format|phase|execution|outcome|language"
    r"|id|(?:call|tool_call|tool_use|tool|file|container|approval_request)_id|media_type|mime_?[tT]ype"
    r"|result|(?:thought_?)?[sS]ignature|encrypted_\w+|fingerprint"
)
# Under these, every key and value is content.
_FREE = ("input", "args", "response", "arguments", "metadata", "env", "attributes")
_BASE64 = re.compile(r"(data:[^,\s]*;base64,)?([\w+/\-\r\n]*=*)", re.ASCII)
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}


def _spellings(character: str) -> str:
    """A pattern for it, also as any encoder writes it in JSON, and in JSON that is itself a string."""
    if character.isascii() and character.isalnum():
        return character
    units = re.findall("....", character.encode("utf-16-be").hex())
    forms = [re.escape(character), "".join(rf"\\{{1,4}}u(?i:{unit})" for unit in units)]
    if character in '"/\\' or character in _ESCAPES:
        forms.insert(0, r"\\{1,7}" + _ESCAPES.get(character, re.escape(character)))
    return f"(?:{'|'.join(forms)})"


def _said(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("text"), str):
        yield value["text"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _said(item)


class Scrubber:
    def __init__(self, text: str) -> None:
        self._pattern = re.compile("".join(map(_spellings, text)))
        self._pieces = {text[at : at + _PIECE] for at in range(len(text) - _PIECE + 1)}
        self._mark = next(mark for mark in _MARKS if text not in mark)
        self._takes_pieces = False
        self.handles: dict[str, str] = {}  # a handle holds a checksum of its text, so it changes too

    def text(self, text: str) -> str:
        text = self._pattern.sub(self._mark, text)
        text = self._without_pieces(text) if self._takes_pieces else text
        return _HANDLE.sub(lambda old: self.handles.get(old[0], old[0]), text) if self.handles else text

    def thorough(self) -> "Scrubber":
        """For what was made from the original, and may have cut the text anywhere: its pieces go too."""
        other = copy(self)
        other._takes_pieces = True
        return other

    def _without_pieces(self, text: str) -> str:
        kept, end = list[str](), 0
        for at in range(len(text) - _PIECE + 1):
            if text[at : at + _PIECE] in self._pieces:
                kept += [text[end:at], self._mark] if at > end or not kept else []
                end = at + _PIECE
        return "".join((*kept, text[end:]))

    def data(self, value: Any) -> Any:
        """Any JSON, keys and numbers too."""
        if isinstance(value, dict):
            return {self.text(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if isinstance(value, bool) or value is None:
            return value
        return value if (scrubbed := self.text(str(value))) == str(value) else scrubbed

    def arguments(self, text: str) -> str:
        """JSON text stays JSON."""
        if (scrubbed := self.text(text)) == text:
            return text
        try:
            return as_json(self.data(json.loads(text)))
        except (ValueError, RecursionError):
            return scrubbed

    def message(self, value: Any) -> Any:
        """Or a tool, a system prompt or options. A stream may have split the text between two blocks."""
        scrubbed = self._part(value)
        is_split = len(texts := list(_said(scrubbed))) > 1 and self._pattern.search("".join(texts))
        return self.thorough()._part(scrubbed) if is_split else scrubbed

    def _part(self, value: Any) -> Any:
        if isinstance(value, dict):
            scrubbed = {key: self._field(value, key) for key in value}
            return scrubbed | {"logprobs": []} if value.get("logprobs") and scrubbed != value else scrubbed
        if isinstance(value, list):
            return [self._part(item) for item in value]
        if not isinstance(value, str):
            return value
        return self._file(value) if value.startswith("data:") else self.text(value)

    def _field(self, holder: dict[str, Any], key: str) -> Any:
        value = holder[key]
        if key in _FREE:
            return self.arguments(value) if isinstance(value, str) else self.data(value)
        if isinstance(value, str) and key in ("data", "file_data"):
            is_sealed = "thinking" in str(holder.get("type")) or "reasoning" in str(holder.get("type"))
            return (
                value
                if is_sealed
                else self.text(value)
                if holder.get("type") == "text"
                else self._file(value)
            )
        if not isinstance(value, str) or not _STRUCTURAL.fullmatch(key):
            return self._part(value)
        is_speaker = key == "name" and holder.get("role") in ("user", "assistant")  # which takes no brackets
        return "redacted" if is_speaker and self.text(value) != value else value

    def _file(self, given: str) -> str:
        """Base64 that holds text is redacted, whatever type it claims. Other bytes stay."""
        if not (parts := _BASE64.fullmatch(given)):
            return self.text(given)
        try:
            text = base64.urlsafe_b64decode(parts[2] + "==").decode()
        except ValueError:
            return given
        scrubbed = self.text(text)
        is_same = scrubbed == text or text.startswith("%PDF")
        return given if is_same else (parts[1] or "") + base64.b64encode(scrubbed.encode()).decode()
