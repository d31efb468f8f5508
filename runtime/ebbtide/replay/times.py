"""A file's times, as seconds."""

from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median
from typing import Any

import msgspec

from ..formats.normalize import Malformed

_LATEST = 1e11  # in seconds, the year 5138; in milliseconds, 1973
_EARLIEST = 1e9  # below this, times count from the start of the conversation
_ODD_GAP = 1000


def seconds(time: Any) -> float | None:
    """Of an ISO 8601 time or a number. The size of a Unix time gives its unit away."""
    if time is None:
        return None
    with suppress(msgspec.ValidationError):
        number = msgspec.convert(time, float, strict=False)
        for per_second in (1, 1e3, 1e6, 1e9):
            if abs(number) < _LATEST * per_second:
                return number / per_second
    try:
        moment = datetime.fromisoformat(time)
    except (TypeError, ValueError):
        raise Malformed("", f"the time {str(time)[:40]!r} is neither Unix time nor ISO 8601") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def filled(times: list[float | None]) -> list[float]:
    """A message without a time follows the one before it at once."""
    now = next((time for time in times if time is not None), 0.0)
    return [now := now if time is None else max(now, time) for time in times]


def doubts(times: list[float | None]) -> list[str]:
    known = [time for time in times if time is not None]
    if not known:
        return ["The file has no times, so no pause lets the cache expire."]
    gaps = [later - earlier for earlier, later in pairwise(known) if later > earlier]
    if gaps and known[0] < _EARLIEST and (usual := median(gaps)) >= _ODD_GAP:
        return [
            f'"times" is read as seconds, which puts {usual:,.0f} s between messages. '
            "If it holds milliseconds, divide it by 1,000."
        ]
    return []
