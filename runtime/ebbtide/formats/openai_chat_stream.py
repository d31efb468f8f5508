"""Chat Completions chunks."""

from typing import Any

import msgspec

from ebbtide_actors.model.message import Json
from ebbtide_actors.model.usage import Report

from .base import Accumulator
from .fields import fields, inclusive_report
from .normalize import plain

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
    elif _is_thinking(item) and items and _is_thinking(items[-1]):
        items[-1]["thinking"] += item["thinking"]
    else:
        items.append(item)


def _is_thinking(part: Any) -> bool:
    """Mistral streams one thinking part as many, without an index."""
    return (
        isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), list)
    )


def _is_complete(call: Json) -> bool:
    try:
        return isinstance(msgspec.json.decode(call["function"]["arguments"]), dict)
    except (msgspec.DecodeError, LookupError, TypeError):
        return False


class ChatAccumulator(Accumulator):
    def __init__(self) -> None:
        self._message: Json = {"role": "assistant"}
        self._pieces: dict[str, list[str]] = {}
        self._arguments: dict[int, list[str]] = {}  # by position in the message's calls
        self._finish: str | None = None
        self._usage: Any = None
        self._timings: Any = None
        self._others: list[tuple[str, Any]] = []  # merged at the end, off the path of the tokens
        self._totalled = False

    def feed(self, event: Any) -> None:
        chunk = _all_fields(event)
        if "chunk" in chunk:  # the SDK's stream helper wraps each chunk, and adds events that repeat it
            chunk = _all_fields(chunk["chunk"])
        choices = chunk.get("choices")
        if usage := chunk.get("usage") or ("x_groq" in chunk and fields(chunk["x_groq"] or {}).get("usage")):
            self._usage, self._timings, self._totalled = usage, chunk.get("timings"), not choices
        if chunk.get("error"):
            self.error = plain({"error": chunk["error"]}, "event")
        for given in choices or ():
            choice = fields(given)
            if choice.get("index"):
                continue
            if finish := choice.get("finish_reason"):
                self._finish = finish
                self._usage = _all_fields(given).get("usage") or self._usage  # Kimi
                if finish == "error":
                    self.error = self.error or plain({"error": _all_fields(given).get("error")}, "event")
            for key, piece in _all_fields(choice.get("delta") or {}).items():
                if piece is None:
                    continue
                if key in _TEXTS and type(piece) is str:
                    self._pieces.setdefault(key, []).append(piece)
                elif key == "tool_calls":
                    for call in piece:
                        self._feed_call(call)
                elif key != "role":
                    self._others.append((key, piece))

    def _feed_call(self, call: Any) -> None:
        found, calls = fields(call), self._message.setdefault("tool_calls", [])
        function = fields(found.get("function") or {})
        is_new = found.get("id") or function.get("name")
        goes_on = calls and found.get("index") == calls[-1].get("index") and not is_new
        if goes_on and function.get("arguments") is not None:
            self._arguments.setdefault(len(calls) - 1, []).append(function["arguments"])
        else:
            self._flush_arguments()
            if not found.get("id") and function.get("name") and calls and _is_complete(calls[-1]):
                calls.append(plain(call, "event"))  # Gemini's calls come whole, with one index and no id
            else:
                _merge_item(calls, plain(call, "event"))

    def _flush_arguments(self) -> None:
        for position, pieces in self._arguments.items():
            _merge(self._message["tool_calls"][position], {"function": {"arguments": "".join(pieces)}})
        self._arguments.clear()

    def whole(self) -> Json | None:
        if self._finish is None and not self._totalled:  # the chunk with only usage is the last one
            return None
        self._flush_arguments()
        for key, piece in self._others:
            _merge(self._message, {key: plain(piece, "event")})
        self._others.clear()
        message: Json = {"role": "assistant", "content": None} | self._message
        for key, pieces in self._pieces.items():
            text, blocks = "".join(pieces), message.get(key)
            if not isinstance(blocks, list):
                message[key] = text
            elif text:
                message[key] = [*blocks, {"type": "text", "text": text}]
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
            call["type"] = call.get("type") or "function"
            if isinstance(function := call.get("function"), dict):
                function["arguments"] = function.get("arguments") or ""
        choice = {"message": message, "finish_reason": self._finish}
        return {"choices": [choice], "usage": self._usage, "timings": self._timings}

    def text(self) -> str:
        return "".join(self._pieces.get("content", ()))

    def usage(self) -> Report | None:
        return inclusive_report(plain(self._usage, "event"), "prompt_tokens", "completion_tokens")
