"""Writes the checkpoint and the evidence.

Room goes first to what cannot be had again. Each section takes up to its share, the evidence takes what is
left, and whatever the evidence does not need goes round the sections once more.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial

from msgspec import Struct

from ...kernel.threads import breathe
from ...model.message import Shown
from ...model.setup import Counter
from ...model.tags import wrap
from ...model.view import Step, Summary
from . import history, person, shapes, working_set
from .digest import PERSONS, Digest, Piece, Quote, Voice
from .fitting import ceiling, first_items, shortened
from .history import History
from .retention import current_request, forget, question_before, staying

# Of the checkpoint's cap.
QUOTE_SHARE = 0.3  # a longer goal or request stays in the view as its own message
SUMMARY_SHARE = 0.3
_PERSON, _PLAN_SHARE, _STATE_SHARE, _STANDING_SHARE = 0.8, 0.3, 0.06, 0.25
_LAST_SHARE = 0.35  # of what those leave, for the last replies
# Of the room that then remains, the evidence's included.
_OLDER_REPLIES, _LATEST_CALLS, _TELLING_CALLS, _CHATTER_SHARE, _NAMES = 0.04, 0.06, 0.12, 0.02, 0.07
_REPLIES: tuple[Voice, ...] = ("reply", "proposal")
_STANDING: tuple[Voice, ...] = ("operator", "instructions")
_CHATTER: tuple[Voice, ...] = ("chatter",)
_LAST_REPLIES = 3
_FEW_RECORDS = 1_500  # tokens; in less, results are worth more than the calls that got them
_LEAST_QUOTE = 40  # tokens


class Layout(Struct, frozen=True, kw_only=True):
    cap: int  # the checkpoint's
    room: float  # for the checkpoint and the evidence together
    most_evidence: float
    usual_room: float  # what the policy gives both, whatever limits this one compaction
    count: Counter
    hint: str
    shows_handles: bool
    summary: Summary | None
    summary_room: float
    states_request: bool  # no later request is in the view
    in_view: Collection[int]  # messages that stay in the view as themselves
    tail: Sequence[Step]


def write(digest: Digest, layout: Layout) -> tuple[Shown, Shown]:
    """The checkpoint and the evidence. The digest is left with what later ones may still use."""
    forget(digest, layout.usual_room)
    page = _Page(digest, layout)
    cap = layout.cap
    page.summary(min(layout.summary_room, page.left * 0.6))  # its room was promised to the summariser
    page.person(page.left * _PERSON)
    page.plans(cap * _PLAN_SHARE)
    page.state(max(cap * _STATE_SHARE, 60))
    page.quotes(_STANDING, min(cap * _STANDING_SHARE, page.left * 0.4))
    page.quotes(_REPLIES, page.left * _LAST_SHARE, _LAST_REPLIES)
    rest = layout.room - page.used
    page.newest(_REPLIES, rest * _OLDER_REPLIES)
    page.questions(rest * _OLDER_REPLIES)
    page.calls(rest * _LATEST_CALLS)
    page.newest(_CHATTER, rest * _CHATTER_SHARE)
    demand = working_set.Demand(digest, layout.tail)
    demand.show(page.history.render())
    page.telling_calls(demand, (rest - _FEW_RECORDS) * _TELLING_CALLS)

    room = min(layout.most_evidence, layout.room - page.used - min(page.left, rest * _NAMES))
    ranked = working_set.choose(digest, demand, layout.usual_room if layout.most_evidence else 0)
    render = partial(
        working_set.render, digest.notes, page.history.folders, shows_handles=layout.shows_handles
    )
    evidence, shown = first_items(ranked, render, room, layout.count)
    page.cap = min(cap, layout.room - evidence.tokens)
    if shown == len(ranked):
        page.person(cap)
        page.plans(cap)
        page.summary(cap)
        page.quotes(_STANDING, page.left * 0.5 + page.spent_on(_STANDING))
        page.newest(_REPLIES, page.left * 0.6)
        page.calls(page.left * 0.7)
        page.newest(_REPLIES + _CHATTER, page.left * 0.7)
    demand.show(f"{page.history.render()}\n{evidence.text}")
    return page.finish(demand.lacking(digest.names)), evidence


class _Page:
    """Chooses what the checkpoint holds. Each section may be asked again, with more room."""

    def __init__(self, digest: Digest, layout: Layout) -> None:
        self._digest, self._layout = digest, layout
        self._count = cache(layout.count)
        request = current_request(digest) if layout.states_request else None
        self.history = History(digest, request, layout.in_view, layout.hint, layout.shows_handles)
        self.cap = float(min(layout.cap, layout.room))
        self._costs: dict[object, int] = {"frame": layout.count(self.history.render()) + 12}
        self.used = self._costs["frame"]
        self._answers: set[tuple[int, str]] = set()  # these calls need no line of their own

    @property
    def left(self) -> float:
        return self.cap - self.used

    def spent_on(self, voices: Collection[Voice]) -> int:
        return sum(self._costs.get(("quote", at), 0) for at in self._positions(voices))

    def _positions(self, voices: Collection[Voice]) -> list[int]:
        return [at for at, quote in enumerate(self._digest.quotes) if quote.voice in voices]

    def _charge(self, item: object, tokens: int) -> None:
        self.used += tokens - self._costs.get(item, 0)
        self._costs[item] = tokens

    def _cost(self, quote: Quote) -> int:
        return self._count(self.history.quoted(quote)) + 1

    def _show(self, at: int, quote: Quote) -> None:
        self.history.quotes[at] = quote
        self._charge(("quote", at), self._cost(quote))

    def person(self, room: float) -> None:
        digest, positions = self._digest, self._positions(PERSONS)
        for at in positions:
            self.history.quotes.pop(at, None)
            self._charge(("quote", at), 0)
        said = [digest.quotes[at] for at in positions]
        if digest.goal and digest.goal not in said:  # only a part of its message is the goal
            self._charge("goal", 0)
            goal, tokens = shortened(digest.goal, self.left * 0.4, self._cost)
            self.history.stated_goal = goal
            self._charge("goal", tokens)
        # In a very small checkpoint, little else would fit anyway.
        room = min(self.left, max(room, 200))
        for number, quote in person.fit(said, staying(digest, said), room, self._cost).items():
            self._show(positions[number], quote)
        self._answers = {(q.index, q.text) for q in self.history.quotes.values() if q.voice == "answer"}

    def plans(self, room: float) -> None:
        calls = (call for step in self._layout.tail for call in step.calls)
        newer = {
            c.name
            for c in calls
            if isinstance(given := c.parsed_arguments(), dict) and shapes.to_do_list(given)
        }
        self.quotes(("plan", "proposal", "to-do"), room, but_from=newer)

    def questions(self, room: float) -> None:
        shown, room = self.history.quotes, min(room, self.left)
        for at in self._positions(_REPLIES)[::-1]:
            is_missing = at + 1 in shown and at not in shown
            if is_missing and (question := question_before(shown[at + 1], self._digest.quotes[at])):
                if (room := room - self._cost(question)) < 0:
                    return
                self._show(at, question)

    def quotes(
        self, voices: Collection[Voice], room: float, most: int = 12, but_from: Collection[str] = ()
    ) -> None:
        """The newest `most`, with the longest shortened as far as needed."""
        quotes = self._digest.quotes
        chosen = [at for at in self._positions(voices)[::-1] if quotes[at].source not in but_from][:most]
        room = min(room, self.left + sum(self._costs.get(("quote", at), 0) for at in chosen))
        costs = {at: self._cost(quotes[at]) for at in chosen[: max(0, int(room // _LEAST_QUOTE))]}
        level = ceiling(list(costs.values()), sum(costs.values()) - room)
        for at, cost in costs.items():
            quote, tokens = (quotes[at], cost) if cost <= level else shortened(quotes[at], level, self._cost)
            if 0 < tokens - self._costs.get(("quote", at), 0) <= self.left:
                self._show(at, quote)

    def newest(self, voices: Collection[Voice], room: float) -> None:
        """Whole, for as long as they fit. One that is too long is shortened, and ends the run."""
        room = min(room, self.left)
        for at in self._positions(voices)[::-1]:
            quote, before = self._digest.quotes[at], self._costs.get(("quote", at), 0)
            if self._cost(quote) - before > room:
                if room > _LEAST_QUOTE * 2:
                    self._show(at, shortened(quote, room + before, self._cost)[0])
                return
            room -= self._cost(quote) - before
            self._show(at, quote)

    def summary(self, room: float) -> None:
        if summary := self._layout.summary:
            self._charge("summary", 0)
            render = partial(history.narrative, summary)
            shown, _ = first_items(range(len(summary.text)), render, min(room, self.left), self._count)
            self.history.summary = shown.text
            self._charge("summary", shown.tokens)

    def state(self, room: float) -> None:
        """The counts of calls, the files that were changed, and the latest failure or test result."""
        digest, count = self._digest, self._count
        counts, _ = first_items(
            list(digest.tool_counts.items())[:20], history.counts, min(room, self.left), count
        )
        self._charge("counts", counts.tokens + history.RUN_TOKENS * bool(counts.text))
        changed, _ = first_items(
            digest.changed[::-1], partial(history.changed, self.history.folders), min(room, self.left), count
        )
        self._charge("changed", changed.tokens)
        self.history.counts, self.history.changed = counts.text, changed.text
        if checks := [at for at, note in enumerate(digest.notes) if note.is_check]:
            self._list(checks[-1:], room * 2, in_full=True)
        self._list([at for at, note in enumerate(digest.notes) if note.outcome == "not run yet"], room)

    def calls(self, room: float) -> None:
        self._list(reversed(range(len(self._digest.notes))), room)

    def telling_calls(self, demand: working_set.Demand, room: float) -> None:
        """Older calls, for the names in use that they show."""
        if min(room, self.left) <= 0:
            return
        notes = self._digest.notes
        lines = [
            (at, Piece(0, self.history.line(note))) for at, note in enumerate(notes) if self._is_open(at)
        ]
        for line in self._list((at for at, _ in demand.ranked(lines)), room):
            demand.show(line)

    def _is_open(self, at: int) -> bool:
        note = self._digest.notes[at]
        is_quoted = (note.index, note.told) in self._answers
        is_listed = note.kind == "call" or (note.kind == "notice" and bool(note.told))
        return is_listed and at not in self.history.lines and not is_quoted

    def _list(self, positions: Iterable[int], room: float, in_full: bool = False) -> list[str]:
        room, listed = min(room, self.left), []
        for at in filter(self._is_open, positions):
            line = self.history.line(self._digest.notes[at], in_full)
            tokens = self._count(line) + 1 + history.RUN_TOKENS * self.history.starts_a_run(at)
            if (room := room - tokens) < 0:
                break
            self.history.lines[at] = line
            self._charge(("note", at), tokens)
            listed.append(line)
        breathe()
        return listed

    def finish(self, names: Sequence[str]) -> Shown:
        """Bare names take what an exact count leaves, since the sections were counted apart."""
        count = self._layout.count
        left = self.cap - count(self.history.render()) - 2
        while left < 0 and self.history.lines:
            for at in sorted(self.history.lines)[: int(-left // 20) + 1]:
                del self.history.lines[at]
            left = self.cap - count(self.history.render()) - 2
        room = min(left, self._layout.room * _NAMES * 2)
        listed, _ = first_items(names, lambda kept: wrap("exact-names", " ".join(kept)), room, count)
        self.history.names = listed.text
        return Shown(self.history.render(), int(self.cap - left) + listed.tokens)
