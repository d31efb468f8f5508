"""The budget monitor: owns each conversation's level, the hard limit, and what usage teaches about counts."""

from collections.abc import Callable

from ..kernel.mailbox import Actor
from ..messages import Admit, Admitted, Changed, Forget, Measure, Measured, Refused, Threshold, Truncated
from ..model.errors import Error
from ..model.events import BudgetLevelChanged, Event, Level
from ..model.usage import Calibration
from . import rules

Message = Changed | Truncated | Forget | Admit | Measure | Refused


class BudgetMonitor(Actor[Message]):
    def __init__(
        self,
        publish: Callable[[Event], None],
        to_planner: Callable[[Admitted | Measured | Forget], None],
        to_compactor: Callable[[Threshold | Truncated | Forget], None],
    ) -> None:
        super().__init__()
        self._publish, self._to_planner, self._to_compactor = publish, to_planner, to_compactor
        self._levels: dict[str, Level] = {}

    def handle(self, message: Message) -> None:
        match message:
            case Changed():
                self._watch(message)
            case Admit(session, snapshot, refusals):
                gauged = rules.gauge(snapshot, session.setup)
                if refusal := rules.refusal(snapshot, session.setup, gauged, refusals):
                    message.reply.settle(refusal)
                else:
                    self._to_planner(Admitted(session, snapshot, refusals, gauged, reply=message.reply))
            case Measure(session, meter, sent, report):
                learned = rules.calibrate(meter.calibration, session.setup, sent, report.occupancy)
                if cut := rules.silent_cut(meter, session.setup, sent, report.occupancy):
                    learned = Calibration()  # what it learned came from prompts that were cut
                output = rules.in_our_tokens(learned, session.setup, report.usage.output_tokens)
                self._to_planner(
                    Measured(session, meter, sent, report, learned, output, cut, reply=message.reply)
                )
            case Refused(session, snapshot, sent, overflow, checksum):
                message.reply.keep(rules.lesson_of(snapshot, session.setup, sent, overflow, checksum))
            case Truncated():
                self._to_compactor(message)
            case Forget(name):
                self._levels.pop(name, None)
                self._to_planner(message)
                self._to_compactor(message)

    def reset(self, error: Error) -> None:
        self._levels.clear()

    def _watch(self, news: Changed) -> None:
        name, setup = news.session.name, news.session.setup
        gauged, previous = rules.gauge(news.snapshot, setup), self._levels.get(name, "ok")
        level = self._levels[name] = rules.level(news.snapshot, setup, gauged)
        if level != previous:
            self._publish(BudgetLevelChanged(name, level, previous, gauged.tokens, gauged.budget))
        if level != "ok" or previous != "ok":
            self._to_compactor(Threshold(news.session, news.snapshot, level, gauged.tokens))
