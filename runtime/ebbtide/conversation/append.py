"""`append` and `tool_result`: gets the caller's messages into the log."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from ebbtide_actors.kernel.threads import paced
from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Call, Origin, Result, Stamp
from ebbtide_actors.model.metadata import Metadata
from ebbtide_actors.model.previews import may_need_preview
from ebbtide_actors.model.reasoning import is_stale
from ebbtide_actors.model.setup import Setup
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.changes import Arrival, Change, UnknownCall
from ebbtide_actors.transcript.commands import Written

from ..formats.normalize import Malformed, plain
from ..tokens.text import CUSTOM, SAMPLED_FROM
from .session import Session

_ADMIT_INLINE = 64  # messages


async def admit(
    session: Session, messages: Sequence[Any], root: str = "messages", first: int = 0
) -> list[Arrival]:
    setup = session.setup

    def admit_all() -> list[Arrival]:
        return [
            session.wire.admit(message, f"{root}[{at}]") for at, message in enumerate(paced(messages), first)
        ]

    def is_large(arrival: Arrival) -> bool:
        return bool(arrival.message.results) and may_need_preview(arrival.size, setup)

    def counted(arrival: Arrival) -> Arrival:
        return (
            structs.replace(arrival, counts=setup.wire.count(arrival.message))
            if is_large(arrival)
            else arrival
        )

    arrivals = admit_all() if len(messages) <= _ADMIT_INLINE else await session.in_thread(admit_all)
    if any(map(is_large, arrivals)):  # a preview is stored with its message, so its count cannot wait
        return await session.in_thread(lambda: list(map(counted, arrivals)))
    return arrivals


def _is_slight(size: int, snapshot: Snapshot, setup: Setup) -> bool:
    """Whether a few percent of these bytes are lost in both the view and the budget.

    Counting is half the cost of a step. The application's own tokenizer always sees whole texts.
    """
    small = SAMPLED_FROM <= size <= snapshot.load.tokens and not may_need_preview(size, setup)
    return small and not setup.tokenizer.startswith(CUSTOM)


async def append(
    session: Session,
    arrivals: Sequence[Arrival],
    key: str | None = None,
    wanted: Callable[[Snapshot], bool] | None = None,
    first: int = 0,
    origin: Origin | None = None,
    metadata: Metadata | None = None,
) -> Written:
    setup, now, size = session.setup, session.supervisor.clock(), sum(arrival.size for arrival in arrivals)
    rendering = session.supervisor.renderings.get(session.name)
    requested, folded_calls = rendering.revision if rendering else 0, list[Call]()

    def decide(snapshot: Snapshot) -> Change | None:
        if not arrivals or (wanted and not wanted(snapshot)):
            return None
        # A reply that comes this way answers the latest request, for all that is known.
        stale = is_stale(snapshot, setup, max(snapshot.replied, requested))
        sampled = _is_slight(size, snapshot, setup)
        stamp = Stamp(now, stale=stale, sampled=sampled, origin=origin, metadata=metadata or None)
        change = changes.append(
            snapshot, session.name, setup, arrivals, [stamp] * len(arrivals), folded_calls
        )
        return structs.replace(change, append_key=key) if key else change

    while True:  # each round finds the call of one more result
        try:
            return await session.write(decide, off_loop=len(arrivals) > _ADMIT_INLINE)
        except UnknownCall as missing:
            unknown = missing
        folded_calls.append(await session.look_up((await session.log()).folded_call, unknown, first))


async def append_result(session: Session, call_id: str, content: Any, is_error: bool) -> int:
    if not isinstance(call_id, str) or not call_id:
        raise InvalidMessage("call_id: must be a non-empty string")
    asked = Result(plain(call_id, "call_id"), "", {})
    # A call never changes, so one that this process already holds needs no look at the store.
    held = session.supervisor.transcript.peek(session, current=False)
    call = held and held.pending_call(asked.call_id)
    if not call:
        log = await session.log()
        call = log.snapshot.pending_call(asked.call_id) or changes.find_call(log.snapshot, asked)
        call = call or await session.look_up(log.find_call, asked)
    if not call:
        raise InvalidMessage(f"call_id: {asked.call_id[:80]!r} is no tool call in this conversation")
    try:
        message = session.wire.format.result_message(call, plain(content, "content"), is_error)
    except Malformed as fault:
        raise fault.public("content") from None
    arrivals = await admit(session, [message], "result")

    def earlier(snapshot: Snapshot) -> list[int]:
        """For a retry: where this very result has closed the call already."""
        if snapshot.pending_call(call.id):
            return []
        entries = (a.entry for step in reversed(snapshot.steps) for a in step.answers if a.entry)
        latest = next((e for e in entries if any(r.call_id == call.id for r in e.message.results)), None)
        return [latest.index] if latest and latest.message.wire == arrivals[0].message.wire else []

    written = await append(session, arrivals, wanted=lambda snapshot: not earlier(snapshot))
    return (written.indices or earlier(written.snapshot))[0]
