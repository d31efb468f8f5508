"""From a snapshot to a proposal, and from a proposal to the next snapshot."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from ...budget.rules import gauge
from ...model import previews
from ...model.message import OWN_TEXT, Entry, Shown
from ...model.reasoning import edited
from ...model.setup import Setup
from ...model.tags import escape
from ...model.view import Kind, Snapshot, Step, opening_length
from ..checkpoint import history
from ..checkpoint import writer as checkpoint
from ..checkpoint.absorb import absorb
from ..checkpoint.digest import Digest, Quote, decode, encode
from ..checkpoint.retention import current_request
from .allowance import legal_cut, measure, tail_cut
from .shrink_tail import squeeze
from .strategies import STRATEGIES, Draft, Strategy

_WRITTEN: tuple[Kind, ...] = ("checkpoint", "evidence")
_SQUEEZED = 0.4  # of its cap: the checkpoint gives up the rest before a message of a person is cut


class Proposal(Struct, frozen=True, kw_only=True):
    """Replaces the first `cut` steps of one generation with `head`, and shortens some later ones."""

    generation: int
    cut: int
    edge: tuple[Any, ...]  # the mark of the last step folded
    head: tuple[Step, ...]
    revised: dict[tuple[Any, ...], Step]
    digest: bytes
    folded: int
    narrated: int
    applied: tuple[str, ...]
    truncated: list[tuple[Entry, int]]
    rereads: int
    cost: float  # of the steps that it leaves
    saved: float


def begin(snapshot: Snapshot, setup: Setup, now: float, *, manual: bool = False) -> Draft:
    room = measure(snapshot, setup)
    if manual:  # asked for on a small view, a compaction should still free something
        steps = snapshot.steps[opening_length(snapshot.steps) :]
        size = room.total(step for step in steps if not step.digested)
        written = {kind: room.total(s for s in steps if s.kind == kind) for kind in _WRITTEN}
        room = structs.replace(
            room,
            tail=min(room.tail, size / 2),
            checkpoint=min(room.checkpoint, max(written["checkpoint"] + size / 3, 400)),
            evidence=min(room.evidence, written["evidence"] + size / 8),
        )
    return Draft(
        snapshot=snapshot,
        setup=setup,
        room=room,
        now=now,
        pointer=previews.pointer_for(setup),
        hint=history.RECALL_HINT if setup.can_recall else history.NO_RECALL_HINT,
        steps=snapshot.steps,
        tail=tail_cut(snapshot.steps, room, setup.policy),
        summary=snapshot.summary,
    )


def plan(draft: Draft, strategies: Sequence[Strategy] = STRATEGIES, stop_at_target: bool = False) -> Proposal:
    """The runtime runs every strategy: the provider's cache is rewritten anyway, so stopping costs more."""
    judged = None
    for strategy in strategies:
        draft = strategy(draft)
        if stop_at_target and draft is not judged and _least_cost(draft) <= draft.room.target:
            if (proposal := propose(draft)).cost <= draft.room.target:
                return proposal
            judged = draft
    return _conclude(draft)


def _least_cost(draft: Draft) -> float:
    """What its proposal leaves at the least, which is known without writing a checkpoint."""
    tail = draft.steps[max(draft.cut, opening_length(draft.steps)) :]
    return draft.room.total(step for step in tail if not step.digested)


def _conclude(draft: Draft) -> Proposal:
    """The proposal for a draft, made to fit whatever the strategies left."""
    room = draft.room
    stale_head = any(step.kind == "checkpoint" for step in draft.steps[draft.cut :])
    if stale_head and room.total(draft.steps) > room.unread:  # written for a larger window, perhaps
        end = max(at for at, step in enumerate(draft.steps) if step.kind in _WRITTEN)
        draft = draft.after("drop_old_turns", cut=end + 1)
    proposal = propose(squeeze(draft, room.checkpoint if draft.cut else 0, _SQUEEZED))
    last = draft.steps[-1].kind if draft.steps else ""
    # Even previews of the tail are too many. Only a note that no request can hold is folded as well.
    for kept in {"user": (1,), "note": (1, 0)}.get(last, (0,)):
        if proposal.cost > room.hard:
            small = structs.replace(room, checkpoint=min(room.checkpoint, room.hard / 3), evidence=0)
            cut = max(draft.cut, legal_cut(draft.steps, len(draft.steps) - kept))
            proposal = propose(
                squeeze(draft.after("drop_old_turns", cut=cut, room=small), small.checkpoint, _SQUEEZED)
            )
    return proposal


def propose(draft: Draft) -> Proposal:
    snapshot, room, cut = draft.snapshot, draft.room, draft.cut
    # An earlier checkpoint is replaced whole, never left beside the new one.
    while cut and any(step.kind in _WRITTEN for step in draft.steps[cut:]):
        cut += 1
    draft = structs.replace(draft, cut=cut)
    opening, tail = opening_length(snapshot.steps), draft.steps[cut:]
    digest = decode(snapshot.digest) if cut else None
    if digest:
        absorb(digest, snapshot.steps[opening:cut], draft.setup.policy, snapshot.steps[cut:])
    head = _head(draft, digest) if digest else ()
    pairs = [(old, new) for old, new in zip(snapshot.steps[cut:], tail, strict=True) if old is not new]
    cost = room.total((*head, *tail)[opening:])
    return Proposal(
        generation=snapshot.generation,
        cut=cut,
        edge=snapshot.steps[cut - 1].mark if cut else (),
        head=head,
        revised={old.mark: new for old, new in pairs},
        digest=encode(digest) if digest else snapshot.digest,
        folded=digest.upto if digest else snapshot.folded,
        narrated=draft.summary.upto if digest and draft.summary else snapshot.narrated,
        applied=draft.applied,
        truncated=[slot for old, new in pairs for slot in _newly_shortened(old, new)],
        rereads=digest.rereads if digest else 0,
        cost=cost,
        saved=room.total(snapshot.steps[opening:]) - cost,
    )


def _newly_shortened(old: Step, new: Step) -> list[tuple[Entry, int]]:
    answers = zip(old.answers, new.answers, strict=True)
    slots = [(after.entry, after.slot) for before, after in answers if after.entry and before != after]
    return slots + [(entry, OWN_TEXT) for entry in new.entries if old.shown != new.shown]


def _head(draft: Draft, digest: Digest) -> tuple[Step, ...]:
    """What replaces the folded steps: those that must stay as they are, the checkpoint and the evidence."""
    room, setup, steps = draft.room, draft.setup, draft.snapshot.steps
    opening, tail = opening_length(steps), draft.steps[draft.cut :]
    folded = steps[opening : draft.cut]
    states_request = not any(step.is_request for step in tail)
    free = room.hard * 0.85 - room.total(tail) - room.checkpoint * _SQUEEZED

    def whole(stated: Quote | None, allowance: float, current: bool) -> list[Step]:
        """The user's own message, where the checkpoint could not hold it word for word."""
        for step in folded:
            if stated and step.kind == "user" and step.entries[0].index == stated.index:
                message = step.entries[0].message
                longest = checkpoint.QUOTE_SHARE * room.checkpoint - 30
                too_long = step.load.tokens > longest and setup.count(stated.text) > longest
                inexact = escape(stated.text) != stated.text or (
                    current and bool(message.media or message.other)
                )
                if (too_long or inexact) and room.cost(step) <= allowance:
                    return [structs.replace(step, digested=True)]
        return []

    request = whole(current_request(digest), free, True) if states_request else []
    free -= room.total(request)
    same = request and digest.goal and request[0].entries[0].index == digest.goal.index
    goal = [] if same else whole(digest.goal, min(free, room.target / 3), False)
    lasting = _lasting(draft, min(free - room.total(goal), room.target / 3))
    beside = room.total((*tail, *request, *goal, *lasting))
    cap = min(room.checkpoint, max(room.checkpoint * _SQUEEZED, room.hard * 0.85 - beside)) - 8
    # Even a small fold has to free something.
    quotable = sum(room.cost(step) * (1 if step.kind == "evidence" else 0.55) for step in folded)
    usual = measure(draft.snapshot, setup)
    layout = checkpoint.Layout(
        cap=int(cap),
        room=cap + max(0, min(room.evidence, room.target - beside - room.checkpoint) - 8),
        usual_room=usual.checkpoint + usual.evidence,
        most_evidence=quotable if room.evidence else 0,
        count=lambda text: max(setup.count(text), int(len(text) * room.per_byte)),
        hint=draft.hint,
        shows_handles=draft.shows_handles,
        summary=draft.summary,
        summary_room=usual.checkpoint * checkpoint.SUMMARY_SHARE,
        states_request=states_request,
        in_view={step.entries[0].index for step in (*goal, *request)},
        tail=tail,
    )
    born = 0  # before anything that a reply in flight could follow
    written = []
    for kind, shown in zip(_WRITTEN, checkpoint.write(digest, layout), strict=True):
        if shown.text:
            by_bytes = shown.tokens < 2 * len(shown.text) * room.per_byte
            counted = Shown(shown.text, setup.count(shown.text)) if by_bytes else shown
            written.append(Step(kind, born, shown=counted, digested=True).weighed())
    return (*steps[:opening], *goal, *written, *lasting, *request)


def _lasting(draft: Draft, allowance: float) -> list[Step]:
    steps, kept = draft.snapshot.steps, list[Step]()
    for step in reversed(steps[opening_length(steps) : draft.cut]):
        if step.is_lasting and (allowance := allowance - draft.room.cost(step)) >= 0:
            kept.append(structs.replace(step, digested=True))
    return kept[::-1]


def apply(snapshot: Snapshot, setup: Setup, proposal: Proposal) -> Snapshot | None:
    """None if the proposal no longer holds. What was appended since it was planned does not matter."""
    cut, steps = proposal.cut, snapshot.steps
    if snapshot.generation != proposal.generation or (cut and steps[cut - 1].mark != proposal.edge):
        return None
    tail = (
        (proposal.revised.get(step.mark, step) for step in steps[cut:]) if proposal.revised else steps[cut:]
    )
    result = edited(
        snapshot,
        (*proposal.head, *tail),
        setup,
        digest=proposal.digest,
        folded=proposal.folded,
        narrated=proposal.narrated,
        compactions=snapshot.compactions + 1,
    )
    return structs.replace(result, compacted_to=gauge(result, setup).tokens)
