"""What Pydantic AI's `all_messages_json()` gives."""

from typing import Any

from ebbtide_actors.model.message import Json

from ...formats.fields import each, need, need_name
from . import blocks
from .base import AgentLog

_MEDIA = ("binary", "uploaded-file", "image-url", "audio-url", "video-url", "document-url")
_CONTENT_KINDS = (*_MEDIA, "text-content", "structured-content", "cache-point")


class PydanticAI(AgentLog):
    name = "Pydantic AI's messages"

    @staticmethod
    def recognises(record: Json) -> bool:
        return record.get("kind") in ("request", "response") and "parts" in record

    def take(self, record: Json) -> None:
        time = record.get("timestamp")
        if need(record, "kind", str) == "request":
            if record.get("instructions"):  # every request repeats them, and only the latest are sent
                self.system = need(record, "instructions", str)
            each(record, "parts", lambda part: self._take_request_part(part, part.get("timestamp") or time))
        else:
            reply: list[Json] = []
            each(record, "parts", lambda part: reply.extend(_reply_part(part)))
            self.count_model(record.get("model_name"))
            self.say("assistant", reply, time)

    def _take_request_part(self, part: Json, time: Any) -> None:
        kind, content = need(part, "part_kind", str), _said(part)
        if kind == "system-prompt":
            self.say("system", content, time)
        elif kind in ("user-prompt", "speech"):
            self.say("user", content, time)
        elif kind in ("tool-return", "retry-prompt") and part.get("tool_name"):
            failed = kind == "retry-prompt" or part.get("outcome", "success") != "success"
            self.say("user", blocks.result(need_name(part, "tool_call_id"), content, failed), time)
        else:  # those that only hold the run's state have no content
            self.say("user", blocks.injected(content), time)


def _reply_part(part: Json) -> list[Json]:
    match need(part, "part_kind", str):
        case "thinking":
            return blocks.thinking(part.get("content"), part.get("signature"))
        case "tool-call":
            return blocks.call(need_name(part, "tool_call_id"), part.get("tool_name"), part.get("args"))
        case "builtin-tool-call":
            return blocks.text(part.get("tool_name")) + blocks.text(part.get("args"))
    return _said(part)


def _said(part: Json) -> list[Json]:
    return _content(part.get("content", part.get("transcript")))


def _content(content: Any) -> list[Json]:
    match content:
        case [*items] if any(map(_is_typed, items)) or all(isinstance(item, str) for item in items):
            return [block for item in items for block in _content(item)]
        case {"kind": "cache-point"}:
            return []
        case {"kind": "text-content" | "structured-content", "content": said}:
            return blocks.text(said)
        case {"kind": kind} if kind in _MEDIA:
            mime = content.get("media_type") or kind
            return blocks.media(mime, content.get("data"), content.get("url") or content.get("file_id"))
    return blocks.text(content)


def _is_typed(item: Any) -> bool:
    """Whether it is one of the framework's kinds of content, rather than a tool's data."""
    return isinstance(item, dict) and item.get("kind") in _CONTENT_KINDS
