"""LangChain's messages, to mirrors and back."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage

from ebbtide_actors.model.usage import Report, Usage

from . import _mirror
from ._bridge import Json

_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_REASONING_FIELDS = (
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "__gemini_function_call_thought_signatures__",
)
_CALL_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call")
_MEDIA_BLOCKS = ("image", "audio", "video", "file")


def mirror_of(message: AnyMessage) -> Json:
    if isinstance(message.content, str) and not message.additional_kwargs:
        blocks: Sequence[Mapping[str, Any]] = [_mirror.text(message.content)]
    else:
        blocks = message.content_blocks
    parts = [_part(block) for block in blocks if _kind(block) not in (*_REASONING_BLOCKS, *_CALL_BLOCKS)]
    if isinstance(message, ToolMessage):
        is_unsaid = message.status == "error" and not message.text.startswith(_mirror.FAILED)
        return _mirror.result(message.tool_call_id, [_mirror.text(_mirror.FAILED)] * is_unsaid + parts)
    if not isinstance(message, AIMessage):
        return _mirror.said("system" if isinstance(message, SystemMessage) else "user", parts)
    calls = [
        (call["id"] or "", call["name"] or "unknown", call["args"] or {})
        for call in (*message.tool_calls, *message.invalid_tool_calls)
    ]
    thoughts = [_thought(block) for block in blocks if _kind(block) in _REASONING_BLOCKS]
    signed = any("signature" in block.get("extras", ()) for block in blocks)
    reasons = thoughts or signed or any(field in message.additional_kwargs for field in _REASONING_FIELDS)
    return _mirror.reply(parts, calls, "\n".join(thoughts) if reasons else None)


def report_of(message: AIMessage) -> Report | None:
    if not (usage := message.usage_metadata) or not usage["input_tokens"]:
        return None
    details: Json = {key: value or 0 for key, value in usage.get("input_token_details", {}).items()}
    short, long = (details.get(f"ephemeral_{ttl}_input_tokens", 0) for ttl in ("5m", "1h"))
    cached = details.get("cache_read", 0), max(details.get("cache_creation", 0), short + long)
    return Report(Usage(usage["input_tokens"], usage["output_tokens"], *cached), usage["input_tokens"], long)


def restored(item: _mirror.Kept | _mirror.Added, originals: Sequence[AnyMessage]) -> AnyMessage:
    if isinstance(item, _mirror.Added):
        if item.role == "tool":
            return ToolMessage(item.text, tool_call_id=item.call_id, name=item.tool_name)
        if item.role == "assistant":
            return AIMessage(item.text)
        return SystemMessage(item.text) if item.role == "system" else HumanMessage(item.text)
    message = originals[item.position]
    if item.stripped:
        message = _without_reasoning(message)
    return message if item.preview is None else message.model_copy(update={"content": item.preview})


def _kind(block: Mapping[str, Any]) -> Any:
    return block["value"].get("type") if block.get("type") == "non_standard" else block.get("type")


def _thought(block: Mapping[str, Any]) -> str:
    block = block.get("value", block)
    return str(block.get("reasoning") or block.get("thinking") or "")


def _part(block: Mapping[str, Any]) -> Json:
    kind = block.get("type")
    if kind in ("text", "text-plain") and "text" in block:
        return _mirror.text(block["text"])
    if kind in _MEDIA_BLOCKS:
        where = block.get("url") or block.get("file_id") or ""
        return _mirror.media(block.get("mime_type") or kind, base64=block.get("base64", ""), url=where)
    # LangChain makes up a new id for a block that has none each time that it is read.
    return _mirror.text(_mirror.dumps({key: value for key, value in block.items() if key != "id"}))


def _without_reasoning(message: AnyMessage) -> AnyMessage:
    content = message.content
    if not isinstance(content, str):
        content = [
            block if isinstance(block, str) else _unlinked(block)
            for block in content
            if isinstance(block, str) or _kind(block) not in _REASONING_BLOCKS
        ]
    fields = {key: value for key, value in message.additional_kwargs.items() if key not in _REASONING_FIELDS}
    return message.model_copy(update={"content": content, "additional_kwargs": fields})


def _unlinked(block: Json) -> Json:
    """OpenAI refuses an item id whose reasoning is missing, and Gemini signs ordinary blocks."""
    if block.get("type") in ("text", "function_call"):
        block = {key: value for key, value in block.items() if key != "id"}
    if extras := block.get("extras"):
        block = {**block, "extras": {k: v for k, v in extras.items() if k not in ("item_id", "signature")}}
    return block
