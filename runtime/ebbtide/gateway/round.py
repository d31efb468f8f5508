"""The events of one streamed model call. The reply is recorded before its last event goes out."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Json

from ..conversation.stream import MISSHAPEN
from ..formats.normalize import decoded
from . import sse
from .dialects.base import Dialect


class Round:
    def __init__(
        self,
        dialect: Dialect,
        record: Callable[[Json], Awaitable[bool]],
        recover: Callable[[object], Awaitable[bool]],
    ) -> None:
        """Both callables tell whether another round is due."""
        self._dialect, self._record, self._recover = dialect, record, recover
        self._accumulator = dialect.format.accumulator()
        self._ended = self.goes_on = False

    async def take(self, raw: bytes) -> bytes:
        """What the caller gets for this event."""
        data = sse.data_of(raw)
        if data == sse.DONE:
            await self.end()
        if self._ended or not data:
            return b"" if self.goes_on else raw
        try:
            self._accumulator.feed(event := decoded(data))
            shown, is_last = self._dialect.shown(event), self._dialect.is_last(event)
        except (InvalidMessage, *MISSHAPEN):  # the rest passes as it is, and is not recorded
            self._ended = True
            return raw
        if self._accumulator.error:
            self._ended = True
            if not self._accumulator.text() and await self._recover(self._accumulator.error):
                self._dialect.next_round(None)
                self.goes_on = True
                return b""
        elif is_last:
            await self.end()
        return b"" if shown is None else raw if shown is event else sse.encode(shown)

    async def end(self) -> None:
        """A stream that was cut is not recorded. The caller's next list says what it made of it."""
        if not self._ended:
            self._ended = True
            with suppress(*MISSHAPEN):
                if whole := self._accumulator.whole():
                    self.goes_on = await self._record(whole)
