"""Gets the caller's messages into the log."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from ebbtide_actors.kernel.threads import paced
from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Call, Result, Stamp
from ebbtide_actors.model.previews import may_need_preview
from ebbtide_actors.model.reasoning import is_stale
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.ports import Setup
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.actor import Written
from ebbtide_actors.transcript.changes import Arrival, Change, UnknownCall

from ..assembler.request import wire_of
from ..formats.normalize import Malformed, plain
from ..supervisor import Host
from ..tokens.text import CUSTOM, SAMPLED_FROM

_ADMIT_INLINE = 64  # messages


async def admit(
    host: Host, setup: Setup, messages: Sequence[Any], root: str = "messages", first: int = 0
) -> list[Arrival]:
    wire = wire_of(setup)

    def admit_all() -> list[Arrival]:
        return [
            wire.admit(message, f"{root}[{position}]")
            for position, message in enumerate(paced(messages), first)
        ]

    arrivals = admit_all() if len(messages) <= _ADMIT_INLINE else await host.workers.bulk.run(admit_all)
    if any(_is_large(arrival, setup) for arrival in arrivals):
        return await host.workers.bulk.run(with_large_counted, arrivals, setup)
    return arrivals


def _is_large(arrival: Arrival, setup: Setup) -> bool:
    return bool(arrival.message.results) and may_need_preview(arrival.size, setup)


def _is_slight(size: int, snapshot: Snapshot, setup: Setup) -> bool:
    """Whether a few percent of these bytes are lost in both the view and the budget.

    Counting is half the cost of a step. The application's own tokenizer always sees whole texts.
    """
    small = SAMPLED_FROM <= size <= snapshot.load.tokens and not may_need_preview(size, setup)
    return small and not setup.tokenizer.startswith(CUSTOM)


def with_large_counted(arrivals: Sequence[Arrival], setup: Setup) -> list[Arrival]:
    """A preview is stored with its message, so what may need one is counted before the write."""
    return [
        structs.replace(arrival, counts=setup.wire.count(arrival.message))
        if _is_large(arrival, setup)
        else arrival
        for arrival in arrivals
    ]


async def append(
    host: Host,
    name: str,
    setup: Setup,
    arrivals: Sequence[Arrival],
    key: str | None = None,
    wanted: Callable[[Snapshot], bool] | None = None,
    first: int = 0,
) -> Written:
    now, size = host.clock(), sum(arrival.size for arrival in arrivals)
    folded_calls: list[Call] = []

    def decide(snapshot: Snapshot) -> Change | None:
        if not arrivals or (wanted and not wanted(snapshot)):
            return None
        # A reply that comes this way answers the latest request, for all that is known.
        stale = is_stale(snapshot, setup, max(snapshot.replied, host.planner.last_revision(name)))
        stamps = [Stamp(now, stale=stale, sampled=_is_slight(size, snapshot, setup))] * len(arrivals)
        change = changes.append(snapshot, name, setup, arrivals, stamps, folded_calls)
        return structs.replace(change, append_key=key) if key else change

    while True:
        try:
            return await host.ask(name, setup, decide, watched=True, bulky=len(arrivals) > _ADMIT_INLINE)
        except UnknownCall as unknown:
            archive = await host.archive(name, setup)
            folded_calls.append(await host.workers.readers.run(archive.folded_call, unknown, first))


async def append_result(
    host: Host, name: str, setup: Setup, call_id: str, content: Any, is_error: bool
) -> int:
    if not isinstance(call_id, str) or not call_id:
        raise InvalidMessage("call_id: must be a non-empty string")
    asked = Result(plain(call_id, "call_id"), "", {})
    # A call never changes, so one that this process already holds needs no look at the store.
    held = host.transcript.peek(name)
    call = held and held.pending_call(asked.call_id)
    if not call:
        archive = await host.archive(name, setup)
        call = archive.snapshot.pending_call(asked.call_id) or changes.find_call(archive.snapshot, asked)
        call = call or await host.workers.readers.run(archive.find_call, asked)
    if not call:
        raise InvalidMessage(f"call_id: {asked.call_id[:80]!r} is no tool call in this conversation")
    try:
        message = wire_of(setup).format.result_message(call, plain(content, "content"), is_error)
    except Malformed as fault:
        raise fault.public("content") from None
    arrivals = await admit(host, setup, [message], "result")
    earlier: list[int] = []

    def is_new(snapshot: Snapshot) -> bool:
        """False for a retry: the call is closed by this very result."""
        if snapshot.pending_call(call.id):
            return True
        entries = (a.entry for step in reversed(snapshot.steps) for a in step.answers if a.entry)
        latest = next((e for e in entries if any(r.call_id == call.id for r in e.message.results)), None)
        earlier[:] = [latest.index] if latest and latest.message.wire == arrivals[0].message.wire else []
        return not earlier

    written = await append(host, name, setup, arrivals, wanted=is_new)
    return written.indices[0] if written.changed else earlier[0]
