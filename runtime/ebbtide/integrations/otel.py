"""Spans and metrics from a runtime's events, through the OpenTelemetry API."""

import time
from collections.abc import Mapping

import anyio
from anyio.abc import TaskStatus

import ebbtide

from ..extras import needs_extra

with needs_extra("otel"):
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanKind, StatusCode

__all__ = ["export"]

Attributes = Mapping[str, str | int | float | tuple[str, ...]]

# Where the GenAI conventions spell a provider differently.
_PROVIDERS = {"gemini": "gcp.gemini", "codex": "openai"}
_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]
_ASSEMBLY_BUCKETS = [0.0001 * 2**power for power in range(14)]
_SHARE_BUCKETS = [tenth / 10 for tenth in range(1, 11)]


async def export(
    runtime: ebbtide.Runtime,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Exports until the runtime closes or the task is cancelled. The providers default to the global ones."""
    recorder = _Recorder(
        trace.get_tracer("ebbtide", tracer_provider=tracer_provider),
        metrics.get_meter("ebbtide", meter_provider=meter_provider),
    )
    async with runtime.subscribe() as events:
        task_status.started()
        async for event in events:
            recorder.record(event)


class _Recorder:
    """Conversation ids go on spans only: on a metric, each would be a time series of its own."""

    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter) -> None:
        def histogram(name: str, unit: str, about: str, buckets: list[float]) -> metrics.Histogram:
            return meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=buckets)

        counter = meter.create_counter
        self._tracer = tracer
        self._tokens = histogram("gen_ai.client.token.usage", "{token}", "Tokens used", _TOKEN_BUCKETS)
        self._duration = histogram("gen_ai.client.operation.duration", "s", "Model calls", _SECOND_BUCKETS)
        self._assembly = histogram("ebbtide.request.duration", "s", "Request assembly", _ASSEMBLY_BUCKETS)
        self._fill = histogram("ebbtide.request.fill", "1", "Share of the input budget", _SHARE_BUCKETS)
        self._cached = counter("ebbtide.cache.tokens", "{token}", "Tokens read from and written to the cache")
        self._misses = counter("ebbtide.cache.misses", "{miss}", "Prompt cache misses")
        self._cost = counter("ebbtide.cost", "USD", "Cost of model calls at list prices")
        self._levels = counter("ebbtide.budget.changes", "{change}", "Changes of budget level")
        self._compactions = counter("ebbtide.compactions", "{compaction}", "Compactions applied")
        self._failures = counter("ebbtide.compaction.failures", "{failure}", "Compactions that failed")
        self._saved = counter("ebbtide.compaction.saved", "{token}", "Tokens that compaction removed")
        self._offloaded = counter("ebbtide.outputs.offloaded", "{output}", "Outputs replaced by a preview")
        self._lost = counter("ebbtide.events.lost", "{event}", "Events that the exporter missed")

    def record(self, event: ebbtide.Event) -> None:
        match event:
            case ebbtide.RequestAssembled():
                self._request(event)
            case ebbtide.UsageRecorded():
                self._reply(event)
            case ebbtide.CompactionApplied():
                self._compaction(event)
            case ebbtide.CompactionFailed():
                self._failures.add(1)
                self._span(
                    "ebbtide.compact", event, 0, {"error.type": "CompactionFailed"}, error=event.reason
                )
            case ebbtide.BudgetLevelChanged():
                self._levels.add(1, {"ebbtide.budget.level": event.level})
            case ebbtide.CacheMissed():
                self._misses.add(1, {"ebbtide.cache.cause": event.cause})
            case ebbtide.OutputOffloaded():
                self._offloaded.add(1)
            case ebbtide.Lagged():
                self._lost.add(event.missed)

    def _request(self, event: ebbtide.RequestAssembled) -> None:
        model = _model(event)
        self._assembly.record(event.seconds, model)
        self._fill.record(event.tokens / event.budget, model)
        details: Attributes = {
            "ebbtide.request.tokens": event.tokens,
            "ebbtide.request.budget": event.budget,
            "ebbtide.request.messages": event.messages,
            "ebbtide.cache.mode": event.cache_mode,
        }
        self._span("ebbtide.request", event, event.seconds, {**model, **details})

    def _reply(self, event: ebbtide.UsageRecorded) -> None:
        usage, call = event.usage, {"gen_ai.operation.name": "chat", **_model(event)}
        self._duration.record(event.seconds, call)
        self._tokens.record(usage.input_tokens, {**call, "gen_ai.token.type": "input"})
        self._tokens.record(usage.output_tokens, {**call, "gen_ai.token.type": "output"})
        self._cached.add(usage.cache_read_tokens, {**call, "ebbtide.cache.operation": "read"})
        self._cached.add(usage.cache_write_tokens, {**call, "ebbtide.cache.operation": "write"})
        if event.cost is not None:
            self._cost.add(event.cost, call)
        details = {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            "ebbtide.request.tokens": event.forecast,
        }
        self._span(f"chat {event.model}", event, event.seconds, {**call, **details}, kind=SpanKind.CLIENT)

    def _compaction(self, event: ebbtide.CompactionApplied) -> None:
        trigger = {"ebbtide.compaction.trigger": event.trigger}
        self._compactions.add(1, trigger)
        self._saved.add(max(0, event.tokens_saved), trigger)
        details: Attributes = {
            "ebbtide.compaction.strategies": event.applied_strategies,
            "ebbtide.compaction.tokens_before": event.tokens_before,
            "ebbtide.compaction.tokens_after": event.tokens_after,
            "ebbtide.compaction.messages_removed": event.messages_removed,
        }
        self._span("ebbtide.compact", event, event.seconds, {**trigger, **details})

    def _span(
        self,
        name: str,
        event: ebbtide.Event,
        seconds: float,
        attributes: Attributes,
        *,
        kind: SpanKind = SpanKind.INTERNAL,
        error: str | None = None,
    ) -> None:
        """Events tell of finished work, so a span is dated back from now."""
        end = time.time_ns()
        span = self._tracer.start_span(
            name,
            Context(),  # whatever span is current in the exporter's task has nothing to do with the event
            kind,
            {"gen_ai.conversation.id": event.conversation, **attributes},
            start_time=end - int(max(0.0, seconds) * 1e9),
        )
        if error is not None:
            span.set_status(StatusCode.ERROR, error)
        span.end(end)


def _model(event: ebbtide.RequestAssembled | ebbtide.UsageRecorded) -> dict[str, str]:
    provider = _PROVIDERS.get(event.provider, event.provider)
    return {"gen_ai.request.model": event.model, "gen_ai.provider.name": provider}
