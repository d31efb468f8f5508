"""LangChain's messages, from `messages_to_dict`, `dumpd` or `model_dump`."""

from typing import Any

from ebbtide_actors.model.message import Json, Role

from ...formats.fields import need, need_name, need_role, objects
from ...formats.normalize import Malformed
from ...formats.openai_common import ROLES
from . import blocks
from .base import AgentLog

_ROLES: dict[str, Role] = ROLES | {"human": "user", "ai": "assistant", "function": "user", "tool": "user"}
_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call")


class LangChain(AgentLog):
    name = "LangChain's messages"

    @staticmethod
    def recognises(record: Json) -> bool:
        return _kind(record) in ("human", "ai", "chat") and "content" in _fields(record)

    def take(self, record: Json) -> None:
        kind, fields = _kind(record), _fields(record)
        if kind == "remove":
            return
        if kind != "chat" and kind not in _ROLES:
            raise Malformed(".type", f"is no kind of message: {kind[:40]!r}")
        if fields.get("content") is None:
            raise Malformed(".content", "is missing")
        role, content = (
            need_role(fields, _ROLES) if kind == "chat" else _ROLES[kind],
            _content(fields["content"]),
        )
        if kind == "tool":
            content = blocks.result(
                need_name(fields, "tool_call_id"), content, fields.get("status") == "error"
            )
        elif kind == "function":
            content = blocks.injected(content)
        elif role == "assistant":
            content = self._reply(fields, content)
        self.say(role, content)

    def _reply(self, fields: Json, content: list[Json]) -> list[Json]:
        for metadata in objects([fields.get("response_metadata")]):
            self.count_model(metadata.get("model_name") or metadata.get("model") or metadata.get("model_id"))
        calls = objects(fields.get("tool_calls")) + objects(fields.get("invalid_tool_calls"))
        for call in calls:
            content += blocks.call(need_name(call, "id"), call.get("name") or "unknown", call.get("args"))
        for extra in objects([fields.get("additional_kwargs")]):
            content += blocks.text(extra.get("function_call"))
            for call in () if calls else objects(extra.get("tool_calls")):  # as early versions kept them
                function = need(call, "function", dict)
                content += blocks.call(call.get("id"), function.get("name"), function.get("arguments"))
        return content


def _fields(record: Json) -> Json:
    return objects([record.get("data"), record.get("kwargs"), record])[0]


def _kind(record: Json) -> str:
    return str(_fields(record).get("type") or record.get("type")).removesuffix("MessageChunk").lower()


def _content(content: Any) -> list[Json]:
    """It holds LangChain's standard blocks, or those of the provider that made it."""
    match content:
        case list():
            return [block for part in content for block in _content(part)]
        case {"type": kind} if kind in _CALLS:  # `tool_calls` has them all
            return []
        case {"type": "non_standard", "value": value}:
            return _content(value)
        case {"type": "text" | "text-plain" | "input_text" | "output_text", "text": said}:
            return blocks.text(said)
        case {"type": "thinking" | "redacted_thinking" | "reasoning" | "reasoning_content"}:
            return blocks.thinking(
                content.get("thinking") or content.get("reasoning"), content.get("signature")
            )
        case {"type": "image" | "document", "source": dict()}:
            return [content]
        case {"type": "image_url" | "input_image", "image_url": {"url": url} | url}:
            return blocks.media("image", url=url)
        case {"type": "image" | "audio" | "video" | "file" | "media" | "input_audio" | "input_file" as kind}:
            data = content.get("base64") or content.get("data")
            return blocks.media(content.get("mime_type") or kind, data, content.get("url"))
    return blocks.text(content)
