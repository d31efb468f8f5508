"""Chat messages that mirror a framework's own, for frameworks whose messages are no wire format.

A mirror holds what takes tokens, and its position in the list. The model is never sent one: the view is
mapped back to the framework's objects, so whatever else they carry arrives as it was.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ebbtide_actors.model.origin import NOT_A_PERSON

from ._bridge import Attempt, Json

FORMAT = "openai-chat"
# What a framework says of a result in a field, a mirror has to say in its text.
DENIED, FAILED = "The call was denied.", "Error:"
_TAG = "annotations"  # the one field that is neither counted, searched nor quoted in a checkpoint


def dumps(value: Any) -> str:
    """Sorted, because a framework's own store may reorder keys, and a mirror must not change."""
    return (
        value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
    )


def text(value: str) -> Json:
    return {"type": "text", "text": value}


def media(media_type: str, *, base64: str = "", url: str = "") -> Json:
    if base64:
        url = f"data:{media_type};base64,{base64}"
    if media_type.startswith("image"):
        return {"type": "image_url", "image_url": {"url": url}}
    if base64 and media_type.startswith("audio/"):
        return {"type": "input_audio", "input_audio": {"data": base64, "format": media_type[6:]}}
    return {"type": "file", "file": {"file_data": url} if base64 else {"file_id": url}}


def said(role: str, parts: Sequence[Json]) -> Json:
    if all(part["type"] == "text" for part in parts):
        return {"role": role, "content": "\n".join(part["text"] for part in parts)}
    return {"role": role, "content": list(parts)}


def injected(parts: Sequence[Json]) -> Json:
    """What the framework or a tool says under the user role."""
    return said("user", [text(NOT_A_PERSON), *parts])


def result(call_id: str, parts: Sequence[Json]) -> Json:
    return {**said("tool", parts), "tool_call_id": call_id}


def reply(parts: Sequence[Json], calls: Iterable[tuple[str, str, Any]], reasoning: str | None) -> Json:
    """`calls` are ids, names and arguments. `reasoning` is empty, not None, where it is only a signature."""
    mirror = said("assistant", parts)
    if reasoning is not None:
        mirror["reasoning_content"] = reasoning or " "
    for id, name, arguments in calls:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": dumps(arguments)}}
        mirror.setdefault("tool_calls", []).append(call)
    return mirror


def numbered(mirrors: Iterable[Json], start: int = 0) -> list[Json]:
    return [{**mirror, _TAG: [{"position": position}]} for position, mirror in enumerate(mirrors, start)]


@dataclass(frozen=True)
class Kept:
    """One of the framework's messages. For a result, `preview` takes the place of its content."""

    position: int
    preview: str | None = None
    stripped: bool = False  # its reasoning must go


@dataclass(frozen=True)
class Added:
    """Text of ebbtide's, such as a checkpoint, a pin, or with `call_id` a missing result's stand-in."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str
    call_id: str = ""
    tool_name: str = ""


def view(attempt: Attempt, mirrors: Sequence[Json], system: str | None) -> Iterator[Kept | Added]:
    """What to send in place of `mirrors`. The system prompt is the framework's to send."""
    calls: dict[str, Json] = {}  # by their ids in the view, which may have been made unique or shorter
    for shown in attempt.request.params["messages"]:
        position = shown[_TAG][0]["position"] if _TAG in shown else None
        if position is not None:
            mirror = mirrors[position]
            ids = (call["id"] for call in shown.get("tool_calls", ()))
            calls.update(zip(ids, mirror.get("tool_calls", ()), strict=False))
            shortened = shown["role"] == "tool" and shown["content"] != mirror["content"]
            stripped = "reasoning_content" in mirror and "reasoning_content" not in shown
            yield Kept(position, _text_of(shown) if shortened else None, stripped)
        elif shown["role"] == "tool":
            call = calls[shown["tool_call_id"]]
            yield Added("tool", _text_of(shown), call["id"], call["function"]["name"])
        elif shown["role"] != "system" or shown["content"] != system:
            yield Added(shown["role"], _text_of(shown))


def _text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
