"""When the compactor starts what, for one conversation. It is pure: signals go in, and tasks come out.

Theory of operation. While the conversation is past the warning mark, a `Pressure` stands, and every signal
is followed by a look at what is due. Two machines run side by side:

    summary   NONE ─a summariser is set─▶ RUNNING ─▶ DONE, or on failure RESTING ─its rest is over─▶ RUNNING
    fold      IDLE ─past the compact mark, no summary or demand running─▶ RUNNING ─▶ SPENT ─growth─▶ RUNNING

DONE and SPENT speak of one generation of the view, and lapse with it. A caller's demand is never held back
by this schedule, so a request at the hard limit does not wait for the summariser.
"""

from enum import Enum
from functools import partial

from msgspec import Struct, structs

from ..model.events import Level

LEAST_SAVING = 0.03  # of the budget; less does not pay for rewriting the cache
_WARM_EVERY = 4_000  # tokens; less is quicker done than handed to a thread
_LONGEST_REST = 300.0

Task = Enum("Task", "ANNOUNCE SUMMARY STANDBY WARM FOLD DEMAND INDEX")
SummaryState = Enum("SummaryState", "NONE RUNNING DONE RESTING")
FoldState = Enum("FoldState", "IDLE RUNNING SPENT")


class Pressure(Struct, frozen=True):
    generation: int
    level: Level
    tokens: int
    budget: int
    lacks_summary: bool  # a summariser is set, and this generation has no summary yet


class Demanded(Struct, frozen=True):
    generation: int


class Summarised(Struct, frozen=True):
    generation: int
    failed: bool
    on_demand: bool = False


class Ended(Struct, frozen=True):
    task: Task
    generation: int  # for which it was started


Signal = Pressure | Demanded | Summarised | Ended | None  # None: no compaction is called for any more


class Schedule(Struct, frozen=True, kw_only=True):
    generation: int = -1
    pressure: Pressure | None = None
    summary: SummaryState = SummaryState.NONE
    fold: FoldState = FoldState.IDLE
    demands: int = 0
    announced: bool = False  # for this generation, as is the next
    stood_by: bool = False
    refold_at: int = 0  # tokens, while SPENT
    warming: bool = False
    warmed_at: int = 0  # tokens
    failures: int = 0  # of the summariser, in a row
    rest: tuple[float, int] = (0.0, 0)  # while RESTING: the time, or else the generation, of the next try


def rest_seconds(failures: int) -> float:
    return min(2.0 ** min(failures, 16), _LONGEST_REST)


def step(schedule: Schedule, signal: Signal, now: float) -> tuple[Schedule, list[Task]]:
    if isinstance(signal, Pressure | Demanded) and signal.generation != schedule.generation:
        schedule = _next_generation(schedule, signal.generation)
    schedule = _after(schedule, signal, now)
    due = _due(schedule, now)
    if not schedule.announced and (schedule.pressure or isinstance(signal, Demanded)):
        due.insert(0, Task.ANNOUNCE)
    for task in due:
        schedule = _started(schedule, task)
    return schedule, due


def _next_generation(old: Schedule, generation: int) -> Schedule:
    summary = SummaryState.NONE if old.summary is SummaryState.DONE else old.summary
    fold = FoldState.IDLE if old.fold is FoldState.SPENT else old.fold
    afresh = {"pressure": None, "announced": False, "stood_by": False, "warmed_at": 0}
    return structs.replace(old, generation=generation, summary=summary, fold=fold, **afresh)


def _after(old: Schedule, signal: Signal, now: float) -> Schedule:
    changed = partial(structs.replace, old)
    match signal:
        case None | Pressure():
            return changed(pressure=signal)
        case Demanded():
            return changed(demands=old.demands + 1)
        case Summarised(generation, failed, on_demand):
            state = SummaryState.DONE if generation == old.generation else SummaryState.NONE
            if on_demand and old.summary is SummaryState.RUNNING:
                state = old.summary
            elif failed:
                state = SummaryState.RESTING
            rest = now + rest_seconds(old.failures), generation + 2 ** min(old.failures, 4)
            return changed(summary=state, failures=old.failures + 1 if failed else 0, rest=rest)
        case Ended(Task.FOLD, generation):
            return changed(fold=FoldState.SPENT if generation == old.generation else FoldState.IDLE)
        case Ended(Task.DEMAND):
            return changed(demands=old.demands - 1)
        case Ended(Task.WARM):
            return changed(warming=False)
    return old


def _due(s: Schedule, now: float) -> list[Task]:
    if (pressure := s.pressure) is None:
        return []
    rested = s.summary is SummaryState.RESTING and (now >= s.rest[0] or s.generation >= s.rest[1])
    summarise = pressure.lacks_summary and (s.summary is SummaryState.NONE or rested)
    summarising = summarise or s.summary is SummaryState.RUNNING
    may_fold = s.fold is FoldState.IDLE or (s.fold is FoldState.SPENT and pressure.tokens >= s.refold_at)
    fold = pressure.level != "warning" and may_fold and not summarising and not s.demands
    folding = fold or s.fold is FoldState.RUNNING or s.demands > 0  # a fold warms for itself
    conditions = {
        Task.SUMMARY: summarise,
        Task.STANDBY: summarising and not s.stood_by,
        Task.WARM: not s.warming and not folding and pressure.tokens - s.warmed_at > _WARM_EVERY,
        Task.FOLD: fold,
    }
    return [task for task, holds in conditions.items() if holds]


def _started(old: Schedule, task: Task) -> Schedule:
    tokens, budget = (old.pressure.tokens, old.pressure.budget) if old.pressure else (0, 0)
    changes: dict[Task, dict[str, object]] = {
        Task.ANNOUNCE: {"announced": True},
        Task.SUMMARY: {"summary": SummaryState.RUNNING},
        Task.STANDBY: {"stood_by": True},
        Task.WARM: {"warming": True, "warmed_at": tokens},
        Task.FOLD: {"fold": FoldState.RUNNING, "refold_at": tokens + max(1, int(LEAST_SAVING * budget))},
    }
    return structs.replace(old, **changes[task])
