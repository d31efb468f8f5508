"""The request assembler: awaits a snapshot that is valid and fits, and renders it."""

import time
from functools import cached_property, partial
from typing import cast

from msgspec import Struct

from ebbtide_actors.budget import rules as budget
from ebbtide_actors.cache_planner.actor import Planned, PlanRequest
from ebbtide_actors.cache_planner.rules import CachePlan
from ebbtide_actors.kernel.mailbox import Promise
from ebbtide_actors.model.errors import Conflict, InvalidMessage
from ebbtide_actors.model.events import RequestAssembled
from ebbtide_actors.model.message import Json, Shown
from ebbtide_actors.model.tags import quote
from ebbtide_actors.model.usage import Sent
from ebbtide_actors.model.view import Snapshot, opening_length
from ebbtide_actors.ports import Setup
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.changes import Change
from ebbtide_actors.transcript.edits import CloseCalls, Edit, Note, advance

from ..formats.normalize import plain
from ..formats.payload import Payload
from ..supervisor import Host
from .render import CONTINUE, OPENER
from .wire import Wire

_RENDER_INLINE = 100  # steps
_COUNT_INLINE = 4_000  # characters
_FORCED_ROUNDS, _MOST_ROUNDS = 3, 50


class Origin(Struct, frozen=True):
    """What `record` and `recover` need to know of a request."""

    conversation: str
    key: int
    trail: bytes
    sent: Sent
    setup: Setup


class Request:
    """The next model call. `tokens` forecasts the provider's count of the input."""

    def __init__(self, payload: Payload, tokens: int, cache: CachePlan, origin: Origin) -> None:
        self.tokens, self.cache = tokens, cache
        self._payload, self._origin = payload, origin

    @cached_property
    def params(self) -> Json:
        """The SDK call's keyword arguments: plain values that nothing else shares."""
        return self._payload.params()

    @cached_property
    def body(self) -> bytes:
        """The HTTP body as JSON. Edits to `params` do not show in it."""
        return self._payload.body(wire_of(self._origin.setup).format.body_fields(self._payload.fields))

    def __repr__(self) -> str:  # requests end up in tracebacks and logs
        name = self._origin.conversation
        return f"Request(conversation={name!r}, tokens={self.tokens}, cache={self.cache!r})"


def origin_of(request: Request, name: str) -> Origin:
    if not isinstance(request, Request):
        raise TypeError(f"request must come from request(), not be a {type(request).__name__}")
    if request._origin.conversation != name:
        raise Conflict("this request belongs to another conversation")
    return request._origin


def wire_of(setup: Setup) -> Wire:
    return cast(Wire, setup.wire)


async def counted(host: Host, setup: Setup, text: str) -> int:
    return setup.count(text) if len(text) < _COUNT_INLINE else await host.workers.bulk.run(setup.count, text)


async def assemble(host: Host, name: str, setup: Setup, stream: bool, context: str | None) -> Request:
    started, note = time.perf_counter(), None
    if context:
        if not isinstance(context, str):
            raise InvalidMessage("context: must be a string")
        text = quote(
            "context", plain(context, "context"), note="supplied by the application; not from the user"
        )
        note = Shown(text, await counted(host, setup, text))
    forced: list[tuple[int, int]] = []  # how far the view had grown at each forced compaction
    may_compact = True
    while True:
        snapshot = host.transcript.current(name, setup)
        if snapshot is None or _make_ready(setup, note, snapshot):
            snapshot = (await host.ask(name, setup, partial(_make_ready, setup, note), watched=True)).snapshot
        note = None
        reading = budget.gauge(snapshot, setup)
        if reading.pressure >= setup.policy.hard_ratio:
            grown = snapshot.length, snapshot.steps[-1].born if snapshot.steps else 0
            if forced.count(grown) == _FORCED_ROUNDS:
                raise budget.too_small(snapshot, setup)
            if len(forced) == _MOST_ROUNDS:
                raise Conflict("other callers fill the conversation as fast as it can be compacted")
            forced.append(grown)
            await host.compact(name, snapshot, setup, "hard-limit")
            continue
        reply: Promise[Planned | None] = Promise()
        host.planner.tell(PlanRequest(name, snapshot, setup, reading, may_compact and not forced, reply))
        if planned := await reply.result():
            break
        may_compact = False
        await host.compact(name, snapshot, setup, "cache-expired")
    payload = await _render(host, name, wire_of(setup), snapshot, planned.cache, stream)
    seconds = time.perf_counter() - started
    host.publish(
        RequestAssembled(
            name,
            setup.model,
            setup.provider,
            reading.expected,
            reading.budget,
            len(payload.messages),
            planned.cache.mode,
            seconds,
        )
    )
    return Request(
        payload,
        reading.expected,
        planned.cache,
        Origin(name, snapshot.key, snapshot.trail, planned.sent, setup),
    )


def _make_ready(setup: Setup, note: Shown | None, snapshot: Snapshot) -> Change | None:
    """What the view needs before it is sent. Being stored, it holds for later requests.

    It is one write, or two handles with different settings could undo each other's for ever.
    """
    budget.require_room(snapshot, setup, note.tokens if note else 0)
    view = changes.reframed(snapshot, setup)
    edits: list[Edit] = [CloseCalls()] if view.unanswered else []
    if note and not (view.steps and view.steps[-1].shown == note):
        edits.append(Note(note))
    elif nudge := _nudge(view, setup):
        edits.append(Note(Shown(nudge, 6)))
    if view is not snapshot:
        return Change(rewrite=advance(view, snapshot.revision + 1, (), edits))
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
) -> Payload:
    rendering = host.renderings.get(name)
    if not rendering or rendering.made_for != (wire.traits, wire.resources):
        rendering = wire.rendering()
    if rendering.work_for(snapshot) > _RENDER_INLINE:
        rendering = wire.rendering()  # its own, since other requests go on meanwhile
        await host.workers.bulk.run(rendering.render, snapshot)
    payload = wire.payload(rendering, snapshot, cache, stream)
    if host.transcript.holds(name):
        pins = sum(len(pin.text) for pin in snapshot.pins.values())
        host.renderings.put(name, rendering, snapshot.load.size + 2 * (pins + len(wire.resources)))
    return payload
