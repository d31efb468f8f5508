"""Stores a reply, its usage and the answers to its recall calls, in one write."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, structs

from ebbtide_actors.messages import Lessons, Measure
from ebbtide_actors.model.errors import Conflict
from ebbtide_actors.model.events import Event, UsageRecorded
from ebbtide_actors.model.message import Call, Entry, Message, Stamp
from ebbtide_actors.model.reasoning import is_stale
from ebbtide_actors.model.usage import Meter, Report, Sent, Usage
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.changes import Arrival, Change
from ebbtide_actors.transcript.edits import Edit, Limited, Metered
from ebbtide_actors.transcript.trail import grew_from

from ..assembler.mend import is_malformed, takes_text
from ..assembler.wire import Wire
from ..formats.base import INTERRUPTED, Ending, Response
from ..recall.answers import answer
from ..recall.log_reader import LogReader
from ..recall.tools import RECALL_NAMES
from .append import admit
from .request import Request, receipt_of
from .session import Session

_REPLY_REACH = 1_000  # messages that may arrive between a request and its reply


class ToolCall(Struct, frozen=True):
    """A call that the application must answer with `tool_result`.

    Attributes:
        id: What `tool_result` takes.
        name: The tool's.
        arguments: Parsed JSON, or a custom tool's text.
        toolset_name: Anthropic's, for a tool of a toolset. Names are unique only within one.
        namespace: OpenAI's, likewise.
        caller: The provider's own object, where its code made the call.
    """

    id: str
    name: str
    arguments: Any
    toolset_name: str | None = None
    namespace: str | None = None
    caller: Any = None


def to_tool_call(call: Call) -> ToolCall:
    arguments = call.arguments if takes_text(call) else call.parsed_arguments()
    return ToolCall(call.id, call.name, arguments, **msgspec.json.decode(call.extras or "{}"))


class Reply(Struct, frozen=True):
    """What the model answered.

    Attributes:
        text: The visible text.
        stop_reason: The provider's own, or "interrupted" for a stream that was cut.
        tool_calls: Those for the application. Calls of the recall tools are answered already, and
            those that were cut off, refused or malformed are left out.
        usage: All zero if the provider reported none.
        done: False while the model has something to respond to, so that the loop should go on.
        ending: Why the turn ended, in any format: "complete", "cut" by the output limit, "refused",
            "paused" by the provider, "interrupted", or "invalid-call".
    """

    text: str
    stop_reason: str | None
    tool_calls: list[ToolCall]
    usage: Usage
    done: bool
    ending: Ending = "complete"


class _Answered(Conflict):
    """Some reply has been stored since the request; it may be this one."""


async def record(session: Session, request: Request, response: Response) -> Reply:
    return (await store_reply(session, request, response))[0]


async def store_reply(
    session: Session, request: Request, response: Response, alone: bool = False
) -> tuple[Reply, Snapshot]:
    """Under the settings that the request was made with, whichever handle records it.

    `alone` where a message that came meanwhile is another caller's, and must not be recalled for this one.
    """
    receipt = receipt_of(request, session)
    name, setup, wire, sent = session.name, receipt.session.setup, receipt.session.wire, receipt.sent
    report, now = response.report, session.supervisor.clock()
    arrivals = await admit(receipt.session, response.messages, "response.messages")
    void = _void_calls(response, arrivals)
    recalled, costs = await _recall(session, wire, arrivals, void), wire.costs(report) if report else None
    lessons, events = None, list[Event]()
    if report:
        lessons = await session.supervisor.budget.ask(Measure(receipt.session, receipt.meter, sent, report))
        figures = report.usage, request.tokens, costs and costs[0], now - sent.at
        events = [UsageRecorded(name, setup.model, setup.provider, *figures), *lessons.events]

    def decide(snapshot: Snapshot) -> Change | None:
        lost = grew_from(snapshot.trail, receipt.trail, snapshot.revision - sent.revision) is False
        if (snapshot.key, snapshot.epoch) != (receipt.key, sent.epoch) or lost:
            raise Conflict("the conversation was rewound, deleted or restored after this request was made")
        if alone and snapshot.length != sent.length:
            raise Conflict("another list has been followed since this request was made")
        if snapshot.replied > sent.revision:
            raise _Answered
        meter = snapshot.meter
        if not arrivals and (report is None or (meter.last_sent and meter.last_sent.ticket == sent.ticket)):
            return None
        stale, paused = is_stale(snapshot, setup, sent.revision), response.ending == "paused"
        stamp = Stamp(
            now, sent.revision, sent.ticket, stale=stale, paused=paused, container=response.container
        )
        stamps = [structs.replace(stamp, void=positions) if positions else stamp for positions in void]
        if report and lessons:
            meter = _metered(meter, report, lessons, costs)
            stamps[:1] = [structs.replace(stamp, output=lessons.output) for stamp in stamps[:1]]
        change = changes.append(snapshot, name, setup, arrivals, stamps)
        if recalled:  # the ids of calls that came without one are known only now
            calls = _recall_calls([entry.message for entry in change.entries], void)
            results = [
                wire.admit(wire.format.result_message(call, *answered), "recall")
                for call, answered in zip(calls, recalled, strict=True)
            ]
            stamps += [Stamp(now)] * len(results)
            change = changes.append(snapshot, name, setup, [*arrivals, *results], stamps)
        edits: list[Edit] = [Metered(structs.replace(meter, last_sent=sent))]
        edits += [Limited(lessons.limit)] if lessons and lessons.limit else []
        return structs.replace(change, edits=edits, events=[*change.events, *events])

    with suppress(_Answered):
        written = await session.write(decide)
        entries = written.change.entries[: len(arrivals)] if written.change else ()
        return _reply(written.snapshot, wire, response, entries), written.snapshot
    log = await session.log()
    entries = await session.in_thread(_repeated, log, sent, arrivals)
    return _reply(log.snapshot, wire, response, entries), log.snapshot


def _void_calls(response: Response, arrivals: Sequence[Arrival]) -> list[tuple[int, ...]]:
    """For each message, the positions of the calls that must not run."""
    last = next((arrival.message.calls[-1] for arrival in reversed(arrivals) if arrival.message.calls), None)

    def is_void(call: Call) -> bool:
        may_be_half = response.may_end_in_a_call or takes_text(call) or not call.arguments
        is_cut = response.ending == "cut" and call is last and may_be_half
        return response.ending in ("refused", "invalid-call") or is_cut or is_malformed(call)

    return [tuple(at for at, call in enumerate(a.message.calls) if is_void(call)) for a in arrivals]


def _recall_calls(messages: Sequence[Message], void: Sequence[tuple[int, ...]]) -> list[Call]:
    return [
        call
        for message, positions in zip(messages, void, strict=True)
        for at, call in enumerate(message.calls)
        if call.name in RECALL_NAMES and at not in positions
    ]


async def _recall(
    session: Session, wire: Wire, arrivals: Sequence[Arrival], void: Sequence[tuple[int, ...]]
) -> list[tuple[str, bool]]:
    calls = _recall_calls([arrival.message for arrival in arrivals], void)
    if not calls or not wire.answers_recall:
        return []
    log = await session.log()
    return [await session.look_up(answer, log, call.name, call.arguments, len(calls)) for call in calls]


def _metered(meter: Meter, report: Report, lessons: Lessons, costs: tuple[float, float] | None) -> Meter:
    return structs.replace(
        meter.charged(costs),
        calibration=lessons.calibration,
        last_usage=report.usage,
        total=meter.total + report.usage,
        reports=meter.reports + 1,
        long_ttl_gain=lessons.long_ttl_gain,
    )


def _repeated(log: LogReader, sent: Sent, arrivals: Sequence[Arrival]) -> list[Entry]:
    entries = log.entries(sent.length, sent.length + _REPLY_REACH)
    own = [entry for entry in entries if entry.stamp.ticket == sent.ticket]
    if not own or [entry.message.wire for entry in own] != [arrival.message.wire for arrival in arrivals]:
        raise Conflict("another reply to this point of the conversation is already stored")
    return own


def _reply(snapshot: Snapshot, wire: Wire, response: Response, entries: Sequence[Entry]) -> Reply:
    by_server = {result.call_id for entry in entries for result in entry.message.results}
    calls = [call for entry in entries for call in entry.message.calls if call.id not in by_server]
    ending = (
        "invalid-call" if response.ending == "complete" and any(c.void for c in calls) else response.ending
    )
    may_retry, calls = ending == "invalid-call" and bool(calls), [call for call in calls if not call.void]
    ours = RECALL_NAMES if wire.answers_recall else ()
    last = next((step for step in reversed(snapshot.steps) if step.kind in ("reply", "user", "late")), None)
    waiting = last is not None and last.kind != "reply"
    if not entries:  # asking again would get the same refusal, unless the stream was merely cut
        waiting = response.stop_reason == INTERRUPTED
    return Reply(
        "".join(wire.format.reply_text(entry.message) for entry in entries),
        response.stop_reason,
        [to_tool_call(call) for call in calls if call.name not in ours],
        response.report.usage if response.report else Usage(),
        not (calls or waiting or may_retry or ending == "paused"),
        ending,
    )
