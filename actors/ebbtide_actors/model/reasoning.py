"""What an edit of the view means for signed reasoning."""

from collections.abc import Iterable, Sequence
from typing import Any

from .setup import Setup
from .view import Snapshot, Step


def edited(snapshot: Snapshot, steps: Iterable[Step], setup: Setup, **changes: Any) -> Snapshot:
    """Strips reasoning that the edit voided, and closes a tool round that cannot go on without it.

    What is void depends on the model, so the view takes these fingerprints: other handles must look again.
    """
    result = [
        step.changed(stripped=True)
        if step.has_reasoning and (setup.binds_reasoning or not _is_own(step, setup))
        else step
        for step in steps
    ]
    if lacks_reasoning(result, setup):
        for position in _open_round(result):
            result[position] = result[position].changed(flat=True, stripped=True)
    return snapshot.with_steps(result, fingerprints=setup.fingerprints, **changes)


def lacks_reasoning(steps: Sequence[Step], setup: Setup) -> bool:
    """Whether the provider would refuse the open tool round for not starting with reasoning."""
    round_ = _open_round(steps) if setup.needs_reasoning else []
    return bool(round_) and not (steps[round_[0]].has_reasoning and _is_own(steps[round_[0]], setup))


def _is_own(step: Step, setup: Setup) -> bool:
    return step.is_from(setup.format, setup.maker)


def is_stale(snapshot: Snapshot, setup: Setup, asked_at: int) -> bool:
    """Whether a reply to the view of that revision was signed against a prefix that has since changed."""
    may_bind = setup.binds_reasoning or snapshot.fingerprints != setup.fingerprints  # under another handle
    return may_bind and snapshot.edited > asked_at


def _open_round(steps: Sequence[Step]) -> list[int]:
    """The replies since the model last finished without a call."""
    positions: list[int] = []
    for position in reversed(range(len(steps))):
        step = steps[position]
        if step.kind == "reply" and not step.flat:
            if not step.calls:
                break
            positions.append(position)
    return positions[::-1]
