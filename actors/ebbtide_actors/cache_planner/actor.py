"""The cache planner: owns each conversation's last request, the TTL, and what pauses teach about it."""

import random
from collections.abc import Callable

from ..budget.rules import reserve
from ..kernel.mailbox import Actor
from ..messages import Admitted, CompactFirst, Forget, Lessons, Measured, Planned
from ..model.errors import Error
from ..model.events import CacheMissed, Event
from ..model.usage import Sent
from . import rules


class CachePlanner(Actor[Admitted | Measured | Forget]):
    paces_callers = True  # they go on into an SDK

    def __init__(self, publish: Callable[[Event], None], clock: Callable[[], float]) -> None:
        super().__init__()
        self._publish, self._clock = publish, clock
        self._last: dict[str, Sent] = {}
        self._tickets = random.Random()  # its own, since applications seed the shared one

    def handle(self, message: Admitted | Measured | Forget) -> None:
        match message:
            case Admitted():
                message.reply.keep(self._plan(message))
            case Measured(session, meter, sent, report, calibration, output, limit):
                cause = rules.missed(meter, sent, report)
                events: list[Event] = [CacheMissed(session.name, cause)] if cause else []
                message.reply.keep(
                    Lessons(calibration, output, rules.long_ttl_gain(meter, sent, report), events, limit)
                )
            case Forget(name):
                self._last.pop(name, None)

    def reset(self, error: Error) -> None:
        self._last.clear()

    def _plan(self, request: Admitted) -> Planned | CompactFirst:
        name, setup, snapshot = request.session.name, request.session.setup, request.snapshot
        gauged, now, last = request.gauged, self._clock(), rules.latest(self._last.get(name), snapshot)
        expired = rules.has_expired(last, now)
        if expired and not request.refusals and gauged.fill > setup.policy.target_ratio:
            return CompactFirst("cache-expired")
        cache = rules.plan(snapshot.meter, setup, gauged.expected)
        sent = self._last[name] = Sent(
            self._tickets.getrandbits(48) + 1,
            now,
            snapshot.revision,
            snapshot.length,
            snapshot.epoch,
            snapshot.generation,
            snapshot.compactions,
            setup.fingerprints,
            gauged.counted,
            snapshot.spent_reasoning,
            gauged.tokens,
            reserve(snapshot, setup),
            rules.lifetime(cache, setup),
        )
        if last and last.forecast >= setup.cache.minimum and (cause := rules.broken_by(last, sent)):
            self._publish(CacheMissed(name, "expired" if expired else cause))
        return Planned(gauged, cache, sent)
