import anyio
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import ebbtide
from ebbtide.integrations import otel
from support.fake import FakeProvider

pytestmark = pytest.mark.anyio
SECRET = "marmalade"


async def observed(summarizer=None):
    """Runs a chat that compacts. Returns the provider, the spans, and each metric's points."""
    exporter, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    provider = FakeProvider("anthropic")

    async def export(runtime, task_status):
        meters = MeterProvider([reader])
        with tracers.get_tracer("test").start_as_current_span("startup", end_on_exit=False):
            await otel.export(
                runtime, tracer_provider=tracers, meter_provider=meters, task_status=task_status
            )

    async with anyio.create_task_group() as tasks, ebbtide.Runtime(":memory:") as runtime:
        await tasks.start(export, runtime)
        chat = await runtime.conversation(
            "user-42",
            format="anthropic",
            model="claude-sonnet-4-5",
            window=12_000,
            options={"max_tokens": 1_000},
            summarizer=summarizer,
        )
        for number in range(20):
            await chat.append({"role": "user", "content": f"{number}: more {SECRET}, please. " * 100})
            request = await chat.request()
            await chat.record(request, provider.respond(request.params))
            await chat.settle()
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return provider, exporter.get_finished_spans(), {m.name: m.data.data_points for m in scope.metrics}


async def test_calls_and_compactions_become_spans_and_metrics():
    provider, spans, metrics = await observed()

    calls = [span for span in spans if span.name == "chat claude-sonnet-4-5"]
    assert [span.attributes["gen_ai.usage.input_tokens"] for span in calls] == provider.requests
    assert calls[0].kind == SpanKind.CLIENT and calls[0].attributes["gen_ai.provider.name"] == "anthropic"
    assert all(span.attributes["gen_ai.conversation.id"] == "user-42" for span in spans)
    assert all(span.parent is None and span.start_time <= span.end_time for span in spans)

    tokens = {point.attributes["gen_ai.token.type"]: point for point in metrics["gen_ai.client.token.usage"]}
    assert tokens["input"].sum == sum(provider.requests) and tokens["output"].count == 20
    cached = {point.attributes["ebbtide.cache.operation"]: point for point in metrics["ebbtide.cache.tokens"]}
    assert cached["read"].value > 0 and metrics["ebbtide.cost"][0].value > 0
    compactions = sum(span.name == "ebbtide.compact" for span in spans)
    assert sum(point.value for point in metrics["ebbtide.compactions"]) == compactions > 0
    assert "user-42" not in repr(metrics)


async def test_a_failed_summary_is_an_error_span_without_message_text():
    async def summarize(job):
        raise RuntimeError(job.text)

    _, spans, metrics = await observed(summarize)
    failed = [span for span in spans if span.status.status_code == StatusCode.ERROR]
    assert len(failed) == metrics["ebbtide.compaction.failures"][0].value > 0
    assert SECRET not in repr(metrics) + "".join(span.to_json() for span in spans)
