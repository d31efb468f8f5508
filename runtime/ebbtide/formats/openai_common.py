"""What the two OpenAI formats share."""

import hashlib

from msgspec import structs

from ebbtide_actors.model.message import Json, Media, Role
from ebbtide_actors.model.setup import CacheProfile

from ..providers.catalog import Traits
from .base import Format, Parts
from .fields import PICTURE_TYPES, Content, base64_of, need, objects, public_url
from .payload import Messages

ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
BY_API_KEY = {"security": {"bearer_auth": True}}  # and never by the client's admin key
_KEY_LENGTH = 64
_MARKABLE = ("text", "image_url", "file", "input_text", "input_image", "input_file")


class OpenAIFormat(Format):
    def cache_profile(self, usual: CacheProfile, traits: Traits) -> CacheProfile:
        return structs.replace(usual, mode="explicit") if traits.breakpoints else usual

    def cache_lifetime(self, options: Json) -> float | None:
        given = options | (options.get("extra_body") or {})
        bought = [
            given.get("prompt_cache_retention"),
            *(o.get("ttl") for o in objects([given.get("prompt_cache_options")])),
        ]
        return next((hours * 3600.0 for hours in (24, 12) if f"{hours}h" in bought), None)


def address_of(media: Media) -> str:
    """A data URL, or one that any provider can fetch. Empty where there is neither."""
    mime = media.mime or ("application/pdf" if media.kind == "pdf" else "")
    if media.kind == "image" and media.data and mime not in PICTURE_TYPES:
        return ""
    return f"data:{mime};base64,{base64_of(media)}" if media.data and mime else public_url(media)


def read_part(content: Content, part: Json) -> None:
    kind = need(part, "type", str)
    inner = part[kind] if isinstance(part.get(kind), dict) else part
    if kind in ("text", "input_text", "output_text"):
        content.texts.append(need(part, "text", str))
    elif kind == "refusal":
        content.texts.append(need(part, "refusal", str))
    elif kind in ("image_url", "input_image", "computer_screenshot"):
        content.add_media("image", inner.get("url") or inner.get("image_url"), inner.get("detail"))
    elif kind in ("file", "input_file"):
        content.add_media("pdf", inner.get("file_data") or inner.get("file_url"))
    elif kind in ("input_audio", "video_url", "document_url"):
        named = f"audio/{inner['format']}" if kind == "input_audio" and inner.get("format") else kind
        content.add_media(named, inner.get("data") or inner.get("url") or inner.get(kind))
    elif kind == "thinking":  # Mistral
        thought = part.get("thinking")
        texts = (str(piece.get("text", "")) for piece in objects(thought))
        content.add_thought(thought if isinstance(thought, str) else "".join(texts))
    else:
        content.add_unknown(part)


def common_params(parts: Parts) -> Json:
    params: Json = {"model": parts.model}
    if parts.traits.provider.cache_key and parts.cache.mode != "off":
        key = parts.cache.key
        params["prompt_cache_key"] = (
            key if len(key) <= _KEY_LENGTH else hashlib.sha256(key.encode()).hexdigest()
        )
    if parts.tools:
        params["tools"] = list(parts.tools)
    if parts.stream:
        params["stream"] = True
    return params | parts.options


def system_of(parts: Parts) -> str | list[Json]:
    """As one text where a chat template is to read it."""
    if parts.demands.one_system_message and not isinstance(parts.system, str):
        return "\n\n".join(block.get("text", "") for block in parts.system)
    system: str | list[Json] = parts.system
    return system


def as_parts(content: str | list[Json], text_type: str) -> list[Json]:
    return [{"type": text_type, "text": content}] if isinstance(content, str) else content


def mark_opening(messages: Messages, opening: int, parts: Parts, text_type: str) -> None:
    """A breakpoint after the stable prefix, which would otherwise never be written on its own.

    The provider's implicit breakpoint covers the growing end of the request.
    """
    last = messages[opening - 1] if opening and parts.traits.breakpoints else {}
    if isinstance(last.get("content"), str):  # marked or not, so that the marker is all that ever changes
        messages[opening - 1] = last | {"content": as_parts(last["content"], text_type)}
    if parts.cache.mode != "explicit":
        return
    for position in reversed(range(opening)):
        content = messages[position].get("content")
        if isinstance(content, list) and content and content[-1].get("type") in _MARKABLE:
            marked = {**content[-1], "prompt_cache_breakpoint": {"mode": "explicit"}}
            messages[position] = {**messages[position], "content": [*content[:-1], marked]}
            return
