"""Reads a saved conversation: a request body, a list of messages, JSON Lines or an export."""

import gzip
import json
import zlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ebbtide_actors.model.errors import Error
from ebbtide_actors.model.message import Json

from ..formats import FORMATS
from ..formats.anthropic import Anthropic
from ..formats.fields import objects
from ..formats.normalize import plain, repaired
from ..formats.openai_chat import OpenAIChat

# Of a request body's other arguments, only these change what fits or what is kept.
_OPTIONS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "thinking")


class BadRecording(Error, ValueError):
    """The file holds no conversation that can be replayed. The text names the cause."""


class Recording(Struct, frozen=True, kw_only=True):
    format: str
    model: str
    messages: list[Json]
    times: list[float]  # one for each message, never falling
    system: Any = None
    tools: list[Json] = []
    window: int | None = None
    options: Json = {}
    resources: dict[str, str] = {}
    assumptions: tuple[str, ...] = ()  # what stands in for things that the file does not say


class _Body(Struct):
    """The fields of all four request bodies, and of an export."""

    messages: list[Json] | None = None
    input: list[Json] | str | None = None
    contents: list[Json] | str | None = None
    format: str | None = None
    model: str | None = None
    system: Any = None
    instructions: str | None = None
    tools: list[Json] | None = None
    times: list[float | None] | None = None
    window: Annotated[int, Meta(gt=0)] | None = None
    options: Json | None = None
    resources: dict[str, str] | None = None
    generation_config: Json | None = msgspec.field(default=None, name="generationConfig")


def load(data: bytes, *, format: str | None = None, model: str | None = None) -> Recording:
    """Reads a file's bytes, gzipped or not. `format` and `model` overrule the file's own."""
    try:
        text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
    except (OSError, EOFError, zlib.error) as error:
        raise BadRecording(f"damaged gzip data: {error}") from None
    except UnicodeDecodeError as error:
        raise BadRecording(f"not UTF-8 text (byte {error.start:,}); save it as UTF-8") from None
    if not text.strip():
        raise BadRecording("the file is empty")
    try:
        return from_json(_decode(text), format=format, model=model)
    except RecursionError:
        raise BadRecording("the JSON is nested too deeply") from None


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or "\n" in text[: error.pos].strip():
            raise _not_json(error, error.lineno) from None
    values = []
    # Not splitlines(): JSON strings may hold U+2028 and the like unescaped.
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                values.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise _not_json(error, number) from None
    return values


def _not_json(error: json.JSONDecodeError, line: int) -> BadRecording:
    return BadRecording(f"not JSON at line {line}, column {error.colno}: {error.msg.removesuffix(' at')}")


def from_json(value: Any, *, format: str | None = None, model: str | None = None) -> Recording:
    raw = {repaired(key): _admitted(field, key) for key, field in _as_body(value).items()}
    if isinstance(raw.get("config"), dict):  # where Gemini's SDK has what a REST body has at the top
        raw = raw["config"] | raw
    try:
        body = msgspec.convert(raw, _Body)
    except msgspec.ValidationError as error:
        raise BadRecording(f"not a conversation: {error}") from None
    listed = body.messages or body.input or body.contents
    if not listed:
        raise BadRecording("the conversation has no messages")
    model = repaired(model) if model else body.model
    format = format or body.format or _infer_format(body, model)
    if format not in FORMATS:
        raise BadRecording(f"unknown format {format!r}; pass --format with one of {', '.join(FORMATS)}")
    messages = [FORMATS[format].text_message("user", listed)] if isinstance(listed, str) else listed

    assumptions = []
    if not model:
        model = FORMATS[format].usual_model
        assumptions.append(f"The file names no model, so {model} stands in; --model sets another.")
    if all(time is None for time in body.times or ()):
        assumptions.append("The file has no times, so no pause lets the cache expire.")

    gemini = raw | (body.generation_config or {})
    options = {name: raw[name] for name in _OPTIONS if raw.get(name) is not None}
    if limit := gemini.get("max_output_tokens") or gemini.get("maxOutputTokens"):
        options[FORMATS[format].output_keys[0]] = limit
    instruction = gemini.get("system_instruction") or gemini.get("systemInstruction")
    return Recording(
        format=format,
        model=model,
        messages=messages,
        times=_fill_times(body.times, len(messages)),
        system=body.system or body.instructions or instruction,
        tools=body.tools or [],
        window=body.window,
        options=body.options or options,
        resources=body.resources or {},
        assumptions=tuple(assumptions),
    )


def _admitted(field: Any, name: str) -> Any:
    """As the runtime would take it in. Item by item, because its size limit is for one message."""
    if isinstance(field, list):
        return [plain(item, f"{name}[{position}]") for position, item in enumerate(field)]
    return plain(field, name)


def _holds_messages(value: Any) -> bool:
    if not isinstance(value, dict) or "role" in value:
        return False
    return "messages" in value or "contents" in value or ("input" in value and "type" not in value)


def _as_body(value: Any) -> Json:
    if isinstance(value, list):
        if not any(map(_holds_messages, value)):
            return {"messages": value}
        if len(value) > 1:
            raise BadRecording("the file holds several conversations or requests; pass one at a time")
        value = value[0]
    if _holds_messages(value):
        return dict(value)
    if isinstance(value, dict) and value.keys() & {"role", "parts"}:  # JSON Lines, of one line
        return {"messages": [value]}
    raise BadRecording(
        'not a conversation: expected a list of messages, or "messages", "input" or "contents"'
    )


def _infer_format(body: _Body, model: str | None) -> str:
    messages = body.messages or []
    blocks = (block for message in messages for block in objects(message.get("content")))
    items = [*messages, *blocks, *(body.tools or ())]
    by_field = {
        name for name, f in FORMATS.items() if f.messages_key != "messages" and getattr(body, f.messages_key)
    }
    signs = by_field or {name for name, format in FORMATS.items() if any(map(format.signs, items))}
    if len(signs) > 1:
        raise BadRecording(f"the messages mix {' and '.join(sorted(signs))}; pass --format")
    if signs:
        return signs.pop()
    # Plain text reads the same in both of the remaining formats.
    has_system_role = any(message.get("role") in ("system", "developer") for message in messages)
    is_claude = (model or "").startswith("claude") and not has_system_role
    return Anthropic.name if body.system or is_claude else OpenAIChat.name


def _fill_times(times: list[float | None] | None, length: int) -> list[float]:
    """A message without a time follows the one before it at once."""
    times = times or [None] * length
    if len(times) != length:
        raise BadRecording(f'"times" has {len(times)} items for {length} messages')
    known = [time for time in times if time is not None]
    filled, now = [], known[0] if known else 0.0
    for time in times:
        now = now if time is None else max(now, time)
        filled.append(now)
    return filled
