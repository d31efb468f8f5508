"""HTTP as the gateway sees it, whichever library carries it."""

import hashlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from urllib.parse import parse_qsl

from msgspec import Struct

Headers = list[tuple[str, str]]  # names in lower case

NAME_HEADER = "ebbtide-conversation"
MAX_BODY_BYTES = 64 * 1024 * 1024

# These speak of one connection, or of a body's bytes as they were before the gateway.
_OF_ONE_HOP = frozenset(
    (
        *("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "upgrade"),
        *("transfer-encoding", "expect", "host", "content-length", "accept-encoding", NAME_HEADER),
    )
)
_CREDENTIAL = re.compile(r"auth|key|token|secret|credential|passw|jwt|bearer")
_NO_CREDENTIAL = re.compile(r"idempoten|websocket|ratelimit|tokens")


class Call(Struct, frozen=True):
    method: str
    origin: str
    path: str
    query: str
    headers: Headers
    body: bytes

    @property
    def url(self) -> str:
        return f"{self.origin}{self.path}{'?' * bool(self.query)}{self.query}"

    def header(self, name: str) -> str:
        return _first(self.headers, name)

    def scope(self) -> bytes:
        """Stands for who is calling which server. Cookies rotate, so they are the last resort."""
        fields = (*self.headers, *parse_qsl(self.query))
        given = {
            value.split()[-1] for name, value in fields if value.strip() and _is_credential(name.lower())
        }
        parts = (self.origin, *(sorted(given) or [self.header("cookie")]))
        return hashlib.sha256("\n".join(parts).encode(errors="replace")).digest()


def _first(headers: Headers, name: str) -> str:
    return next((value for key, value in headers if key == name), "")


def _is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name)) and not _NO_CREDENTIAL.search(name)


async def _nothing() -> None:
    pass


class Answer(Struct, frozen=True):
    """Whoever gets one must await `close`. Its body is not compressed."""

    status: int
    headers: Headers
    body: bytes | AsyncIterator[bytes]
    close: Callable[[], Awaitable[object]] = _nothing

    def header(self, name: str) -> str:
        return _first(self.headers, name)

    async def read(self) -> bytes:
        try:
            return self.body if isinstance(self.body, bytes) else b"".join([c async for c in self.body])
        finally:
            await self.close()


Send = Callable[[Call], Awaitable[Answer]]


def for_upstream(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name, value) for name, value in headers if name not in _OF_ONE_HOP]


def for_caller(headers: Iterable[tuple[str, str]]) -> Headers:
    lowered = ((name.lower(), value) for name, value in headers)
    return [pair for pair in for_upstream(lowered) if pair[0] != "content-encoding"]
