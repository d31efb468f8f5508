"""Blind calls: tool calls that use an exact name which the request no longer shows.

This is a proxy. A visible name does not prove that its meaning survived, nor that the task succeeds.
"""

import re
from collections.abc import Iterable, Sequence

from ebbtide_actors.model.message import Message

Names = frozenset[str]

_WORD = re.compile(r"\w[\w.-]{4,}\w", re.ASCII)
_EXACT = re.compile(r"[\d_.-]|.[A-Z]")
_LONGEST = 80


def names_in(text: str) -> Names:
    """Words of 6 to 80 characters with a digit, an inner capital, `_`, `.` or `-`."""
    return frozenset(
        word for word in set(_WORD.findall(text)) if len(word) <= _LONGEST and _EXACT.search(word)
    )


def names_used(reply: Iterable[Message]) -> list[Names]:
    """The names in the arguments of each call."""
    return [names_in(call.plain_arguments()) for message in reply for call in message.calls]


def unseen(needed: Names, shown: Sequence[Names]) -> Names:
    for names in reversed(shown):  # most names were seen a moment ago
        if not needed:
            break
        needed -= names
    return needed
