"""Beside the application's own OpenTelemetry set-up."""

import random

import pytest
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import sgl_otel
from sgl_otel import generation, region
from tests.support.programs import script
from tests.support.receiver import Receiver


@pytest.fixture
def application():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def test_the_provider_delivers_and_the_journal_has_the_whole_trace(application, tmp_path):
    provider, exporter = application
    tracer = provider.get_tracer("app")
    with Receiver() as receiver:
        for _ in range(2):
            sgl_otel.configure(directory=tmp_path, tracer_provider=provider, endpoint=receiver.url)
        with (
            tracer.start_as_current_span("request") as request,
            region("R"),
            tracer.start_as_current_span("db", attributes={"http.request.header.key": "k"}),
            generation("g", prompt="Q") as gen,
        ):
            gen.completion("A")
        sgl_otel.flush()
    (found,) = sgl_otel.search("R", source=tmp_path)
    delivered = exporter.get_finished_spans()
    assert [span.name for span in delivered] == ["gen g", "db", "R", "request"]
    assert delivered[0].events[0].attributes["gen_ai.prompt"] == "Q"
    assert f"{delivered[2].context.span_id:016x}" == found.span_id
    assert found.parent_id == f"{request.context.span_id:016x}"
    assert [span.name for span in found.spans] == ["db", "gen g"]
    assert (found.spans[0].attributes, receiver.spans) == ({}, [])


def test_the_providers_event_limit_spares_the_prompt_and_gets_a_warning(
    application, tmp_path, caplog
):
    provider, exporter = application
    sgl_otel.configure(directory=tmp_path, tracer_provider=provider)
    with region("R"), generation(prompt="Q") as gen:
        for number in range(200):
            gen.span.add_event("token", {"n": number})
    delivered = exporter.get_finished_spans()[0]
    assert (delivered.events[-1].attributes["gen_ai.prompt"], delivered.dropped_events) == ("Q", 73)
    assert "span limits cut parts of 'text_completion'" in caplog.text


def test_the_providers_sampler_decides(tmp_path):
    provider = TracerProvider(sampler=sampling.ALWAYS_OFF, shutdown_on_exit=False)
    sgl_otel.configure(directory=tmp_path, tracer_provider=provider)
    with region("R"), generation(prompt="Q"):
        pass
    assert list(tmp_path.iterdir()) == []


def test_our_spans_in_a_provider_leave_random_alone(application, tmp_path):
    sgl_otel.configure(directory=tmp_path, tracer_provider=application[0])
    state = random.getstate()
    region("R").end()
    assert random.getstate() == state


def test_without_content_capture_other_libraries_text_stays_out(application, tmp_path):
    provider, _ = application
    sgl_otel.configure(directory=tmp_path, tracer_provider=provider, capture_content=False)
    with region("R"):
        provider.get_tracer("peer").start_span("chat", attributes={"input": "Q", "n": 2}).end()
    assert sgl_otel.search("R", source=tmp_path)[0].spans[0].attributes == {"n": 2}


@pytest.mark.slow
def test_global_providers_are_found_and_get_the_client_metrics(tmp_path):
    done = script(
        """
        import sgl_otel
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider

        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        trace.set_tracer_provider(TracerProvider())
        sgl_otel.configure()
        with sgl_otel.region("R"), sgl_otel.generation(prompt="Q", model="m") as gen:
            trace.get_tracer("app").start_span("theirs").end()
            gen.chunk("A")
            gen.usage(input_tokens=3, output_tokens=1)
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
            print(metric.name, *(point.count for point in metric.data.data_points))
        """,
        env={"SGL_OTEL_DIR": tmp_path},
    )
    assert sorted(done.stdout.splitlines()) == [
        "gen_ai.client.operation.duration 1",
        "gen_ai.client.operation.time_to_first_chunk 1",
        "gen_ai.client.token.usage 1 1",
    ]
    assert "theirs" in [span.name for span in sgl_otel.search("R", source=tmp_path)[0].spans]


LATE_PROVIDER = """
import sys, sgl_otel
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

sgl_otel.configure(capture_content=False)
with sgl_otel.region("open across"):
    sgl_otel.region("before").end()
    provider = TracerProvider()
    trace.set_tracer_provider(provider)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter("%s/v1/traces")))
    with sgl_otel.region("after"), trace.get_tracer("app").start_as_current_span("step"):
        sgl_otel.generation("g", prompt="Qwyx").end()
print(sgl_otel.flush(30).pending)
"""


@pytest.mark.slow
@pytest.mark.parametrize("same_receiver", [True, False])
def test_a_late_provider_gets_later_spans_and_no_receiver_gets_one_twice(same_receiver, tmp_path):
    with Receiver() as ours, Receiver() as other:
        source = LATE_PROVIDER % (ours if same_receiver else other).url
        done = script(source, cwd=tmp_path, env=ours.environment)
    later = ["after", "gen g", "step"]
    assert (done.stdout, done.stderr) == ("0\n", "")
    assert sorted(span.name for span in ours.spans) == sorted(["open across", "before", *later])
    assert sorted(span.name for span in other.spans) == ([] if same_receiver else later)
    assert "Qwyx" not in str([ours.spans, other.spans])
    assert len(sgl_otel.search("open across", tmp_path / ".sgl-otel")[0].spans) == 4
