"""Makes a log follow a list that the caller owns. `sync`, the gateway and the adapters all come through here.

What to do where the two differ, refuse, rewind or branch, is the choice of whoever calls `follow`.
"""

from typing import Any

from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript.commands import Written

from .append import admit, append
from .match import Match, remember_followed
from .request import Request, assemble
from .rewind import replacement
from .session import Session

TRIES, OVERTAKEN = 50, "other callers kept changing the conversation"


async def follow(session: Session, messages: list[Any], found: Match) -> Written | None:
    """Cuts the log where it differs, and adds what is new. None if it has changed since the match."""
    seen, arrivals = found.seen, await admit(session, messages[found.shared :], first=found.shared)

    def unchanged(now: Snapshot) -> bool:
        is_same = (now.epoch, now.length) == (seen.epoch, seen.length)
        return is_same and (not seen.key or (now.key, now.metadata) == (seen.key, seen.metadata))

    if not found.extends:
        written = await session.write(
            lambda now: replacement(session, now, found.length, arrivals) if unchanged(now) else None,
            off_loop=True,
        )
    elif arrivals:
        written = await append(session, arrivals, wanted=unchanged, first=found.shared)
    else:
        return Written(seen)
    if not written.change:
        return None
    remember_followed(session, messages, found, arrivals, written.snapshot)
    return written


async def request_for(session: Session, followed: Snapshot, stream: bool) -> Request | None:
    """None if another list has come since. Its messages must not be sent for this one."""
    request = await assemble(session, stream, None)
    key, sent = request._receipt.key, request._receipt.sent
    return (
        request if (key, sent.epoch, sent.length) == (followed.key, followed.epoch, followed.length) else None
    )
