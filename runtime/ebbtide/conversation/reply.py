"""Stores a reply, its usage and the answers to its recall calls, in one write."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, structs

from ebbtide_actors.budget import rules as budget
from ebbtide_actors.cache_planner import rules as cache
from ebbtide_actors.cache_planner.actor import Reported
from ebbtide_actors.model.errors import Conflict
from ebbtide_actors.model.events import UsageRecorded
from ebbtide_actors.model.message import Call, Entry, Stamp
from ebbtide_actors.model.reasoning import is_stale
from ebbtide_actors.model.usage import Meter, Report, Sent, Usage
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.ports import Setup
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.changes import Arrival, Change
from ebbtide_actors.transcript.edits import Limited, Metered
from ebbtide_actors.transcript.trail import grew_from

from ..assembler.request import Request, origin_of, wire_of
from ..formats.base import INTERRUPTED, Response
from ..providers.refusals import find_overflow
from ..recall import answers as recall
from ..recall.log_reader import Archive
from ..recall.tools import RECALL_NAMES
from ..supervisor import Host
from .append import admit

_REPLY_REACH = 1_000  # messages that may arrive between a request and its reply


class ToolCall(Struct, frozen=True):
    """`arguments` is parsed JSON, or the model's own text where that is no JSON."""

    id: str
    name: str
    arguments: Any

    @classmethod
    def of(cls, call: Call) -> "ToolCall":
        return cls(call.id, call.name, call.arguments if "custom" in call.kind else call.parsed_arguments())


class Reply(Struct, frozen=True):
    text: str
    stop_reason: str | None
    tool_calls: list[ToolCall]
    usage: Usage
    done: bool


class _Answered(Conflict):
    """Some reply has been stored since the request; it may be this one."""


async def record(host: Host, name: str, watcher: Setup, request: Request, response: Response) -> Reply:
    """Under the request's settings, whichever handle records it. `watcher` is that handle's."""
    origin = origin_of(request, name)
    setup, sent, report, now = origin.setup, origin.sent, response.report, host.clock()
    arrivals = await admit(host, setup, response.messages, "response.messages")
    recalled = await _recall(host, name, setup, arrivals)
    costs = _costs(setup, report)
    decided: list[tuple[Meter, Sequence[Entry]]] = []

    def decide(snapshot: Snapshot) -> Change | None:
        lost = grew_from(snapshot.trail, origin.trail, snapshot.revision - sent.revision) is False
        if (snapshot.key, snapshot.epoch) != (origin.key, sent.epoch) or lost:
            raise Conflict("the conversation was rewound, deleted or restored after this request was made")
        if snapshot.replied > sent.revision:
            raise _Answered
        last = snapshot.meter.last_sent
        if not arrivals and (report is None or (last and last.ticket == sent.ticket)):
            return None
        meter = _metered(snapshot, setup, sent, report, costs)
        stamps = _stamps(snapshot, setup, sent, response, arrivals, meter, now)
        change = changes.append(snapshot, name, setup, arrivals, stamps)
        if recalled:  # the ids of calls that came without one are known only now
            calls = [
                call for entry in change.entries for call in entry.message.calls if call.name in RECALL_NAMES
            ]
            wire = wire_of(setup)
            results = [
                wire.admit(wire.format.result_message(call, *answer), "recall")
                for call, answer in zip(calls, recalled, strict=True)
            ]
            change = changes.append(
                snapshot, name, setup, [*arrivals, *results], stamps + [Stamp(now)] * len(results)
            )
        decided[:] = [(snapshot.meter, change.entries)]
        return structs.replace(change, edits=[Metered(meter)])

    try:
        written = await host.ask(name, watcher, decide, watched=True)
    except _Answered:
        archive = await host.archive(name, setup)
        return _reply(
            archive.snapshot,
            setup,
            response,
            await host.workers.readers.run(_repeated, archive, sent, arrivals),
        )
    if not written.changed:
        return _reply(written.snapshot, setup, response, ())
    before, entries = decided[0]
    if report:
        cost = costs[0] if costs else None
        host.publish(
            UsageRecorded(
                name, setup.model, setup.provider, report.usage, request.tokens, cost, now - sent.at
            )
        )
        host.planner.tell(Reported(name, before, sent, report))
    return _reply(written.snapshot, setup, response, entries[: len(arrivals)])


async def _recall(host: Host, name: str, setup: Setup, arrivals: Sequence[Arrival]) -> list[tuple[str, bool]]:
    calls = [call for arrival in arrivals for call in arrival.message.calls if call.name in RECALL_NAMES]
    if not calls or not wire_of(setup).answers_recall:
        return []
    archive = await host.archive(name, setup)
    return [
        await host.look_up(name, recall.answer, archive, call.name, call.arguments, len(calls))
        for call in calls
    ]


def _costs(setup: Setup, report: Report | None) -> tuple[float, float] | None:
    if report and (listing := wire_of(setup).listing):
        with suppress(
            ValueError, LookupError
        ):  # figures that cannot be priced are no reason to lose the reply
            return listing.costs(report)
    return None


def _metered(
    snapshot: Snapshot, setup: Setup, sent: Sent, report: Report | None, costs: tuple[float, float] | None
) -> Meter:
    meter = snapshot.meter
    if report is None:
        return structs.replace(meter, last_sent=sent)
    return Meter(
        budget.calibrate(snapshot, setup, sent, report.occupancy),
        sent,
        report.usage,
        meter.total + report.usage,
        (meter.cost or 0.0) + costs[0] if costs else meter.cost,
        (meter.uncached_cost or 0.0) + costs[1] if costs else meter.uncached_cost,
        meter.reports + 1,
        cache.long_ttl_gain(meter, sent, report),
    )


def _stamps(
    snapshot: Snapshot,
    setup: Setup,
    sent: Sent,
    response: Response,
    arrivals: Sequence[Arrival],
    meter: Meter,
    now: float,
) -> list[Stamp]:
    stale, paused = is_stale(snapshot, setup, sent.revision), response.ending == "paused"
    stamp = Stamp(now, after=sent.revision, ticket=sent.ticket, stale=stale, paused=paused)
    output = (
        budget.in_our_tokens(meter.calibration, setup, response.report.usage.output_tokens)
        if response.report
        else 0
    )
    return [structs.replace(stamp, output=output), *[stamp] * (len(arrivals) - 1)][: len(arrivals)]


def _repeated(archive: Archive, sent: Sent, arrivals: Sequence[Arrival]) -> list[Entry]:
    entries = archive.entries(sent.length, sent.length + _REPLY_REACH)
    own = [entry for entry in entries if entry.stamp.ticket == sent.ticket]
    if not own or [entry.message.wire for entry in own] != [arrival.message.wire for arrival in arrivals]:
        raise Conflict("another reply to this point of the conversation is already stored")
    return own


def _reply(snapshot: Snapshot, setup: Setup, response: Response, entries: Sequence[Entry]) -> Reply:
    by_server = {result.call_id for entry in entries for result in entry.message.results}
    calls = [call for entry in entries for call in entry.message.calls if call.id not in by_server]
    ours = RECALL_NAMES if wire_of(setup).answers_recall else ()
    last = next((step for step in reversed(snapshot.steps) if step.kind in ("reply", "user", "late")), None)
    waiting = last is not None and last.kind != "reply"
    if not entries:  # asking again would get the same refusal, unless the stream was merely cut
        waiting = response.stop_reason == INTERRUPTED
    return Reply(
        "".join(wire_of(setup).format.reply_text(entry.message) for entry in entries),
        response.stop_reason,
        [ToolCall.of(call) for call in calls if call.name not in ours],
        response.report.usage if response.report else Usage(),
        not (calls or waiting or response.ending == "paused"),
    )


async def recover(host: Host, name: str, setup: Setup, request: Request, error: Any) -> bool:
    origin = origin_of(request, name)
    overflow = find_overflow(error, origin.sent.reserve)
    if overflow is None:
        return False

    def decide(snapshot: Snapshot) -> Change | None:
        if snapshot.key != origin.key:
            raise Conflict("the conversation was deleted after this request was made")
        calibration, limit = budget.learn_from_overflow(snapshot, origin.setup, origin.sent, overflow)
        return Change(
            edits=[Metered(structs.replace(snapshot.meter, calibration=calibration)), Limited(limit)]
        )

    await host.ask(name, setup, decide, watched=True)
    return not budget.is_output_to_blame(origin.sent, overflow)
