"""What the formats share: checked access to fields, tool results and usage."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct

from ebbtide_actors.model.errors import LimitExceeded
from ebbtide_actors.model.message import Call, Json, Media, MediaKind, Message, Result, Role
from ebbtide_actors.model.usage import Report, Usage

from .base import MARKERS
from .normalize import MAX_CALL_ID_LENGTH, Malformed

T = TypeVar("T")

_KINDS: dict[type, str] = {str: "a string", dict: "an object", list: "a list"}
_MEDIA_KINDS: tuple[MediaKind, ...] = get_args(MediaKind)
_OPAQUE_KEYS = ("encrypted_content", "encrypted_index", "encrypted_stdout", "signature", "fingerprint")
_OPAQUE = re.compile("|".join(_OPAQUE_KEYS))
PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # that every provider takes


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def need(item: Json, key: str, kind: type[T]) -> T:
    value = item.get(key)
    if not isinstance(value, kind):
        raise Malformed(f".{key}", "is missing" if value is None else f"must be {_KINDS[kind]}")
    return value


def need_name(item: Json, key: str) -> str:
    name = need(item, key, str)
    if not name:
        raise Malformed(f".{key}", "must not be empty")
    if len(name) > MAX_CALL_ID_LENGTH:
        raise Malformed(f".{key}", f"is longer than {MAX_CALL_ID_LENGTH:,} characters", LimitExceeded)
    return name


def need_role(message: Json, roles: dict[str, Role]) -> Role:
    role = message.get("role")
    if not isinstance(role, str) or role not in roles:
        raise Malformed(".role", f"must be one of {', '.join(roles)}")
    return roles[role]


def objects(value: Any) -> list[Json]:
    """The objects in a list that may be absent, or no list at all."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def within(item: Json, key: str, read: Callable[[Json], T]) -> T:
    inner = need(item, key, dict)
    try:
        return read(inner)
    except Malformed as fault:
        raise fault.under(key) from None


def each(item: Json, key: str, read: Callable[[Json], object]) -> None:
    for position, element in enumerate(need(item, key, list)):
        try:
            if not isinstance(element, dict):
                raise Malformed("", "must be an object")
            read(element)
        except Malformed as fault:
            raise fault.under(position).under(key) from None


class Content:
    """Collects what the blocks of one message hold."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.others: list[str] = []
        self.blocks: list[str] = []
        self.media: list[Media] = []
        self.thoughts: list[str] = []
        self.sealed = 0
        self.calls: list[Call] = []
        self.results: list[Result] = []

    def read(self, item: Json, key: str, block: Callable[["Content", Json], None]) -> "Content":
        """Reads a field that holds text or blocks."""
        value = item.get(key)
        if isinstance(value, str):
            self.texts.append(value)
        elif isinstance(value, list):
            each(item, key, lambda element: block(self, element))
        else:
            raise Malformed(f".{key}", "is missing" if value is None else "must be a string or a list")
        return self

    def add_unknown(self, block: Any) -> None:
        self.add_private(block)
        self.blocks.append(
            as_json(_thinned(block, 0)) if _OPAQUE.search(self.others[-1]) else self.others[-1]
        )

    def add_private(self, fields: Any) -> None:
        """They take tokens, but mean nothing to another provider."""
        self.others.append(as_json(_thinned(fields, 0.25)))

    def add_thought(self, text: Any, seal: Any = None) -> None:
        self.thoughts.append(text if isinstance(text, str) else "")
        self.sealed += len(seal) if isinstance(seal, str) else 0

    def add_media(self, kind: str, data: Any, detail: Any = "") -> None:
        """`kind` is a MIME type or a block type; `data` is base64, a data URL or an address."""
        data = data if isinstance(data, str) else ""
        data, url = ("", data) if "://" in data[:16] else (data, "")
        hint = data[5:60].partition(",")[0].partition(";")[0] if data.startswith("data:") else kind
        known = next((k for k in _MEDIA_KINDS if k in hint), _MEDIA_KINDS[-1])
        self.media.append(Media(known, data, str(detail or ""), hint if "/" in hint else "", url))

    def result(self, call_id: str, block: Json, is_error: bool | None = None, **more: Any) -> Result:
        text = "\n".join((*self.texts, *self.others))
        failed = _says_error(text) if is_error is None else is_error
        return Result(call_id, text, block, failed, tuple(self.media), **more)

    def message(self, role: Role, wire: Json, rest: Json | None, **flags: Any) -> Message:
        return Message(
            role,
            wire,
            rest,
            "\n".join(self.texts),
            "\n".join(self.others),
            "\n".join(self.thoughts) if self.thoughts else None,
            self.sealed,
            tuple(self.calls),
            tuple(self.results),
            tuple(self.media),
            blocks=tuple(self.blocks),
            **flags,
        )


def _says_error(text: str) -> bool:
    """Formats without a flag carry it as this prefix."""
    return text.startswith("Error:")


def _thinned(value: Any, share: float) -> Any:
    """Ciphertext counts as about a quarter of its characters would, since the model reads the plain text."""
    if isinstance(value, list):
        return [_thinned(element, share) for element in value]
    if isinstance(value, dict):
        return {
            key: element[: int(len(element) * share)]
            if key in _OPAQUE_KEYS and isinstance(element, str)
            else _thinned(element, share)
            for key, element in value.items()
        }
    return value


def extras(item: Json, *keys: str) -> str:
    """The fields that say whose call this is."""
    found = {key: item[key] for key in keys if item.get(key)}
    return as_json(found) if found else ""


def repeated(call: Call, key: str) -> Json:
    """The field of a call that its result must repeat."""
    fields = msgspec.json.decode(call.extras) if call.extras else {}
    return {key: fields[key]} if key in fields else {}


def base64_of(media: Media) -> str:
    """In the standard alphabet, where Google's SDK writes the one for URLs."""
    data = media.data.partition(",")[2] if media.data.startswith("data:") else media.data
    return data.replace("-", "+").replace("_", "/")


def public_url(media: Media) -> str:
    """Empty for a file that only one provider can fetch."""
    return media.url if media.url.startswith("http") and "generativelanguage." not in media.url else ""


class Block(Struct, frozen=True):
    """What makes an object one of a format's content blocks, rather than data that has a `type` too."""

    needs: dict[str, Any]  # for each field, its type or the `Block` that it must fit
    allows: tuple[str, ...] | None = None  # None for media, which an unknown field must not turn into text

    def fits(self, item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        known = {"type", *MARKERS, *self.needs, *(item if self.allows is None else self.allows)}
        return known >= item.keys() and all(
            kind.fits(item.get(key)) if isinstance(kind, Block) else isinstance(item.get(key), kind)
            for key, kind in self.needs.items()
        )


def result_content(content: Any, blocks: Sequence[tuple[str, Block]]) -> str | list[Json]:
    """What a tool returned: text and the format's own blocks as they are, anything else as JSON text."""
    if isinstance(content, str):
        return content
    is_blocks = isinstance(content, list) and all(
        any(block.fits(item) and item.get("type") == kind for kind, block in blocks) for item in content
    )
    return content if is_blocks and content else as_json(content)


def flagged(content: str | list[Json], is_error: bool, text_type: str) -> str | list[Json]:
    """For formats that have no error flag."""
    if not is_error:
        return content
    if isinstance(content, str):
        return content if _says_error(content) else f"Error: {content}"
    return [{"type": text_type, "text": "Error:"}, *content]


def figure(usage: Any, *path: str) -> int:
    """A count from a usage object; 0 for whatever is absent or no count."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return int(usage) if isinstance(usage, int | float) and 0 < usage < 1e12 else 0


def inclusive_report(usage: Any, input_key: str, output_key: str) -> Report | None:
    """Usage in which the input already includes the cached tokens."""
    if not isinstance(usage, dict):
        return None
    details, tokens = f"{input_key}_details", figure(usage, input_key)
    read = figure(usage, details, "cached_tokens")
    extra_keys = usage.keys() & {"prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens"}
    read = read or max((figure(usage, key) for key in extra_keys), default=0)
    read = read or figure(usage, "timings", "cache_n")
    tokens = max(tokens, read + figure(usage, "prompt_cache_miss_tokens"))
    written = min(figure(usage, details, "cache_write_tokens"), tokens)
    knows_cache = bool(usage.get(details) or extra_keys)
    # Some leave reasoning out of the output, but not out of the total.
    output = max(figure(usage, output_key), figure(usage, "total_tokens") - tokens)
    return Report(Usage(tokens, output, read, written), tokens, 0, knows_cache)


def refuse_error(response: Json) -> None:
    if response.get("error"):
        raise Malformed(".error", "this is a provider's error, not a reply; pass it to recover()")


def fields(item: Any) -> Json:
    """An event's fields without a copy, from a dict or an SDK object."""
    return item if isinstance(item, dict) else item.__dict__
