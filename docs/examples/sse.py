"""Server-sent events from a plain coroutine.

FastAPI does not close an endpoint's generator when the client leaves, so an `async with` inside one would
stay open until the garbage collector found it. A coroutine is cancelled and unwinds at once.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from fastapi import Response
from starlette.types import Receive, Scope, Send

Emit = Callable[[str, Any], Awaitable[None]]


class EventStream(Response):
    """Runs `produce(emit)` until it returns or the client disconnects."""

    def __init__(self, produce: Callable[[Emit], Awaitable[None]]) -> None:
        super().__init__(media_type="text/event-stream", headers={"cache-control": "no-cache"})
        del self.headers["content-length"]
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(event: str, data: Any) -> None:
            body = f"event: {event}\ndata: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_disconnect)
            await self._produce(emit)
            tasks.cancel_scope.cancel()
        await send({"type": "http.response.body"})
