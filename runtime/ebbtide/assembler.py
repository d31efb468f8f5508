"""The request assembler: awaits a snapshot that is valid and fits, and renders it."""

import time
from functools import partial
from typing import cast

from msgspec import Struct

from ebbtide_actors.budget import rules as budget
from ebbtide_actors.cache_planner.actor import Planned, PlanRequest
from ebbtide_actors.cache_planner.rules import CachePlan
from ebbtide_actors.errors import InvalidMessage
from ebbtide_actors.events import RequestAssembled
from ebbtide_actors.frames import quote
from ebbtide_actors.mailbox import Promise
from ebbtide_actors.message import Json, Shown
from ebbtide_actors.ports import Setup
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.changes import Change
from ebbtide_actors.transcript.edits import CloseCalls, Edit, Note
from ebbtide_actors.usage import Sent
from ebbtide_actors.view import Snapshot, opening_length

from .host import Host
from .intake import plain
from .rendering import CONTINUE, OPENER
from .wire import Wire

_RENDER_INLINE = 100  # steps
_COUNT_INLINE = 4_000  # characters
_FORCED_ROUNDS = 3


class Request(Struct, frozen=True):
    """`params` are the SDK call's keyword arguments; `tokens` forecasts the provider's count of the input."""

    params: Json
    tokens: int
    cache: CachePlan
    # The rest is for `record` and `recover`, and is no part of the API.
    conversation: str
    key: int
    sent: Sent

    def __repr__(self) -> str:  # requests end up in tracebacks and logs
        return f"Request(conversation={self.conversation!r}, tokens={self.tokens}, cache={self.cache!r})"


def wire_of(setup: Setup) -> Wire:
    return cast(Wire, setup.wire)


async def counted(host: Host, setup: Setup, text: str) -> int:
    return setup.count(text) if len(text) < _COUNT_INLINE else await host.workers.bulk.run(setup.count, text)


async def assemble(host: Host, name: str, setup: Setup, stream: bool, context: str | None) -> Request:
    host.check_open()
    started, note = time.perf_counter(), None
    if context:
        if not isinstance(context, str):
            raise InvalidMessage("context: must be a string")
        text = quote(
            "context", plain(context, "context"), note="supplied by the application; not from the user"
        )
        note = Shown(text, await counted(host, setup, text))
    forced: list[int] = []  # the log's length at each forced compaction
    may_compact = True
    while True:
        snapshot = host.transcript.current(name, setup)
        if snapshot is None or _make_ready(setup, note, snapshot):
            written = await host.ask(name, setup, partial(_make_ready, setup, note), watched=True)
            snapshot = written.snapshot
            if written.changed and _make_ready(setup, note, snapshot):
                continue
        note = None
        reading = budget.gauge(snapshot, setup)
        if reading.pressure >= setup.policy.hard_ratio:
            if forced.count(snapshot.length) == _FORCED_ROUNDS:
                raise budget.too_small(snapshot, setup)
            forced.append(snapshot.length)
            await host.compact(name, snapshot, setup, "hard-limit")
            continue
        reply: Promise[Planned | None] = Promise()
        host.planner.tell(PlanRequest(name, snapshot, setup, reading, may_compact and not forced, reply))
        if planned := await reply.result():
            break
        may_compact = False
        await host.compact(name, snapshot, setup, "cache-expired")
    params = await _render(host, name, wire_of(setup), snapshot, planned.cache, stream)
    messages = len(params[wire_of(setup).format.messages_key])
    seconds = time.perf_counter() - started
    host.publish(
        RequestAssembled(
            name,
            setup.model,
            setup.provider,
            reading.expected,
            reading.budget,
            messages,
            planned.cache.mode,
            seconds,
        )
    )
    return Request(params, reading.expected, planned.cache, name, snapshot.key, planned.sent)


def _make_ready(setup: Setup, note: Shown | None, snapshot: Snapshot) -> Change | None:
    """The next write that the view needs before it is sent. Being stored, it holds for later requests."""
    budget.require_room(snapshot, setup, note.tokens if note else 0)
    if reframed := changes.reframe(snapshot, setup):
        return reframed
    edits: list[Edit] = [CloseCalls()] if snapshot.unanswered else []
    if note and not (snapshot.steps and snapshot.steps[-1].shown == note):
        edits.append(Note(note))
    elif nudge := _nudge(snapshot, setup):
        edits.append(Note(Shown(nudge, 6)))
    return Change(edits=edits) if edits else None


def _nudge(snapshot: Snapshot, setup: Setup) -> str | None:
    """A user message to end on, where the provider needs one."""
    steps, wire = snapshot.steps, wire_of(setup)
    if opening_length(steps) == len(steps):
        if not (steps or snapshot.pins or wire.has_prefix):
            raise InvalidMessage("messages: the conversation is empty; append a message first")
        return OPENER
    last = steps[-1]
    if last.kind != "reply" or last.calls or last.flat or not wire.format.user_first:
        return None
    entry = last.entries[-1]
    is_prefill = entry.stamp.after is None and wire.traits.prefill and not setup.needs_reasoning
    is_prefill = is_prefill and bool(entry.message.text) and not entry.message.text[-1].isspace()
    return None if entry.stamp.paused or is_prefill else CONTINUE


async def _render(
    host: Host, name: str, wire: Wire, snapshot: Snapshot, cache: CachePlan, stream: bool
) -> Json:
    basis = wire.traits, wire.resources
    held = host.renderings.get(name)
    rendering = held[1] if held and held[0] == basis else wire.rendering()
    if rendering.work_for(snapshot) > _RENDER_INLINE:
        rendering = wire.rendering()  # its own, since other requests go on meanwhile
        await host.workers.bulk.run(rendering.render, snapshot)
    if host.transcript.holds(name):
        host.renderings[name] = basis, rendering
    return wire.params(rendering, snapshot, cache, stream)
