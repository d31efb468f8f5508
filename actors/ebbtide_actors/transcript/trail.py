"""A random mark for each of a conversation's latest writes.

Once a backup has been restored, the same revision may be another state. The marks tell the two apart.
"""

from random import Random

_MARK, _MARKS = 4, 32  # bytes in one, and how many are kept


def extended(trail: bytes, chance: Random) -> bytes:
    return trail[-_MARK * (_MARKS - 1) :] + chance.randbytes(_MARK)


def grew_from(trail: bytes, earlier: bytes, writes: int) -> bool | None:
    """Whether so many writes lead from `earlier` to `trail`. None if they are too many to tell."""
    if writes >= _MARKS:
        return None
    return writes >= 0 and trail[: len(trail) - _MARK * writes][-_MARK:] == earlier[-_MARK:]
