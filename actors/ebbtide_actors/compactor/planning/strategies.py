"""The four strategies, cheapest first. Each is a pure function from a draft to a draft."""

from collections.abc import Callable

from msgspec import Struct, structs

from ...budget.rules import result_cap
from ...model import previews
from ...model.message import Shown
from ...model.policy import Policy
from ...model.setup import Setup
from ...model.view import Answer, Snapshot, Step, Summary, opening_length
from .allowance import Room, first_unread, legal_cut, turn_cut

_WORTH_CLEARING = 100  # tokens


class Draft(Struct, frozen=True, kw_only=True):
    """A compaction in the making: the snapshot's `steps`, some shortened, the first `cut` folded."""

    snapshot: Snapshot
    setup: Setup
    room: Room
    now: float
    pointer: previews.Pointer
    hint: str
    shows_handles: bool = True  # false where no store stands behind them
    steps: tuple[Step, ...]
    tail: int
    cut: int = 0
    summary: Summary | None = None
    applied: tuple[str, ...] = ()

    def after(self, strategy: str, **changes: object) -> "Draft":
        return structs.replace(self, applied=tuple(dict.fromkeys((*self.applied, strategy))), **changes)

    def folds_something(self, cut: int) -> bool:
        fresh = self.steps[max(self.cut, opening_length(self.steps)) : cut]
        return any(not step.digested for step in fresh)


def _shorten(draft: Draft, strategy: str, stop: int, shown: Callable[[Step, Answer], Shown | None]) -> Draft:
    steps, changed = list(draft.steps), False
    for position in range(draft.cut, stop):
        step = steps[position]
        answers = tuple(
            structs.replace(answer, shown=new) if (new := shown(step, answer)) else answer
            for answer in step.answers
        )
        if answers != step.answers:
            steps[position], changed = step.changed(answers=answers), True
    return draft.after(strategy, steps=tuple(steps)) if changed else draft


def truncate_large_outputs(draft: Draft) -> Draft:
    cap = result_cap(draft.snapshot, draft.setup)
    size = previews.preview_size(cap, draft.setup)

    def shown(_: Step, answer: Answer) -> Shown | None:
        entry = None if answer.shown else answer.entry
        if entry and previews.is_large(entry, answer.slot, cap, draft.setup):
            return previews.preview(entry, answer.slot, size, draft.setup, draft.pointer)
        return None

    return _shorten(draft, "truncate_large_outputs", len(draft.steps), shown)


def drop_old_turns(draft: Draft) -> Draft:
    """Turns that the tail has room for stay, unless the caller asked for fewer than the default."""
    turns = draft.setup.policy.keep_turns
    cut = turn_cut(draft.steps, turns)
    cut = _within_summary(draft, cut if turns < Policy().keep_turns else min(cut, draft.tail))
    return draft.after("drop_old_turns", cut=cut) if draft.folds_something(cut) else draft


def clear_aged_read_results(draft: Draft) -> Draft:
    policy = draft.setup.policy

    def shown(step: Step, answer: Answer) -> Shown | None:
        entry = answer.entry
        if step.kind != "reply" or not entry or answer.load.tokens < _WORTH_CLEARING:
            return None
        aged = draft.now - entry.stamp.at >= policy.tool_result_max_age
        if not aged or not policy.is_read_tool(step.calls[answer.call].name):
            return None
        line = f"[An old result was cleared; {draft.pointer(entry, answer.slot)}]"
        return Shown(line, draft.setup.count(line))

    return _shorten(draft, "clear_aged_read_results", min(draft.tail, first_unread(draft.steps)), shown)


def llm_summarize(draft: Draft) -> Draft:
    """Folds all before the tail. The narrative is ready or absent: nothing here calls a model."""
    cut = max(draft.cut, _within_summary(draft, draft.tail))
    if draft.summary and draft.summary.upto > draft.snapshot.narrated and cut:
        return draft.after("llm_summarize", cut=cut)
    return draft.after("drop_old_turns", cut=cut) if draft.folds_something(cut) else draft


def _within_summary(draft: Draft, cut: int) -> int:
    """Stops a fold where the summary ends, if the target allows, so that the narrative covers all of it."""
    if (summary := draft.summary) is None or summary.upto <= draft.snapshot.folded:
        return cut
    beyond = (at for at in range(cut) if any(e.index >= summary.upto for e in draft.steps[at].all_entries()))
    covered = legal_cut(draft.steps, next(beyond, cut))
    room = draft.room
    return covered if room.total(draft.steps[covered:]) + room.checkpoint <= room.target else cut


Strategy = Callable[[Draft], Draft]
STRATEGIES: tuple[Strategy, ...] = (
    truncate_large_outputs,
    drop_old_turns,
    clear_aged_read_results,
    llm_summarize,
)
