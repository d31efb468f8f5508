"""Chat Completions chunks."""

from typing import Any

from ebbtide_actors.message import Json
from ebbtide_actors.usage import Report

from ..intake import plain
from .base import Accumulator
from .reading import fields, inclusive_report

# Some providers repeat these in every chunk; they name things and are never pieces.
_LABELS = frozenset(("role", "type", "id", "index", "format", "channel"))
_TEXTS = frozenset(("content", "reasoning_content", "reasoning", "refusal"))


def _all_fields(item: Any) -> Json:
    if isinstance(item, dict):
        return item
    extra = item.__pydantic_extra__
    return item.__dict__ | extra if extra else item.__dict__  # type: ignore[no-any-return]


def _merge(whole: Json, delta: Json) -> None:
    for key, piece in delta.items():
        known = whole.get(key)
        if isinstance(piece, list):
            whole[key] = known = known if isinstance(known, list) else []
            for item in piece:
                _merge_item(known, item)
        elif known is None or (key in _LABELS and piece):
            whole[key] = piece
        elif isinstance(known, str) and isinstance(piece, str):
            whole[key] = known if key == "name" and piece == known else known + piece
        elif isinstance(known, dict) and isinstance(piece, dict):
            _merge(known, piece)


def _merge_item(items: list[Any], item: Any) -> None:
    def continued(known: Any) -> bool:
        # Some providers give every call index 0; another id or type is another item.
        differs = any(item.get(key) and known.get(key) and item[key] != known[key] for key in ("id", "type"))
        return bool(known.get("index") == item["index"] and not differs)

    indexed = isinstance(item, dict) and item.get("index") is not None
    if indexed and (
        known := next((k for k in reversed(items) if isinstance(k, dict) and continued(k)), None)
    ):
        _merge(known, item)
    else:
        items.append(item)


class ChatAccumulator(Accumulator):
    def __init__(self) -> None:
        self._message: Json = {"role": "assistant"}
        self._pieces: dict[str, list[str]] = {}
        self._arguments: dict[int, list[str]] = {}  # by position in the message's calls
        self._finish: str | None = None
        self._usage: Any = None

    def feed(self, event: Any) -> None:
        chunk = _all_fields(event)
        if chunk.get("usage"):
            self._usage = plain(chunk["usage"], "event")
        if chunk.get("error"):
            self.error = plain({"error": chunk["error"]}, "event")
        for choice in chunk.get("choices") or ():
            choice = fields(choice)
            if choice.get("index"):
                continue
            self._finish = choice.get("finish_reason") or self._finish
            for key, piece in _all_fields(choice.get("delta") or {}).items():
                if piece is None:
                    continue
                if key in _TEXTS and type(piece) is str:
                    self._pieces.setdefault(key, []).append(piece)
                elif key == "tool_calls":
                    for call in piece:
                        self._feed_call(call)
                elif key != "role":
                    _merge(self._message, {key: plain(piece, "event")})

    def _feed_call(self, call: Any) -> None:
        found, calls = fields(call), self._message.setdefault("tool_calls", [])
        function = fields(found.get("function") or {})
        goes_on = (
            calls
            and found.get("index") == calls[-1].get("index")
            and not (found.get("id") or function.get("name"))
        )
        if goes_on and function.get("arguments") is not None:
            self._arguments.setdefault(len(calls) - 1, []).append(function["arguments"])
        else:
            self._flush_arguments()
            _merge_item(calls, plain(call, "event"))

    def _flush_arguments(self) -> None:
        for position, pieces in self._arguments.items():
            _merge(self._message["tool_calls"][position], {"function": {"arguments": "".join(pieces)}})
        self._arguments.clear()

    def whole(self) -> Json | None:
        if self._finish is None:
            return None
        self._flush_arguments()
        message: Json = {"role": "assistant", "content": None} | self._message
        for key, pieces in self._pieces.items():
            text, blocks = "".join(pieces), message.get(key)
            message[key] = [*blocks, {"type": "text", "text": text}] if isinstance(blocks, list) else text
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
            call["type"] = call.get("type") or "function"
            if isinstance(function := call.get("function"), dict):
                function["arguments"] = function.get("arguments") or ""
        return {"choices": [{"message": message, "finish_reason": self._finish}], "usage": self._usage}

    def text(self) -> str:
        return "".join(self._pieces.get("content", ()))

    def usage(self) -> Report | None:
        return inclusive_report(self._usage, "prompt_tokens", "completion_tokens")
