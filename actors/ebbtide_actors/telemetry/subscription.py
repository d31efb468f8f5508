"""One subscriber's bounded queue."""

from collections import deque
from typing import Self

import anyio
import anyio.lowlevel

from ..model.events import Event, Lagged

CAPACITY = 256


class Subscription:
    """An async iterator of events. It ends when the subscriber leaves or the runtime closes."""

    def __init__(self, types: tuple[type[Event], ...], conversation: str | None) -> None:
        self.types, self.conversation = types or (Event,), conversation
        self._events: deque[Event] = deque(maxlen=CAPACITY)
        self._missed = 0
        self._ended = False
        self._wake: anyio.Event | None = None

    def offer(self, event: Event) -> None:
        if isinstance(event, self.types):
            self._missed += len(self._events) == CAPACITY
            self._events.append(event)
            if self._wake:
                self._wake.set()

    def end(self) -> None:
        self._ended = True
        if self._wake:
            self._wake.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not self._events:
            if self._ended:
                raise StopAsyncIteration
            if self._wake is None or self._wake.is_set():
                self._wake = anyio.Event()
            await self._wake.wait()
        if self._missed:
            missed, self._missed = self._missed, 0
            return Lagged(self.conversation or "", missed)
        return self._events.popleft()
