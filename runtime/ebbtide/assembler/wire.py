"""A format, a model and a fixed prefix together: all that it takes to read messages and write requests."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, structs

from ebbtide_actors.model.message import Counts, Json, Media, Message, Shown
from ebbtide_actors.model.setup import Counter, SummaryAnswer, SummaryJob
from ebbtide_actors.model.usage import CachePlan, Report
from ebbtide_actors.model.view import Snapshot, Step
from ebbtide_actors.transcript.changes import Arrival

from ..formats import FORMATS
from ..formats.base import Format, Parts, Response, drop_markers
from ..formats.normalize import Malformed, measured, plain, repaired
from ..formats.payload import Payload, Spare
from ..providers.catalog import Traits, find_provider
from ..providers.prices import Listing, find_listing
from ..tokens.media import media_tokens
from ..tokens.text import count_sample
from .render import Rendering, Target

_CALL_FRAMING = 6
_SEALED_PER_TOKEN = 6  # characters of signature for one token of the reasoning that it hides


class Wire(Struct, frozen=True, eq=False):
    target: Target
    model: str
    counter: Counter
    system: Any = None
    tools: list[Json] = []
    options: Json = {}
    cache: CachePlan = CachePlan("off", "", None, "")  # for a summary job
    listing: Listing | None = None
    answers_recall: bool = False
    buys_long_cache: bool = False  # at a price that the list lacks

    @property
    def format(self) -> Format:
        return self.target.format

    @property
    def traits(self) -> Traits:
        return self.target.server.traits

    def admit(self, given: Any, root: str) -> Arrival:
        """Checks one of the caller's messages and makes it ours."""
        message, size = measured(given, root)
        try:
            if not isinstance(message, dict):
                raise Malformed("", f"must be an object, not {type(given).__name__}")
            drop_markers(message)
            return Arrival(self.format.parse(message), size)
        except Malformed as fault:
            raise fault.public(root) from None

    def read_response(self, given: Any) -> Response:
        if isinstance(given, Response):  # from a replay, which has no provider
            return given
        response = plain(given, "response")
        try:
            if not isinstance(response, dict):
                raise Malformed("", f"must be an object, not {type(given).__name__}")
            return self.format.read_response(response)
        except Malformed as fault:
            raise fault.public("response") from None

    def parse(self, message: Json, format: str) -> Message:
        try:
            return FORMATS[format].parse(message)
        except Malformed as fault:
            raise fault.public("message") from None

    def count(self, message: Message, sampled: bool = False) -> Counts:
        count = self.counter
        own = count(message.text) + count(message.other) + self._media(message.media)
        for call in message.calls:
            own += count(f"{call.name} {call.arguments}") + _CALL_FRAMING
        reasoning = max(count(message.reasoning or ""), message.sealed // _SEALED_PER_TOKEN)
        results = [
            (count_sample(result.text, count) if sampled else count(result.text)) + self._media(result.media)
            for result in message.results
        ]
        return Counts(own, reasoning, tuple(results))

    def _media(self, media: Sequence[Media]) -> int:
        if not media:
            return 0
        return round(sum(media_tokens(item, self.traits, self.counter) for item in media) / self.traits.ratio)

    def rendering(self) -> Rendering:
        return Rendering(self.target)

    def payload(
        self, rendering: Rendering, view: Snapshot, cache: CachePlan, stream: bool, output: int
    ) -> Payload:
        """`output` is the room that is reserved for the reply."""
        parts, key = self._parts(rendering, view, cache, stream), self.format.output_keys[0]
        if (parts.options.get(key) or 0) > output:
            parts = structs.replace(parts, options=parts.options | {key: output})
        return self._payload(parts, rendering.spare)

    def _parts(self, rendering: Rendering, view: Snapshot, cache: CachePlan, stream: bool) -> Parts:
        messages, system = rendering.render(view), self.system
        if rendering.hoisted:
            blocks = [{"type": "text", "text": system}] if isinstance(system, str) else system or []
            system = [*blocks, *({"type": "text", "text": text} for text in rendering.hoisted)]
        return Parts(
            model=self.model,
            system=system if rendering.server.demands.system_role else None,
            tools=self.tools,
            options=_container(view) | self.options if self.format.has_containers else self.options,
            messages=messages,
            opening=rendering.opening,
            stream=stream,
            cache=cache,
            traits=self.traits,
            demands=rendering.server.demands,
        )

    def _payload(self, parts: Parts, spare: Spare) -> Payload:
        fields, provider = self.format.fields(parts), self.traits.provider
        for key in provider.rejects:
            fields.pop(key, None)
        return Payload(fields | provider.forces, self.format.messages_key, parts.messages, spare)

    def summary_job(self, view: Snapshot | None, prompt: str, text: str, max_tokens: int) -> SummaryJob:
        ask = Step("note", 0, shown=Shown(prompt, 0))
        options = self.format.summary_options(self.options, max_tokens, self.traits)
        if view:
            parts = self._parts(
                self.rendering(), structs.replace(view, steps=(*view.steps, ask)), self.cache, False
            )
        else:
            alone = Rendering(structs.replace(self.target, resources="", system=""))
            parts = self._parts(alone, Snapshot(steps=(ask,)), structs.replace(self.cache, mode="off"), False)
            parts = structs.replace(parts, system=None, tools=[])
            options = {k: v for k, v in options.items() if k not in ("tool_choice", "parallel_tool_calls")}
        params = self._payload(structs.replace(parts, options=options), []).params()
        return SummaryJob(params, text, self.format.name, max_tokens)

    def read_summary(self, answer: Any) -> SummaryAnswer:
        """The summariser may have used any provider, so its response may be in any format."""
        if isinstance(answer, str):
            return SummaryAnswer(repaired(answer))
        for format in dict.fromkeys((self.format, *FORMATS.values())):
            with suppress(Malformed, ValueError, TypeError):
                response = format.read_response(given := dict(plain(answer, "summary")))
                messages = [format.parse(message) for message in response.messages]
                fault = "the summariser called a tool" * any(message.calls for message in messages)
                return SummaryAnswer(
                    "\n".join(message.text for message in messages),
                    fault if response.ending == "complete" else "the summary was cut off",
                    self._summary_costs(given, response.report) if response.report else None,
                )
        return SummaryAnswer("", "the summariser returned neither text nor a provider's response")

    def _summary_costs(self, response: Json, report: Report) -> tuple[float, float] | None:
        model = str(
            response.get("model") or response.get("modelVersion") or response.get("model_version") or ""
        )
        if model.startswith(self.model):
            return self.costs(report)
        listing = find_listing(model, find_provider(None, model, False)) if model else None
        return listing.costs(report) if listing else None

    def costs(self, report: Report) -> tuple[float, float] | None:
        is_unlisted = self.buys_long_cache and report.usage.cache_write_tokens
        return self.listing.costs(report) if self.listing and not is_unlisted else None


def awaiting_server(view: Snapshot) -> Step | None:
    """The last reply, if a tool of the provider's is still running for it."""
    last = next((step for step in reversed(view.steps) if step.kind in ("reply", "user")), None)
    entries = last.entries if last and last.kind == "reply" and not last.flat else ()
    return last if any(entry.message.awaits_server for entry in entries) else None


def _container(view: Snapshot) -> Json:
    step = awaiting_server(view)
    stamps = (entry.stamp for entry in step.entries) if step else ()
    container = next((s.container for s in stamps if s.container), None)
    return {"container": container} if container else {}
