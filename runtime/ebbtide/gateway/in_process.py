"""The gateway as an HTTP client, for an SDK's `http_client=`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel
from anyio.lowlevel import EventLoopToken

from ebbtide_actors.model.errors import Error

from ..extras import needs_extra
from .dialects import dialect_of
from .gateway import refusal
from .http import NAME_HEADER, Answer, Call, Send, for_caller

with needs_extra("gateway"):
    import httpx2

Core = Callable[[Call, Send], Awaitable[Answer]]

# These shape the connection to the upstream. The other options shape the caller's requests.
_OF_THE_CONNECTION = (
    "transport",
    "mounts",
    "proxy",
    "verify",
    "cert",
    "trust_env",
    "http1",
    "http2",
    "limits",
)
_AS_THE_SDKS = {"timeout": httpx2.Timeout(600, connect=5), "follow_redirects": True}
_CLOSE_SECONDS = 5


def async_client(core: Core, options: dict[str, Any]) -> httpx2.AsyncClient:
    transport = _AsyncTransport(core, options)
    return httpx2.AsyncClient(transport=transport, **_callers(options))


def sync_client(core: Core, token: Callable[[], EventLoopToken], options: dict[str, Any]) -> httpx2.Client:
    return httpx2.Client(transport=_SyncTransport(_AsyncTransport(core, options), token), **_callers(options))


def _callers(options: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in options.items() if key not in _OF_THE_CONNECTION}
    return (
        _AS_THE_SDKS | kept | {"trust_env": False}
    )  # a proxy from the environment would go round the gateway


def _call(request: httpx2.Request, body: bytes) -> Call:
    url = request.url
    path, _, query = url.raw_path.decode().partition("?")
    origin = f"{url.scheme}://{url.netloc.decode()}"
    return Call(request.method, origin, path, query, request.headers.multi_items(), body)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, chunks: AsyncIterator[bytes], close: Callable[[], Awaitable[object]]) -> None:
        self._chunks, self._close = chunks, close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
            await self._close()


class _AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, core: Core, options: dict[str, Any]) -> None:
        connection = {key: value for key, value in options.items() if key in _OF_THE_CONNECTION}
        limits: dict[str, Any] = {
            "limits": httpx2.Limits(max_connections=1_000, max_keepalive_connections=100)
        }
        self._core, self._upstream = core, httpx2.AsyncClient(**limits | connection)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if not dialect_of(request.method, request.url.path):  # an upload stays a stream
            request.headers.pop(NAME_HEADER, None)
            passed = await self._upstream.send(request, stream=True)
            assert isinstance(passed.stream, httpx2.AsyncByteStream)
            return httpx2.Response(passed.status_code, headers=passed.headers, stream=passed.stream)
        answer = await self._core(
            _call(request, await request.aread()), partial(self._send, request.extensions)
        )
        return _response(answer)

    async def _send(self, extensions: Any, call: Call) -> Answer:
        request = httpx2.Request(
            call.method, call.url, headers=call.headers, content=call.body, extensions=extensions
        )
        response = await self._upstream.send(request, stream=True)
        headers = for_caller(response.headers.multi_items())
        return Answer(response.status_code, headers, response.aiter_bytes(), response.aclose)

    async def aclose(self) -> None:
        await self._upstream.aclose()


def _response(answer: Answer) -> httpx2.Response:
    if isinstance(answer.body, bytes):
        return httpx2.Response(answer.status, headers=answer.headers, stream=httpx2.ByteStream(answer.body))
    return httpx2.Response(answer.status, headers=answer.headers, stream=_Body(answer.body, answer.close))


class _SyncTransport(httpx2.BaseTransport):
    """Hands each call to the runtime's event loop, and waits for it."""

    def __init__(self, inner: _AsyncTransport, token: Callable[[], EventLoopToken]) -> None:
        self._inner, self._token = inner, token

    def _checked_token(self) -> EventLoopToken:
        token = self._token()
        with suppress(anyio.NoEventLoopError):
            if anyio.lowlevel.current_token().native_token is token.native_token:
                raise Error("a sync client would block the runtime's event loop; call it from another thread")
        return token

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        try:
            token = self._checked_token()
        except Error as error:  # an SDK would report an exception as a connection error
            return _response(refusal(_call(request, b""), 500, str(error)))
        response = anyio.from_thread.run(self._inner.handle_async_request, request, token=token)
        if not isinstance(response.stream, httpx2.SyncByteStream):
            response.stream = _SyncBody(response.stream, token)
        return response

    def close(self) -> None:
        with suppress(Error):  # SDKs close their clients whenever they are collected
            anyio.from_thread.run(self._inner.aclose, token=self._checked_token())


class _SyncBody(httpx2.SyncByteStream):
    def __init__(self, inner: httpx2.AsyncByteStream, token: EventLoopToken) -> None:
        self._inner, self._chunks, self._token = inner, aiter(inner), token

    async def _next(self) -> bytes | None:
        return await anext(self._chunks, None)

    def __iter__(self) -> Iterator[bytes]:
        while (chunk := anyio.from_thread.run(self._next, token=self._token)) is not None:
            yield chunk

    def close(self) -> None:
        anyio.from_thread.run(self._inner.aclose, token=self._token)
