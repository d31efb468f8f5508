"""`complete` and `complete_stream`: request, send, recover and record in one call."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from .clients import Send, sender
from .recover import recover
from .reply import Reply, record
from .request import Request, assemble, with_options
from .session import Session
from .stream import Stream


async def complete(
    session: Session, client: Any, context: str | None, options: Mapping[str, Any] | None
) -> Reply:
    send, session = sender(client, session.wire.format, False), await with_options(session, options)
    request, response = await _exchange(session, send, False, context)
    return await record(session, request, session.wire.read_response(response))


@asynccontextmanager
async def complete_stream(
    session: Session, client: Any, context: str | None, options: Mapping[str, Any] | None
) -> AsyncIterator[Stream[Any]]:
    send, session = sender(client, session.wire.format, True), await with_options(session, options)

    async def retry(request: Request, error: Any) -> tuple[Request, Any] | None:
        return (
            await _exchange(session, send, True, context) if await recover(session, request, error) else None
        )

    async with Stream(session, *await _exchange(session, send, True, context), retry) as stream:
        yield stream


async def _exchange(session: Session, send: Send, stream: bool, context: str | None) -> tuple[Request, Any]:
    while True:  # `recover` is never true twice for the same request
        request = await assemble(session, stream, context)
        try:
            return request, await send(request)
        except Exception as error:
            if not await recover(session, request, error):
                raise
