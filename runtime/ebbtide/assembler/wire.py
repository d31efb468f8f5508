"""A format, a model and a fixed prefix together: all that it takes to read messages and write requests."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from ebbtide_actors.model.message import Counts, Json, Media, Message, Shown
from ebbtide_actors.model.setup import Counter, RejectedSummary, SummaryJob
from ebbtide_actors.model.usage import CachePlan
from ebbtide_actors.model.view import Snapshot, Step
from ebbtide_actors.transcript.changes import Arrival

from ..formats import FORMATS
from ..formats.base import Format, Parts, Response, drop_markers
from ..formats.normalize import Malformed, measured, plain, repaired
from ..formats.payload import Payload, Spare
from ..providers.catalog import Traits
from ..providers.prices import Listing
from ..tokens.media import media_tokens
from ..tokens.text import count_sample
from .render import Rendering

_CALL_FRAMING = 6
_SEALED_PER_TOKEN = 6  # characters of signature for one token of the reasoning that it hides


class Wire(Struct, frozen=True, eq=False):
    format: Format
    model: str
    traits: Traits
    counter: Counter
    system: Any = None
    tools: list[Json] = []
    resources: str = ""
    options: Json = {}
    cache: CachePlan = CachePlan("off", "", None, "")  # for a summary job
    listing: Listing | None = None
    answers_recall: bool = False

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

    def parse(self, message: Json) -> Message:
        try:
            return self.format.parse(message)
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
        return Rendering(self.format, self.traits, self.resources)

    def payload(self, rendering: Rendering, view: Snapshot, cache: CachePlan, stream: bool) -> Payload:
        return self._payload(self._parts(rendering, view, cache, stream), rendering.spare)

    def _parts(self, rendering: Rendering, view: Snapshot, cache: CachePlan, stream: bool) -> Parts:
        messages, system = rendering.render(view), self.system
        if rendering.hoisted:
            blocks = [{"type": "text", "text": system}] if isinstance(system, str) else system or []
            system = [*blocks, *({"type": "text", "text": text} for text in rendering.hoisted)]
        return Parts(
            model=self.model,
            system=system,
            tools=self.tools,
            options=self.options,
            messages=messages,
            opening=rendering.opening,
            stream=stream,
            cache=cache,
            traits=self.traits,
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
            alone = Rendering(self.format, self.traits, "")
            parts = self._parts(alone, Snapshot(steps=(ask,)), structs.replace(self.cache, mode="off"), False)
            parts = structs.replace(parts, system=None, tools=[])
            options = {k: v for k, v in options.items() if k not in ("tool_choice", "parallel_tool_calls")}
        params = self._payload(structs.replace(parts, options=options), []).params()
        return SummaryJob(params, text, self.format.name, max_tokens)

    def summary_text(self, answer: Any) -> str:
        """The summariser may have used any provider, so its response may be in any format."""
        if isinstance(answer, str):
            return repaired(answer)
        for format in dict.fromkeys((self.format, *FORMATS.values())):
            try:
                response = format.read_response(dict(plain(answer, "summary")))
                messages = [format.parse(message) for message in response.messages]
            except (Malformed, ValueError, TypeError):
                continue
            if response.ending != "whole":
                raise RejectedSummary("the summary was cut off")
            if any(message.calls for message in messages):
                raise RejectedSummary("the summariser called a tool")
            return "\n".join(message.text for message in messages)
        raise RejectedSummary("the summariser returned neither text nor a provider's response")
