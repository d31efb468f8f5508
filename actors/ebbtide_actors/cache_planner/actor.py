"""The cache planner: remembers each conversation's last request, and plans the next against it."""

import random
from collections.abc import Callable

from msgspec import Struct

from ..budget.rules import Gauge
from ..kernel.mailbox import Actor, Forget, Promise
from ..model.errors import Error
from ..model.events import CacheMissed, Event
from ..model.usage import Meter, Report, Sent
from ..model.view import Snapshot
from ..ports import Setup
from . import rules


class Planned(Struct, frozen=True):
    cache: rules.CachePlan
    sent: Sent


class PlanRequest(Struct, frozen=True):
    """Answered with None where the cache has expired and the view should be compacted first."""

    conversation: str
    snapshot: Snapshot
    setup: Setup
    reading: Gauge
    may_compact: bool
    reply: Promise[Planned | None]


class Reported(Struct, frozen=True):
    conversation: str
    before: Meter
    sent: Sent
    report: Report


class CachePlanner(Actor[PlanRequest | Reported | Forget]):
    def __init__(self, publish: Callable[[Event], None], clock: Callable[[], float]) -> None:
        super().__init__()
        self._publish, self._clock = publish, clock
        self._last: dict[str, Sent] = {}
        self._tickets = random.Random()  # its own, since applications seed the shared one

    def handle(self, message: PlanRequest | Reported | Forget) -> None:
        if isinstance(message, PlanRequest):
            message.reply.keep(self._plan(message))
        elif isinstance(message, Forget):
            self._last.pop(message.conversation, None)
        elif cause := rules.missed(message.before, message.sent, message.report):
            self._publish(CacheMissed(message.conversation, cause))

    def last_revision(self, conversation: str) -> int:
        """The revision that this process's latest request held."""
        return last.revision if (last := self._last.get(conversation)) else 0

    def reset(self, error: Error) -> None:
        self._last.clear()

    def _plan(self, request: PlanRequest) -> Planned | None:
        snapshot, setup, reading, now = request.snapshot, request.setup, request.reading, self._clock()
        last = rules.latest(self._last.get(request.conversation), snapshot)
        expired = rules.has_expired(last, now)
        if expired and request.may_compact and reading.pressure > setup.policy.target_ratio:
            return None
        cache = rules.plan(snapshot.meter, setup, reading.expected)
        sent = Sent(
            self._tickets.getrandbits(48) + 1,
            now,
            snapshot.revision,
            snapshot.length,
            snapshot.epoch,
            snapshot.generation,
            snapshot.compactions,
            setup.frame,
            reading.counted,
            snapshot.spent_reasoning,
            reading.tokens,
            setup.reserve,
            rules.lifetime(cache, setup),
        )
        self._last[request.conversation] = sent
        if last and last.forecast >= setup.cache.minimum and (cause := rules.broken_by(last, sent)):
            self._publish(CacheMissed(request.conversation, "expired" if expired else cause))
        return Planned(cache, sent)
