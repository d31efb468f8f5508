"""Mailboxes, replies and supervision.

Mailboxes are unbounded, so that actors in a cycle never wait for each other. The supervisor bounds the work
at the door instead.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from typing import Generic, TypeVar, cast

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from msgspec import Struct, field

from ..model.errors import Error
from .logs import log

T = TypeVar("T")
M = TypeVar("M")

_BURST = 8  # messages handled before other tasks get a turn
_SHORT_TURN, _LONG_TURN = 0.0008, 0.003  # seconds


class Promise(Generic[T]):
    """The reply to one message. Abandoning it does not undo what was asked."""

    __slots__ = ("_error", "_is_settled", "_value", "_wake")
    _value: T

    def __init__(self) -> None:
        self._is_settled = False
        self._wake: anyio.Event | None = None
        self._error: BaseException | None = None

    def keep(self, value: T) -> None:
        if not self._is_settled:
            self._value, self._is_settled = value, True
            if self._wake:
                self._wake.set()

    def fail(self, error: BaseException) -> None:
        if not self._is_settled:
            self._error = error
            self.keep(cast(T, None))

    def settle(self, outcome: T | Exception) -> None:
        if isinstance(outcome, Exception):
            self.fail(outcome)
        else:
            self.keep(outcome)

    async def result(self, event: type[anyio.Event] = anyio.Event) -> T:
        """For one waiter."""
        if not self._is_settled:
            self._wake = event()
            await self._wake.wait()
        if self._error:
            raise self._error
        return self._value


class Question(Struct, Generic[T], frozen=True, kw_only=True):
    """A message that is answered. An actor may pass `reply` on, for another to keep."""

    reply: Promise[T] = field(default_factory=Promise)


class Flush(Question[None], frozen=True):
    """Any actor answers it, once all earlier messages are handled."""


class Actor(ABC, Generic[M]):
    tasks: TaskGroup  # for slow work
    paces_callers = False  # those whom it answers do much before they next wait

    def __init__(self) -> None:
        self._send, self._receive = anyio.create_memory_object_stream[M](math.inf)
        self._queued = 0
        self._wake: anyio.Event | None = None
        self._event = anyio.Event
        self._closed = False

    @abstractmethod
    def handle(self, message: M) -> None:
        """Never waits. An exception that escapes restarts the actor."""

    @abstractmethod
    def reset(self, error: Error) -> None:
        """Drops what the store can give back, and fails whoever was waiting on it."""

    def tell(self, message: M) -> None:
        if self._closed:
            return _refuse(message, Error("the runtime is closed"))
        self._queued += 1
        self._send.send_nowait(message)
        if self._wake:
            self._wake.set()

    async def ask(self, question: Question[T]) -> T:
        self.tell(cast(M, question))
        return await question.reply.result(self._event)

    async def run(self) -> None:
        self._event = type(anyio.Event())  # this backend's own, so that it is not looked up for every message
        burst = 1 if self.paces_callers else _BURST
        try:
            while True:
                if self._queued:
                    started = time.perf_counter()
                    await anyio.lowlevel.checkpoint()
                    burst = _paced(burst, time.perf_counter() - started) if self.paces_callers else _BURST
                else:  # not `receive`, which would spend a turn of the loop before it starts to wait
                    self._wake = self._event()
                    await self._wake.wait()
                    self._wake = None
                for _ in range(min(burst, self._queued)):
                    self._supervise(self._receive.receive_nowait())
        finally:
            self._close()

    def _supervise(self, message: M) -> None:
        self._queued -= 1
        if isinstance(message, Flush):
            return message.reply.keep(None)
        try:
            self.handle(message)
        except Exception as cause:
            name = type(self).__name__
            log(logging.ERROR, "actor restarted", actor=name, error=type(cause).__name__)
            error = Error(f"the {name} actor failed and was restarted")
            error.__cause__ = cause
            _refuse(message, error)
            self.reset(error)

    def _close(self) -> None:
        self._closed = True
        error = Error("the runtime is closed")
        with self._send, self._receive:
            for _ in range(self._queued):
                _refuse(self._receive.receive_nowait(), error)
        self.reset(error)


def _paced(burst: int, turn: float) -> int:
    """As many answers as keep the loop's turns short.

    A turn that is long all the same is the application's own doing, and must not starve the actor.
    """
    fitting = min(burst + 1, int(burst * _SHORT_TURN / max(turn, 1e-6)), _BURST)
    return max(fitting, 1 + int(turn / _LONG_TURN))


def _refuse(message: object, error: Error) -> None:
    if isinstance(message, Question):
        message.reply.fail(error)
