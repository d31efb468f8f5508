"""Server-sent events, split off as their bytes arrive."""

import re
from collections.abc import AsyncIterator

import msgspec

from ebbtide_actors.model.message import Json

DONE = b"[DONE]"
_END = re.compile(rb"(\r?\n\r?\n|\r\r)")


async def batches(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    """The events that each chunk completes, as they came. What is left at the end counts as one."""
    pending = bytearray()
    async for chunk in chunks:
        start = max(0, len(pending) - 3)
        pending += chunk
        if _END.search(pending, start):
            *pieces, rest = _END.split(pending)
            pending = bytearray(rest)
            yield [bytes(event + end) for event, end in zip(pieces[::2], pieces[1::2], strict=True)]
    if pending:
        yield [bytes(pending)]


def data_of(event: bytes) -> bytes:
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()


def encode(event: Json) -> bytes:
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))
