"""The telemetry actor: hands each event to its subscribers and to the log, and waits for neither."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from ..kernel.logs import is_wanted, log
from ..kernel.mailbox import Actor
from ..model.errors import Error
from ..model.events import CompactionApplied, CompactionFailed, Event, PassedThrough
from .subscription import Subscription

_LEVELS: dict[type[Event], int] = {
    CompactionFailed: logging.WARNING,
    PassedThrough: logging.WARNING,
    CompactionApplied: logging.INFO,
}


class _Subscribed(Struct, frozen=True):
    subscription: Subscription
    listens: bool


class Telemetry(Actor[Event | _Subscribed]):
    def __init__(self) -> None:
        super().__init__()
        self._subscribers: dict[str | None, set[Subscription]] = {}
        self._audience = 0  # counted by the senders, so that an event which nobody wants is never sent

    @contextmanager
    def subscribed(self, subscription: Subscription) -> Iterator[Subscription]:
        self._audience += 1
        self.tell(_Subscribed(subscription, True))
        try:
            yield subscription
        finally:
            self._audience -= 1
            self.tell(_Subscribed(subscription, False))
            subscription.end()

    def publish(self, event: Event) -> None:
        if self._audience or is_wanted(_LEVELS.get(type(event), logging.DEBUG)):
            self.tell(event)

    def handle(self, message: Event | _Subscribed) -> None:
        if isinstance(message, _Subscribed):
            scope = message.subscription.conversation
            group = self._subscribers.setdefault(scope, set())
            (group.add if message.listens else group.discard)(message.subscription)
            if not group:
                del self._subscribers[scope]
            return
        for scope in (None, message.conversation):
            for subscription in self._subscribers.get(scope, ()):
                subscription.offer(message)
        if is_wanted(level := _LEVELS.get(type(message), logging.DEBUG)):
            # In a log line, `level` is the line's own.
            fields = {
                "budget_level" if k == "level" else k: v for k, v in msgspec.to_builtins(message).items()
            }
            log(level, type(message).__name__, **fields)

    def reset(self, error: Error) -> None:
        for group in self._subscribers.values() if self._closed else ():
            for subscription in group:
                subscription.end()
