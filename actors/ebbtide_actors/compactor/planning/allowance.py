"""How much of the view a compaction may keep, and where it may cut."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from msgspec import Struct

from ...budget.rules import fixed_parts, gauge
from ...model.policy import Policy
from ...model.setup import Setup
from ...model.view import Snapshot, Step, messages_in, opening_length

_SMALLEST_CHECKPOINT = 260  # tokens: the preface, a goal and a request
_CEDED_TO_TALK = 0.25  # of the checkpoint, which in a plain chat lists no calls
_MOST_UNREAD = 4  # steps
_TURN_REACH = 0.25  # how far the tail may stretch or shrink to start on a user turn


class Room(Struct, frozen=True):
    """In our tokens, and net of the fixed prefix. Bytes and pictures are converted at their limits' rates."""

    whole: float
    hard: float
    target: float
    unread: float  # the target where reaching `target` would cut what the model has yet to see
    tail: float
    checkpoint: float
    evidence: float
    per_byte: float
    per_media: float

    def cost(self, step: Step) -> float:
        return max(step.load.tokens, step.load.size * self.per_byte, step.load.media * self.per_media)

    def total(self, steps: Iterable[Step]) -> float:
        return sum(map(self.cost, steps))


def measure(snapshot: Snapshot, setup: Setup) -> Room:
    policy, gauged = setup.policy, gauge(snapshot, setup)
    whole = gauged.budget / gauged.ratio
    fixed = sum(fixed_parts(snapshot, setup).values()) + gauged.overhead / gauged.ratio
    hard = max(0.0, policy.hard_ratio * whole - fixed - 8)
    span, inside = gauged.span / gauged.ratio, fixed - gauged.floor / gauged.ratio
    target = max(policy.target_ratio * span - inside, min(policy.target_ratio * span / 4, 0.6 * hard))
    mark = min(Policy().target_ratio, policy.compact_ratio - policy.hysteresis_ratio)
    wanted = policy.recent_tail_ratio + policy.summary_ratio + policy.evidence_ratio
    scale = min(span, target / max(wanted, 1e-9))
    least = min(_SMALLEST_CHECKPOINT, policy.summary_ratio * whole, hard / 2)
    tail, checkpoint = policy.recent_tail_ratio * scale, max(policy.summary_ratio * scale, least)
    # Tool output can be had again, and talk cannot: the less of the first, the more of the target is tail.
    talk = max(0.0, 1 - 2 * _tool_share(snapshot.steps))
    checkpoint = max(least, checkpoint * (1 - talk * _CEDED_TO_TALK))
    tail += talk * max(0.0, target - checkpoint - tail)
    return Room(
        whole,
        hard,
        target,
        max(target, mark * span - inside),
        tail,
        checkpoint,
        policy.evidence_ratio * scale,
        whole / gauged.max_size,
        whole / setup.max_media,
    )


def _tool_share(steps: Sequence[Step]) -> float:
    said = [step for step in steps if step.kind in ("user", "reply", "late") and not step.digested]
    talk = (step for step in said if step.is_request or not (step.kind == "user" or step.answers))
    return 1 - sum(step.load.tokens for step in talk) / max(1, sum(step.load.tokens for step in said))


def _continues(step: Step) -> bool:
    return any(entry.message.continues for entry in step.entries)


def legal_cut(steps: Sequence[Step], cut: int) -> int:
    """The nearest cut at or before `cut` that folds no open call and parts no dependent replies."""
    cut = next((position for position in range(cut) if steps[position].open_calls), cut)
    while True:
        first = next((step for step in steps[cut:] if step.kind == "reply" or _continues(step)), None)
        if not cut or first is None or not _continues(first):
            return cut
        cut = next((at for at in reversed(range(cut)) if steps[at].kind == "reply"), 0)


def first_unread(steps: Sequence[Step]) -> int:
    """Where the steps start that the model has not yet replied to."""
    for position in reversed(range(len(steps))):
        if steps[position].kind == "reply":
            return position if steps[position].calls or position == len(steps) - 1 else position + 1
    return max(0, len(steps) - 1)


def tail_cut(steps: tuple[Step, ...], room: Room, policy: Policy) -> int:
    """Where the tail that is kept word for word starts."""
    start = opening_length(steps)
    kept = [*accumulate(map(room.cost, reversed(steps)))][::-1]  # the cost of steps[position:]
    positions = range(start, len(steps))
    cut = next((position for position in positions if kept[position] <= room.tail), len(steps))
    reach = [
        p
        for p in positions
        if steps[p].kind == "user" and abs(kept[p] - room.tail) <= _TURN_REACH * room.tail
    ]
    spare = room.target - room.checkpoint
    if reach := [position for position in reach if kept[position] <= spare]:
        cut = max((position for position in reach if position <= cut), default=reach[0])
    while cut > start and messages_in(steps[cut:]) < policy.min_recent_messages and kept[cut - 1] <= spare:
        cut -= 1
    unread = first_unread(steps)
    if unread < cut and (steps[unread].calls or kept[unread] <= spare):
        cut = unread
    elif unread < cut:  # too large to keep whole, but the model should see at least their previews
        cut = min(cut, max(unread, len(steps) - _MOST_UNREAD))
    elif cut == len(steps):
        cut -= 1
    return legal_cut(steps, max(cut, 0))


def turn_cut(steps: Sequence[Step], turns: int) -> int:
    """Where the last `turns` user turns start; 0 if there are no more than that."""
    starts = [position for position, step in enumerate(steps) if step.kind == "user" and not step.digested]
    return legal_cut(steps, starts[-turns]) if len(starts) > turns else 0
