"""A request's messages as plain text, for a person to read."""

from collections.abc import Iterator

from ebbtide_actors.model.message import Json, Message

from ..formats import FORMATS


def transcribed(params: Json, format: str) -> str:
    wire = FORMATS[format]
    messages = (wire.parse(message) for message in params[wire.messages_key])
    return "\n\n".join(
        f"── {label}\n{text}" for message in messages for label, text in _parts(message) if text
    )


def _parts(message: Message) -> Iterator[tuple[str, str]]:
    for result in message.results:
        attached = f"\n[{len(result.media)} attachment(s)]" if result.media else ""
        yield "error" if result.is_error else "result", result.text + attached or "(empty)"
    yield "reasoning", message.reasoning or ""
    attached = f"[{len(message.media)} attachment(s)]" if message.media else ""
    yield message.role, "\n".join(filter(None, (message.text, message.other, attached)))
    yield from ((f"call of {call.name}", call.arguments or "{}") for call in message.calls)
