"""The gateway on a port: an ASGI application that reaches one upstream."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct, structs

from ebbtide_actors.model.errors import Error
from ebbtide_actors.model.policy import Policy

from ..extras import needs_extra
from ..runtime import Runtime
from .gateway import Gateway, refusal, too_large
from .http import MAX_BODY_BYTES, Answer, Call, for_caller

with needs_extra("serve"):
    import aiohttp
    import uvicorn
    from yarl import URL

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Emit = Callable[[Message], Awaitable[None]]

_VARIABLE = "EBBTIDE_SERVE"  # how the settings reach uvicorn's workers
_CONNECT_SECONDS, _SHUTDOWN_SECONDS = 30, 30
_IDLE_SECONDS = 120  # longer than clients keep a connection, so that none is closed as it is being used again


class Config(Struct, frozen=True, kw_only=True):
    upstream: str
    store: str
    window: int | None = None
    economy: bool = False
    provider: str | None = None
    summarize: bool = False
    retention: float | None = None


def serve(config: Config, host: str, port: int, workers: int) -> None:
    os.environ[_VARIABLE] = msgspec.json.encode(config).decode()
    uvicorn.run(
        f"{__name__}:Server",
        factory=True,
        interface="asgi3",
        host=host,
        port=port,
        workers=workers,
        lifespan="on",
        access_log=False,  # a query may hold a credential
        server_header=False,
        date_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        timeout_worker_healthcheck=_SHUTDOWN_SECONDS,
    )


class Server:
    _gateway: Gateway
    _client: aiohttp.ClientSession

    def __init__(self) -> None:
        self._config = msgspec.json.decode(os.environ[_VARIABLE], type=Config)
        parts = urlsplit(self._config.upstream)
        self._origin, self._base = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")

    async def __call__(self, scope: Message, receive: Receive, emit: Emit) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, emit)
        call = await self._read(scope, receive)
        if isinstance(call, Answer):
            return await _write(call, emit)
        if call:
            work = asyncio.create_task(self._respond(call, emit))
            leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
            leaving.add_done_callback(lambda _: work.cancel())
            try:
                with suppress(asyncio.CancelledError):
                    await work
            finally:
                leaving.cancel()

    async def _live(self, receive: Receive, emit: Emit) -> None:
        config = self._config
        await receive()
        client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(
                total=None, sock_connect=_CONNECT_SECONDS
            ),  # the caller has its own
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "content-type", "user-agent"),
            max_field_size=1 << 16,
        )
        try:
            async with client, Runtime(config.store, retention=config.retention) as runtime:
                policy = Policy.economy() if config.economy else Policy()
                self._client, self._gateway = (
                    client,
                    Gateway(
                        runtime,
                        window=config.window,
                        policy=policy,
                        provider=config.provider,
                        summarize=config.summarize,
                    ),
                )
                await emit({"type": "lifespan.startup.complete"})
                await receive()
        except Error as error:
            return await emit({"type": "lifespan.startup.failed", "message": f"ebbtide: {error}"})
        await emit({"type": "lifespan.shutdown.complete"})

    async def _read(self, scope: Message, receive: Receive) -> Call | Answer | None:
        """None if the caller has gone."""
        path = scope["raw_path"].decode("latin-1")
        headers = [
            (name.decode("latin-1"), value.decode(errors="replace")) for name, value in scope["headers"]
        ]
        whole = path if f"{path}/".startswith(f"{self._base}/") else self._base + path
        call = Call(
            scope["method"], self._origin, whole, scope["query_string"].decode("latin-1"), headers, b""
        )
        if not path.startswith("/") or ".." in unquote(path).replace("\\", "/").split("/"):
            return refusal(call, 400, "the path must lie under the upstream's")
        chunks, size, stated = list[bytes](), 0, call.header("content-length")
        while max(size, int(stated or 0)) <= MAX_BODY_BYTES:
            if (message := await receive())["type"] != "http.request":
                return None
            chunks.append(message["body"])
            size += len(message["body"])
            if not message["more_body"]:
                return structs.replace(call, body=b"".join(chunks))
        return too_large(call)

    async def _respond(self, call: Call, emit: Emit) -> None:
        try:
            answer = await self._gateway._answer(call, self._send)
        except (aiohttp.ClientError, TimeoutError) as error:  # its text may quote the URL's credential
            status = 504 if isinstance(error, TimeoutError) else 502
            answer = refusal(call, status, f"the upstream did not answer ({type(error).__name__})")
        with suppress(
            aiohttp.ClientError
        ):  # an answer that is left unfinished cuts the caller's connection too
            await _write(answer, emit)

    async def _send(self, call: Call) -> Answer:
        response = await self._client.request(
            call.method,
            URL(call.url, encoded=True),
            headers=call.headers,
            data=call.body or None,
            allow_redirects=False,
        )
        chunks: AsyncIterator[bytes] = response.content.iter_any()

        async def close() -> None:
            response.release()  # this closes a connection whose body is unread

        return Answer(response.status, for_caller(response.headers.items()), chunks, close)


async def _write(answer: Answer, emit: Emit) -> None:
    headers = [(name.encode(), value.encode(errors="surrogateescape")) for name, value in answer.headers]
    whole = answer.body if isinstance(answer.body, bytes) else b""
    try:
        if isinstance(answer.body, bytes):
            headers.append((b"content-length", b"%d" % len(whole)))
        await emit({"type": "http.response.start", "status": answer.status, "headers": headers})
        if not isinstance(answer.body, bytes):
            async for chunk in answer.body:
                await emit({"type": "http.response.body", "body": chunk, "more_body": True})
        await emit({"type": "http.response.body", "body": whole})
    finally:
        await answer.close()
