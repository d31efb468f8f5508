"""Reads a saved conversation: a request body, a list of messages, an export or an agent's log."""

import codecs
import gzip
import json
import zlib
from itertools import pairwise
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from ebbtide_actors.model.errors import Error
from ebbtide_actors.model.message import Json

from ..formats import FORMATS
from ..formats.anthropic import Anthropic
from ..formats.fields import objects
from ..formats.normalize import Malformed, plain, repaired
from ..formats.openai_chat import OpenAIChat
from .readers import READERS, find_reader
from .readers.base import AgentLog
from .shape import sketch
from .times import doubts, filled, seconds

# Of a request body's other arguments, only these change what fits or what is kept.
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_OPTIONS = (*_LIMITS, "thinking")
_Count = Annotated[int, Meta(ge=0)]
_WHAT_IS_READ = (
    f"replay reads a request body or its messages ({', '.join(FORMATS)}), an ebbtide export, "
    f"{', '.join(reader.name for reader in READERS[:-1])} or {READERS[-1].name}"
)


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
    times: list[Any] | None = None
    window: Annotated[int, Meta(gt=0)] | None = None
    options: Json | None = None
    resources: dict[str, str] | None = None
    generation_config: Json | None = msgspec.field(default=None, name="generationConfig")


def load(data: bytes, *, format: str | None = None, model: str | None = None) -> Recording:
    """Reads a file's bytes, gzipped or not. `format` and `model` overrule the file's own."""
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        # Incremental, because a log that is still being written may end inside a character.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(data)
    except (OSError, EOFError, zlib.error) as error:
        raise BadRecording(f"damaged gzip data: {error}") from None
    except UnicodeDecodeError as error:
        raise BadRecording(f"not UTF-8 text (byte {error.start:,}); save it as UTF-8") from None
    if not text.strip():
        raise BadRecording("the file is empty")
    try:
        value, notes = _decode(text)
        recording = from_json(value, format=format, model=model)
    except RecursionError:
        raise BadRecording("the JSON is nested too deeply") from None
    _require_requests(recording, value)
    return structs.replace(recording, assumptions=(*recording.assumptions, *notes))


def _decode(text: str) -> tuple[Any, list[str]]:
    try:
        return json.loads(text), []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or "\n" in text[: error.pos].strip():
            raise _not_json(error, error.lineno) from None
    # Not splitlines(): JSON strings may hold U+2028 and the like unescaped.
    values, lines = [], text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                values.append(json.loads(line))
        except json.JSONDecodeError as error:
            if values and number == len(lines) and line.startswith("{") and error.msg != "Extra data":
                return values, [f"Line {number:,}, the last, is unfinished and is left out."]
            raise _not_json(error, number) from None
    return values, []


def _not_json(error: json.JSONDecodeError, line: int) -> BadRecording:
    return BadRecording(f"not JSON at line {line}, column {error.colno}: {error.msg.removesuffix(' at')}")


def _refusal(cause: str, found: Any) -> BadRecording:
    return BadRecording(f"{cause}; found {sketch(found)}; {_WHAT_IS_READ}")


def _require_requests(recording: Recording, value: Any) -> None:
    format, roles = FORMATS[recording.format], []
    for number, message in enumerate(recording.messages, 1):
        try:
            roles.append(format.parse(message).role)
        except Malformed as fault:
            if not any("role" in other for other in recording.messages):
                raise _refusal("not a conversation in a known shape", value) from None
            cause = f"message {number} is not valid {format.name}: {fault.public('message')}"
            raise _refusal(cause, message) from None
    is_answered = any(before != "assistant" and role == "assistant" for before, role in pairwise(roles))
    if not is_answered and roles[-1] != "user":
        raise _refusal(f"read as {format.name}, the file holds no request", value)


def from_json(value: Any, *, format: str | None = None, model: str | None = None) -> Recording:
    raw = {repaired(key): _admitted(field, key) for key, field in _as_body(value).items()}
    if isinstance(raw.get("config"), dict):  # where Gemini's SDK has what a REST body has at the top
        raw = raw["config"] | raw
    try:
        body = msgspec.convert(raw, _Body, strict=False)
    except msgspec.ValidationError as error:
        raise _refusal(f"not a conversation: {error}", value) from None
    body.model, body.format = repaired(model) if model else body.model, format or body.format
    if body.format and body.format not in FORMATS:
        raise BadRecording(f"unknown format {body.format!r}; pass --format with one of {', '.join(FORMATS)}")
    reader = find_reader(body.messages or [])
    assumptions = _read_log(reader, body) if reader else []
    listed = body.messages or body.input or body.contents
    if not listed:
        raise _refusal("the conversation has no messages", value)
    format = body.format or _infer_format(body)
    messages = [FORMATS[format].text_message("user", listed)] if isinstance(listed, str) else listed
    times = _times(body.times, len(messages))

    model = body.model or FORMATS[format].usual_model
    if not body.model:
        assumptions.append(f"The file names no model, so {model} stands in; --model sets another.")

    gemini = raw | (body.generation_config or {})
    options = {name: raw[name] for name in _OPTIONS if raw.get(name) is not None}
    for name in ("maxOutputTokens", "max_output_tokens"):
        if gemini.get(name):
            options[FORMATS[format].output_keys[0]] = _tokens(gemini[name], name)
    instruction = gemini.get("system_instruction") or gemini.get("systemInstruction")
    return Recording(
        format=format,
        model=model,
        messages=messages,
        times=filled(times),
        system=body.system or body.instructions or instruction,
        tools=body.tools or [],
        window=body.window,
        options={
            name: _tokens(option, name) if name in _LIMITS else option
            for name, option in (body.options or options).items()
        },
        resources=body.resources or {},
        assumptions=(*assumptions, *doubts(times)),
    )


def _read_log(reader: AgentLog, body: _Body) -> list[str]:
    """Puts the log's conversation in place of its records, and returns what the report must say of it."""
    try:
        reader.read(body.messages or [])
    except Malformed as fault:
        raise BadRecording(f"read as {reader.name}, {fault.path} is not valid: {fault.problem}") from None
    body.model, body.window = body.model or reader.main_model(), body.window or reader.window
    body.format = body.format or reader.format_for(body.model)
    system, body.messages, body.times = reader.written_in(FORMATS[body.format])
    body.system = body.system or system
    return reader.notes(FORMATS[body.format])


def _tokens(limit: Any, name: str) -> int | None:
    """Many writers of JSON have only one kind of number, so 1000.0 counts."""
    try:
        return None if limit is None else msgspec.convert(limit, _Count, strict=False)
    except msgspec.ValidationError:
        raise BadRecording(
            f'"{name}" must be a whole number of tokens, not {json.dumps(limit)[:40]}'
        ) from None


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
            raise _refusal("the file holds several conversations or requests; pass one at a time", value)
        value = value[0]
    if _holds_messages(value):
        return dict(value)
    if isinstance(value, dict):  # JSON Lines, of one line
        return {"messages": [value]}
    raise _refusal("not a conversation", value)


def _infer_format(body: _Body) -> str:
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
    is_claude = (body.model or "").startswith("claude") and not has_system_role
    return Anthropic.name if body.system or is_claude else OpenAIChat.name


def _times(given: list[Any] | None, length: int) -> list[float | None]:
    given = given or [None] * length
    if len(given) != length:
        raise BadRecording(f'"times" has {len(given)} items for {length} messages')
    try:
        return [seconds(time) for time in given]
    except Malformed as fault:
        raise BadRecording(f'"times": {fault.problem}') from None
