"""The budget monitor: tracks each conversation's level and wakes the compactor."""

from collections.abc import Callable

from msgspec import Struct

from ..kernel.mailbox import Actor, Forget
from ..model.errors import Error
from ..model.events import BudgetLevelChanged, Event, Level
from ..model.view import Snapshot
from ..ports import Setup
from . import rules


class Changed(Struct, frozen=True):
    conversation: str
    snapshot: Snapshot
    setup: Setup


class Threshold(Struct, frozen=True):
    """The conversation is past the warning mark, or has just come back under it."""

    conversation: str
    snapshot: Snapshot
    setup: Setup
    level: Level
    tokens: int


class BudgetMonitor(Actor[Changed | Forget]):
    def __init__(
        self, publish: Callable[[Event], None], threshold: Callable[[Threshold | Forget], None]
    ) -> None:
        super().__init__()
        self._publish, self._threshold = publish, threshold
        self._raised: dict[str, Level] = {}

    def handle(self, message: Changed | Forget) -> None:
        name = message.conversation
        previous = self._raised.pop(name, "ok")
        if isinstance(message, Forget):  # passed on from here, so that no threshold can come after it
            return self._threshold(message)
        reading = rules.gauge(message.snapshot, message.setup)
        level = rules.level(message.snapshot, message.setup, reading)
        if level != "ok":
            self._raised[name] = level
        if level != previous:
            self._publish(BudgetLevelChanged(name, level, previous, reading.tokens, reading.budget))
        if level != "ok" or previous != "ok":
            self._threshold(Threshold(name, message.snapshot, message.setup, level, reading.tokens))

    def reset(self, error: Error) -> None:
        self._raised.clear()
