"""Passes a provider's events straight through, and records the reply that they add up to."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

import anyio

from ebbtide_actors.model.errors import Error, InvalidMessage

from ..formats.base import INTERRUPTED, Response
from ..formats.normalize import repaired
from .reply import Reply, record
from .request import Request, receipt_of
from .session import Session

E = TypeVar("E")
Retry = Callable[[Request, Any], Awaitable[tuple[Request, AsyncIterable[E]] | None]]

_SAVE_SECONDS, _CLOSE_SECONDS = 30, 5
MISSHAPEN = (LookupError, TypeError, AttributeError)
# By name, since the HTTP libraries are the application's and not ours to import.
_BROKEN_CONNECTION = {
    *("OSError", "EOFError", "TransportError", "APIConnectionError", "StreamError", "ClientPayloadError"),
    *("ClientConnectionError", "BrokenResourceError", "ClosedResourceError", "EndOfStream", "IncompleteRead"),
}


class Stream(Generic[E]):
    """A provider's events, passed on unchanged and at once. From `stream` or `complete_stream`.

    Leaving the block, by cancellation too, closes the upstream and stores the text so far. Iterating raises
    what the upstream raises, `InvalidMessage` for another format's event, and at its end as `record` does.
    """

    def __init__(
        self, session: Session, request: Request, events: AsyncIterable[E], retry: "Retry[E] | None" = None
    ) -> None:
        self._session, self._retry = session, retry
        self._reply: Reply | None = None
        self._ended = False
        self._begin(request, events)

    def _begin(self, request: Request, events: AsyncIterable[E]) -> None:
        self._request, self._wire = request, receipt_of(request, self._session).session.wire
        self._source, self._events = events, aiter(events)
        self._accumulator = self._wire.format.accumulator()
        self._feed = self._accumulator.feed

    @property
    def error(self) -> Any:
        """The provider's error, if it sent one; `recover` takes it."""
        return self._accumulator.error

    @property
    def reply(self) -> Reply:
        """The reply. Raises `Error` before the stream has ended, or after a provider's error."""
        if self._reply is None:
            raise Error(
                "the provider sent an error; see stream.error" if self.error else "there is no reply yet"
            )
        return self._reply

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            await self._end()
        except Error:
            if error is None:  # else the caller's own exception matters more
                raise
        finally:
            await self._close()

    async def _close(self) -> None:
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
            for upstream in {id(item): item for item in (self._events, self._source)}.values():
                close = getattr(upstream, "aclose", None) or getattr(upstream, "close", None)
                with suppress(Exception):
                    if close and inspect.isawaitable(closing := close()):
                        await closing

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> E:
        try:
            event = await self._events.__anext__()
        except StopAsyncIteration:
            await self._end()
            raise
        except Exception as error:
            if _BROKEN_CONNECTION.isdisjoint(kind.__name__ for kind in type(error).__mro__):
                self._accumulator.error = error
            if await self._starts_over():
                return await self.__anext__()
            raise
        try:
            self._feed(event)
        except MISSHAPEN as error:
            raise self._foreign() from error
        if self._accumulator.error and await self._starts_over():
            return await self.__anext__()
        return event

    async def _starts_over(self) -> bool:
        """Some providers refuse a request only within its stream."""
        if not (self._retry and self.error) or self._accumulator.text():
            return False
        if again := await self._retry(self._request, self.error):
            await self._close()
            self._begin(*again)
        return bool(again)

    def _foreign(self) -> InvalidMessage:
        self._ended = True
        return InvalidMessage(f"event: not an event of the {self._wire.format.name} format, or out of order")

    async def _end(self) -> None:
        if self._ended or self.error:
            return
        self._ended = True
        try:
            response = self._response()
        except MISSHAPEN as error:
            raise self._foreign() from error
        with anyio.fail_after(_SAVE_SECONDS, shield=True):
            self._reply = await record(self._session, self._request, response)

    def _response(self) -> Response:
        if whole := self._accumulator.whole():
            return self._wire.read_response(whole)
        text = repaired(self._accumulator.text())
        said = [self._wire.format.text_message("assistant", text)] if text.strip() else []
        return Response(said, INTERRUPTED, self._accumulator.usage(), "interrupted")
