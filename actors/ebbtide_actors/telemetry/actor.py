"""The telemetry actor: hands each event to its subscribers and to the log, and waits for neither."""

import logging

import msgspec

from ..kernel.logs import is_wanted, log
from ..kernel.mailbox import Actor
from ..model.errors import Error
from ..model.events import CompactionApplied, CompactionFailed, Event
from .subscription import Subscription

_LEVELS: dict[type[Event], int] = {CompactionFailed: logging.WARNING, CompactionApplied: logging.INFO}


class Telemetry(Actor[Event]):
    def __init__(self) -> None:
        super().__init__()
        self._subscribers: dict[str | None, set[Subscription]] = {}

    def subscribe(self, subscription: Subscription) -> None:
        self._subscribers.setdefault(subscription.conversation, set()).add(subscription)

    def unsubscribe(self, subscription: Subscription) -> None:
        subscription.end()
        group = self._subscribers.get(subscription.conversation, set())
        group.discard(subscription)
        if not group:
            self._subscribers.pop(subscription.conversation, None)

    def publish(self, event: Event) -> None:
        if self._subscribers or is_wanted(_LEVELS.get(type(event), logging.DEBUG)):
            self.tell(event)

    def handle(self, message: Event) -> None:
        for scope in (None, message.conversation):
            for subscription in self._subscribers.get(scope, ()):
                subscription.offer(message)
        level = _LEVELS.get(type(message), logging.DEBUG)
        if is_wanted(level):
            fields = msgspec.to_builtins(message)
            # In a log line, `level` is the line's own.
            log(
                level,
                type(message).__name__,
                **{"budget_level" if k == "level" else k: v for k, v in fields.items()},
            )

    def reset(self, error: Error) -> None:
        if self._closed:
            for group in self._subscribers.values():
                for subscription in group:
                    subscription.end()
