"""Drives the real runtime through a recording: a request before each recorded reply, at its recorded time."""

from collections.abc import Awaitable, Callable
from itertools import cycle, islice
from pathlib import Path

import anyio
import anyio.to_thread
from msgspec import Struct

from ebbtide_actors.budget.rules import gauge, marks
from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Json, Message
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.setup import SummaryJob
from ebbtide_actors.model.usage import Report as Reported
from ebbtide_actors.model.usage import Usage

from .. import Conversation, Request, Runtime
from ..formats import FORMATS
from ..formats.base import Response
from ..formats.normalize import Malformed
from ..providers.catalog import find_provider
from ..providers.prices import find_listing, find_window
from ..tokens.text import load_tokenizer
from .baseline import Baseline
from .cache import OUTPUT_PRICE, Cache, cache_for
from .journal import Journal
from .ledger import Ledger
from .misses import Misses
from .names import Names, unseen
from .prompt import Reader, size
from .recording import BadRecording, Recording
from .report import Point, Report, share

CONVERSATION = "replay"
POLICIES = {"default": Policy(), "economy": Policy.economy()}
# A simulated summary holds no names, so it earns no credit against blind calls.
_FILLER = ("the", "agent", "worked", "on", "this", "task", "and", "made", "some", "progress")


class Step(Struct, frozen=True):
    """A request whose reply is not recorded yet."""

    chat: Conversation
    params: Json
    message: int  # how many messages came before it
    missing: Names  # what the reply's calls need and the request lacks
    compactions: int  # how many came before it


Observer = Callable[[Step], Awaitable[None]]


async def replay(
    recording: Recording,
    *,
    window: int | None = None,
    policy: Policy | None = None,
    tokenizer: str = "o200k_base",
    ratio: float = 1.0,
    summary_tokens: int = 0,
    store: str | Path = ":memory:",
    observe: Observer | None = None,
    cache: Cache | None = None,
) -> Report:
    """The provider counts `ratio` times what `tokenizer` does. `summary_tokens` turns a summariser on."""
    policy, window = policy or Policy(), window or recording.window or _listed_window(recording)
    # The cache model is Anthropic's, so a model of another provider gets the markers that it needs.
    lacks_markers = not find_provider(None, recording.model, False).markers
    tokenizer, count = await anyio.to_thread.run_sync(load_tokenizer, tokenizer)
    cache = cache or cache_for(recording.format, recording.model)
    player = _Player(recording, Reader(recording.format, count, ratio), cache, summary_tokens, observe)
    async with Runtime(store, tokenizer=tokenizer, clock=lambda: player.now) as runtime:
        chat = await runtime.conversation(
            CONVERSATION,
            format=recording.format,
            model=recording.model,
            provider="anthropic" if lacks_markers and FORMATS[recording.format].marks_blocks else None,
            window=window,
            options=recording.options,
            resources=recording.resources,
            system=recording.system,
            tools=recording.tools,
            policy=policy,
            summarizer=player.summarise if summary_tokens else None,
            # Logs often omit the tools, but an agent that had any would pay for the recall tools too.
            recall=any(message.calls for message in player.messages) or None,
        )
        gauged = gauge(await chat._session.read(), chat._session.setup)
        budget, watermarks = gauged.budget, marks(gauged, policy)
        baseline = Baseline(window, player.head, player.reader.tokens, player.cache.minimum)
        journal = Journal()
        await journal.keep(runtime, lambda: player.play(chat, baseline))

    ours, theirs = player.ours, player.theirs
    return Report(
        format=recording.format,
        model=recording.model,
        tokenizer=tokenizer,
        cache_model=player.cache.name,
        window=window,
        budget=budget,
        watermarks=watermarks,
        messages=len(recording.messages),
        transcript_tokens=player.transcript_tokens,
        requests=len(player.timeline),
        compactions=len(journal.compactions),
        summaries=player.summaries,
        offloaded_outputs=journal.offloaded_outputs,
        peak_tokens=ours.peak,
        bill=round(ours.bill, 1),
        bill_ratio=round(share(ours.bill, theirs.bill), 4),
        hit_ratio=round(ours.hit_ratio, 4),
        calls_using_names=player.misses.shares["names"].of,
        blind_calls=player.misses.shares["names"].missed,
        misses=player.misses.shares,
        baseline_compactions=baseline.compactions,
        baseline_peak_tokens=theirs.peak,
        baseline_bill=round(theirs.bill, 1),
        baseline_hit_ratio=round(theirs.hit_ratio, 4),
        baseline_blind_calls=player.baseline_blind_calls,
        assumptions=recording.assumptions,
        compaction_log=journal.compactions,
        timeline=player.timeline,
    )


def _listed_window(recording: Recording) -> int:
    provider = find_provider(None, recording.model, False)
    if not (window := find_window(recording.model, provider, find_listing(recording.model, provider))):
        raise BadRecording(f"the context window of the model {recording.model!r} is unknown; pass --window")
    return window


class _Player:
    """Plays the application, the provider and the summariser."""

    def __init__(
        self,
        recording: Recording,
        reader: Reader,
        cache: Cache,
        summary_tokens: int,
        observe: Observer | None,
    ):
        self._recording, self._format = recording, FORMATS[recording.format]
        self._summary_tokens, self._observe = summary_tokens, observe
        self.reader = reader
        self.messages = [self._parse(index) for index in range(len(recording.messages))]
        self.head = reader.head(recording.tools, recording.system)
        self.head += reader.head([], list(recording.resources.values()))
        self.cache, self.misses = cache, Misses(self.head)
        self.ours, self.theirs = Ledger(self.cache.write_price), Ledger(self.cache.write_price)
        self.now = recording.times[0]
        self.timeline: list[Point] = []
        self.transcript_tokens, self.summaries, self.baseline_blind_calls = size(self.head), 0, 0

    def _parse(self, index: int) -> Message:
        try:
            return self._format.parse(self._recording.messages[index])
        except Malformed as fault:
            cause = fault.public("message")
            raise BadRecording(f"message {index + 1} is not valid {self._format.name}: {cause}") from None

    async def play(self, chat: Conversation, baseline: Baseline) -> None:
        messages, start, answered = self.messages, 0, 0
        while start < len(messages):
            stop = start + 1
            if messages[start].role == "assistant" and start and messages[start - 1].role != "assistant":
                while stop < len(messages) and messages[stop].role == "assistant" and messages[stop].joins:
                    stop += 1
                answered = await self._exchange(chat, baseline, start, stop)
            elif answered and messages[start].results:
                answered -= 1
            else:
                self.now, answered = self._recording.times[start], 0
                try:
                    await chat.append(messages[start].wire)
                except InvalidMessage as error:
                    raise BadRecording(f"message {start + 1}: {error}") from None
            # Before the clock moves on, so that background work happens at the same time in every run.
            await chat.settle()
            for message in messages[start:stop]:
                blocks = self.reader.message(message.wire)
                baseline.add(message, blocks)
                self.transcript_tokens += size(blocks)
                self.misses.add(message, blocks)
            start = stop
        if messages[-1].role == "user":  # a request body ends where its reply is due
            await self._request(chat, baseline, len(messages), [])

    async def _exchange(self, chat: Conversation, baseline: Baseline, start: int, stop: int) -> int:
        """Returns how many of the next messages the runtime wrote itself, in answer to its recall tools."""
        recorded = self.messages[start:stop]
        request, usage = await self._request(chat, baseline, start, recorded)
        self.now = self._recording.times[stop - 1]
        response = Response([message.wire for message in recorded], None, Reported(usage, usage.input_tokens))
        reply = await chat.record(request, response)
        if len(reply.tool_calls) == sum(len(message.calls) for message in recorded):
            return 0
        return max(0, (await chat.status()).messages - stop)

    async def _request(
        self, chat: Conversation, baseline: Baseline, index: int, reply: list[Message]
    ) -> tuple[Request, Usage]:
        request = await chat.request()
        blocks = self.reader.request(request.params)
        charge = self.cache.charge(blocks, self.now)
        self.ours.enter(charge)
        their_charge, their_summary = baseline.request(self.now)
        self.theirs.enter(their_charge)
        self.theirs.bill += their_summary

        missing, theirs = self.misses.judge(blocks, reply), baseline.shown()
        self.baseline_blind_calls += sum(bool(unseen(needed, theirs)) for needed in self.misses.needs(reply))

        self.timeline.append(
            Point(
                message=index,
                seconds=round(self.now - self._recording.times[0], 3),
                tokens=charge.tokens,
                cache_read_tokens=charge.read,
                cache_write_tokens=charge.written,
                bill=round(self.ours.bill, 1),
                baseline_tokens=their_charge.tokens,
                baseline_bill=round(self.theirs.bill, 1),
            )
        )
        await chat.settle()
        if self._observe:
            await self._observe(Step(chat, request.params, index, missing, request._receipt.sent.compactions))
        output = sum(size(self.reader.message(message.wire)) for message in reply)
        return request, Usage(charge.tokens, output, charge.read, charge.written)

    async def summarise(self, job: SummaryJob) -> str:
        tokens = min(self._summary_tokens, job.max_tokens)
        charge = self.cache.charge(self.reader.request(job.params), self.now)
        self.ours.bill += charge.cost(self.cache.write_price) + tokens * OUTPUT_PRICE
        self.summaries += 1
        return " ".join(islice(cycle(_FILLER), tokens))
