"""What an edit of the view means for signed reasoning."""

from collections.abc import Iterable

from .ports import Setup
from .view import Step


def after_edit(steps: Iterable[Step], setup: Setup) -> list[Step]:
    """Strips reasoning that the edit voided, and closes a tool round that cannot go on without it."""
    result = [
        step.changed(stripped=True) if setup.binds_reasoning and step.has_reasoning else step
        for step in steps
    ]
    if setup.needs_reasoning:
        round_ = _open_round(result)
        if round_ and not result[round_[0]].has_reasoning:
            for position in round_:
                result[position] = result[position].changed(flat=True, stripped=True)
    return result


def _open_round(steps: list[Step]) -> list[int]:
    """The replies since the model last finished without a call."""
    positions: list[int] = []
    for position in reversed(range(len(steps))):
        step = steps[position]
        if step.kind == "reply" and not step.flat:
            if not step.calls:
                break
            positions.append(position)
    return positions[::-1]
