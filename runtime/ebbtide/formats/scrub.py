"""Replaces a text in JSON of any format, and leaves alone what makes a message valid."""

import base64
import json
import re
from typing import Any

from .fields import as_json

_MARKS = ("[redacted]", "***")
_HANDLE = re.compile(r"trh_[0-9a-f]{8,14}")
# A protocol's own strings. The media's bytes are among them, unless they are text.
_STRUCTURAL = re.compile(
    r"role|type|status|name|namespace|toolset_name|tool_name|id|\w+_id|detail|format|phase|execution|outcome"
    r"|media_type|mime_?type|data|result|(?:thought_?)?signature|encrypted_\w+|fingerprint|language",
    re.IGNORECASE,
)
_FREE = ("input", "args", "response", "arguments", "metadata")  # under these, every key and value is content
_TEXT_TYPE = re.compile(r"text/|application/(?:json|xml|yaml)")
_TEXT_URL = re.compile(rf"data:(?:{_TEXT_TYPE.pattern})[^,]*;base64,")


def _spellings(text: str) -> set[str]:
    """As it may stand in JSON that is itself a string."""
    escaped = {json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    return {text, *escaped, *(spelling.replace("/", "\\/") for spelling in escaped)}


class Scrubber:
    def __init__(self, text: str) -> None:
        spellings = {twice for once in _spellings(text) for twice in _spellings(once)}
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._mark = next(mark for mark in _MARKS if text not in mark)
        self.handles: dict[str, str] = {}  # a handle holds a checksum of its text, so it changes too

    def text(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, self._mark)
        return _HANDLE.sub(lambda old: self.handles.get(old[0], old[0]), text) if self.handles else text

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
        """A message, or any part of one."""
        if isinstance(value, dict):
            return {key: self._field(value, key) for key in value}
        if isinstance(value, list):
            return [self.message(item) for item in value]
        if not isinstance(value, str):
            return value
        if url := _TEXT_URL.match(value):
            return url[0] + self._base64(value[url.end() :])
        return value if value.startswith("data:") and ";base64," in value[:100] else self.text(value)

    def _field(self, holder: dict[str, Any], key: str) -> Any:
        value = holder[key]
        if key in _FREE:
            return self.arguments(value) if isinstance(value, str) else self.data(value)
        if not isinstance(value, str) or not _STRUCTURAL.fullmatch(key):
            return self.message(value)
        if key == "name" and holder.get("role") in (
            "user",
            "assistant",
        ):  # a speaker's, which has no brackets
            return value if self.text(value) == value else "redacted"
        mime = next((holder[name] for name in ("media_type", "mimeType", "mime_type") if name in holder), "")
        if key == "data" and _TEXT_TYPE.match(str(mime)):
            return self.text(value) if holder.get("type") == "text" else self._base64(value)
        return value

    def _base64(self, encoded: str) -> str:
        try:
            text = base64.urlsafe_b64decode(encoded + "==").decode(errors="surrogateescape")
        except ValueError:
            return self.text(encoded)
        scrubbed = self.text(text)
        return (
            encoded
            if scrubbed == text
            else base64.b64encode(scrubbed.encode(errors="surrogateescape")).decode()
        )
