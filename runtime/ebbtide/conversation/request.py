"""`request`: awaits a snapshot that is valid and admitted, and has it rendered."""

import time
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from msgspec import Struct, structs

from ebbtide_actors.messages import Admit, Compact, CompactFirst, Planned
from ebbtide_actors.model.errors import Conflict, InvalidMessage
from ebbtide_actors.model.events import RequestAssembled
from ebbtide_actors.model.message import Json, Shown
from ebbtide_actors.model.tags import quote
from ebbtide_actors.model.usage import Meter, Sent
from ebbtide_actors.model.view import Snapshot

from ..assembler.ready import make_ready
from ..formats.normalize import plain
from ..formats.payload import Payload
from .session import Session

_RENDER_INLINE = 100  # steps


class Receipt(Struct, frozen=True):
    """What `record` and `recover` need to know of a request."""

    session: Session
    key: int
    trail: bytes
    meter: Meter
    sent: Sent
    lesson: Json  # what refusals had taught of its server


class Request:
    """The next model call, from `Conversation.request`.

    Attributes:
        tokens: The forecast of the provider's count of the input.
        cache: How the request is cached.
    """

    def __init__(self, payload: Payload, planned: Planned, receipt: Receipt) -> None:
        self.tokens, self.cache = planned.gauged.expected, planned.cache
        self._payload, self._receipt, self._is_mended = payload, receipt, False

    @cached_property
    def params(self) -> Json:
        """The SDK call's keyword arguments: plain values that nothing else shares."""
        return self._payload.params()

    @cached_property
    def body(self) -> bytes:
        """The HTTP body as JSON. Edits to `params` do not show in it."""
        return self._payload.body(self._receipt.session.wire.format.body_fields(self._payload.fields))

    def __repr__(self) -> str:  # requests end up in tracebacks and logs
        name = self._receipt.session.name
        return f"Request(conversation={name!r}, tokens={self.tokens}, cache={self.cache!r})"


def receipt_of(request: Request, session: Session) -> Receipt:
    if not isinstance(request, Request):
        raise TypeError(f"request must come from request(), not be a {type(request).__name__}")
    if request._receipt.session.name != session.name:
        raise Conflict("this request belongs to another conversation")
    return request._receipt


async def with_options(session: Session, options: Mapping[str, Any] | None) -> Session:
    """For one request. The stored settings stay the handle's."""
    if not options:
        return session
    format, own = session.wire.format, session.setup
    overrides = format.flat_options(plain(format.schemas_in(options), "options"))
    # The output limit has two names in one format, and only one may be sent.
    replaced = format.output_keys if not overrides.keys().isdisjoint(format.output_keys) else ()
    kept = {key: value for key, value in session.settings.options.items() if key not in replaced}
    settings = structs.replace(session.settings, options=kept | overrides)
    return await session.sessions.open(
        session.name,
        settings,
        session.metadata,
        summarizer=own.summarizer,
        settings=own.settings,
        settings_hash=own.settings_hash,
    )


async def assemble(session: Session, stream: bool, context: str | None) -> Request:
    actors, setup, started, note = session.supervisor, session.setup, time.perf_counter(), None
    if context:
        if not isinstance(context, str):
            raise InvalidMessage("context: must be a string")
        text = quote(
            "context", plain(context, "context"), note="supplied by the application; not from the user"
        )
        note = Shown(text, await session.count(text))
    refusals: list[CompactFirst] = []
    while True:  # the budget monitor bounds the refusals
        snapshot = actors.transcript.peek(session)
        decide = partial(make_ready, setup, session.wire, note, bool(refusals))
        if snapshot is None or decide(snapshot):
            snapshot = (await session.write(decide)).snapshot
        verdict = await actors.budget.ask(Admit(session, snapshot, refusals))
        if isinstance(verdict, Planned):
            break
        refusals.append(verdict)
        await actors.compactor.ask(Compact(session, snapshot, verdict.trigger))
    payload = await _render(session, snapshot, verdict, stream)
    figures = verdict.gauged.expected, verdict.gauged.budget, len(payload.messages), verdict.cache.mode
    actors.publish(
        RequestAssembled(session.name, setup.model, setup.provider, *figures, time.perf_counter() - started)
    )
    return Request(
        payload,
        verdict,
        Receipt(
            session,
            snapshot.key,
            snapshot.trail,
            snapshot.meter,
            verdict.sent,
            snapshot.lessons.get(session.wire.target.name, {}),
        ),
    )


async def _render(session: Session, snapshot: Snapshot, planned: Planned, stream: bool) -> Payload:
    wire, kept = session.wire, session.supervisor.renderings
    rendering = kept.get(session.name)
    if not rendering or (rendering.target is not wire.target and rendering.target != wire.target):
        rendering = wire.rendering()
    if rendering.work_for(snapshot) > _RENDER_INLINE:
        rendering = wire.rendering()  # its own, since other requests go on meanwhile
        await session.in_thread(rendering.render, snapshot)
    payload = wire.payload(rendering, snapshot, planned.cache, stream, planned.sent.reserve)
    pins = sum(len(pin.text) for pin in snapshot.pins.values())
    kept.put(
        session.name,
        rendering,
        (2 if rendering.spare else 1) * snapshot.load.size + 3 * (pins + len(wire.target.resources)),
    )
    return payload
