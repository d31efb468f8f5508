"""`sync`: follows the caller's list, and where it differs refuses or rewinds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ebbtide_actors.model.errors import Conflict, InvalidMessage

from .follow import OVERTAKEN, TRIES, follow
from .match import match
from .session import Session


async def sync(session: Session, messages: Sequence[Any], may_rewind: bool) -> list[int]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidMessage(f"messages: must be a list, not {type(messages).__name__}")
    messages = list(messages)
    for _ in range(TRIES):
        found = await match(session, messages)
        if not (found.extends or may_rewind):
            raise Conflict(
                f"messages[{found.shared}] is not what the log holds; pass rewind=True to follow the list"
            )
        if written := await follow(session, messages, found):
            return list(written.indices)
    raise Conflict(OVERTAKEN)
