"""Learns from a refused request, so that the next one is smaller or is mended."""

import zlib
from typing import Any

from msgspec import structs

from ebbtide_actors.messages import Refused
from ebbtide_actors.model.errors import Conflict
from ebbtide_actors.model.reasoning import edited
from ebbtide_actors.model.usage import Overflow
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript.changes import Change
from ebbtide_actors.transcript.edits import Limited, Metered

from ..providers.refusals import find_overflow, refusal_in
from ..providers.rules import blames_reasoning, lesson_in
from .request import Receipt, Request, receipt_of
from .session import Session


async def recover(session: Session, request: Request, error: Any) -> bool:
    receipt = receipt_of(request, session)
    refusal = refusal_in(error)
    overflow = find_overflow(refusal, receipt.sent.reserve)
    if (overflow is None or overflow.in_bytes) and not request._is_mended:
        request._is_mended = await _mend(receipt, refusal)
        if request._is_mended:
            return True
    return overflow is not None and await _shrink(request, receipt, overflow)


def _check(receipt: Receipt, snapshot: Snapshot) -> None:
    if snapshot.key != receipt.key:
        raise Conflict("the conversation was deleted after this request was made")


async def _shrink(request: Request, receipt: Receipt, overflow: Overflow) -> bool:
    session = receipt.session
    checksum = await session.in_thread(lambda: zlib.crc32(request.body))
    refused = Refused(session, await session.read(), receipt.sent, overflow, checksum)
    calibration, limit, curable = await session.supervisor.budget.ask(refused)

    def decide(snapshot: Snapshot) -> Change:
        _check(receipt, snapshot)
        return Change(
            edits=[Metered(structs.replace(snapshot.meter, calibration=calibration)), Limited(limit)]
        )

    await session.write(decide)
    return curable


async def _mend(receipt: Receipt, refusal: str) -> bool:
    """True only if the next request will differ."""
    session = receipt.session
    wire, name = session.wire, session.wire.target.name
    lesson = lesson_in(refusal, wire.target.server.demands.but(receipt.lesson), receipt.sent.length)
    strips = not lesson and blames_reasoning(refusal)
    if not (lesson or strips):
        return False

    def shape(snapshot: Snapshot) -> object:
        rendering = wire.rendering()
        ends_on_reply = bool(snapshot.steps) and snapshot.steps[-1].kind == "reply"
        messages, demands = rendering.render(snapshot).encoded, rendering.server.demands
        return messages, rendering.hoisted, ends_on_reply and not snapshot.steps[-1].calls and demands.prefill

    def decide(snapshot: Snapshot) -> Change | None:
        _check(receipt, snapshot)
        lessons = snapshot.lessons | {name: snapshot.lessons.get(name, {}) | lesson}
        steps = [
            step.changed(stripped=True) if strips and step.has_reasoning else step for step in snapshot.steps
        ]
        # Before `edited`, which may strip reasoning, and so make a lesson that changes nothing look useful.
        if shape(snapshot.with_steps(steps, lessons=lessons)) == shape(snapshot.with_steps(snapshot.steps)):
            return None
        return Change(rewrite=edited(snapshot, steps, session.setup, lessons=lessons))

    written = await session.write(decide, off_loop=True)
    # Another caller may have learned it since this request was made.
    return bool(written.change) or written.snapshot.lessons.get(name, {}) != receipt.lesson
