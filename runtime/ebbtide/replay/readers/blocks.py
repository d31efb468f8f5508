"""Anthropic's blocks, for logs whose messages are no wire format."""

from typing import Any

import msgspec

from ebbtide_actors.model.message import Json
from ebbtide_actors.model.origin import NOT_A_PERSON

from ...formats.fields import as_json


def text(value: Any) -> list[Json]:
    """Data becomes JSON, and nothing becomes no block."""
    if value is None or value == "":
        return []
    return [{"type": "text", "text": value if isinstance(value, str) else as_json(value)}]


def injected(blocks: list[Json]) -> list[Json]:
    """What the application says under the user role."""
    return text(NOT_A_PERSON) + blocks if blocks else []


def thinking(thought: Any, signature: Any) -> list[Json]:
    return [{"type": "thinking", "thinking": thought or "", "signature": signature or ""}]


def media(mime: Any, data: Any = None, url: Any = None) -> list[Json]:
    kind = "image" if str(mime).startswith("image") else "document"
    source = {"type": "base64", "media_type": mime, "data": data} if data else {"type": "url", "url": url}
    return [{"type": kind, "source": source}]


def call(id: Any, name: Any, arguments: Any) -> list[Json]:
    """`arguments` is an object, or what the model wrote for one."""
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments or "{}", type=dict)
        except msgspec.DecodeError:
            arguments = {"input": arguments}
    return [{"type": "tool_use", "id": id, "name": name, "input": arguments or {}}]


def result(call_id: Any, content: list[Json], is_error: bool) -> list[Json]:
    return [{"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}]
