"""What is particular to a real Jaeger, to a scripted Tempo, and to reaching either."""

import socket
import time
import urllib.request

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import sgl_otel
from sgl_otel.query import SourceError
from sgl_otel.query.backends.http import QueryApi
from sgl_otel.spans import span as spans
from sgl_otel.spans.regions import start_region
from tests.support.tempo import Tempo

DUMP = "file:///dumps/step-000007.rank0.safetensors"


def send(endpoint, directory, name, prompt="Q: Why?\nA:"):
    sgl_otel.configure(directory=directory, endpoint=endpoint)
    with sgl_otel.region(name) as region, sgl_otel.generation("answer", prompt=prompt) as gen:
        region.add_event("asked", {"attempt": 1})
        spans.start_span("graph.step", {"sgl.dump.uri": DUMP}).end()
        gen.completion(" Because.")
    result = sgl_otel.flush(30)
    assert (result.sent, result.pending, result.dropped) == (3, 0, 0)
    return region.trace_id


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_region_sent_to_jaeger_is_read_back_by_name(jaeger, protocol, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    name = f"SENT OVER {protocol}"
    trace_id = send(jaeger.otlp_grpc if protocol == "grpc" else jaeger.otlp_http, tmp_path, name)

    (found,) = sgl_otel.search(name, jaeger.query_url)
    (generation,) = found.generations
    assert (found.trace_id, found.dumps) == (trace_id, [DUMP])
    assert (generation.prompt, generation.completion) == ("Q: Why?\nA:", " Because.")
    assert [(event.name, event.attributes) for event in found.events] == [("asked", {"attempt": 1})]
    assert trace_id in cli("search", "--region", name, "--source", jaeger.query_url).out
    assert cli("show", trace_id, "--source", jaeger.query_url) == cli("show", trace_id)


@pytest.mark.slow
def test_jaeger_keeps_its_traces_across_a_restart(own_jaeger, tmp_path):
    assert sgl_otel.search(None, own_jaeger.query_url) == []
    trace_id = send(own_jaeger.otlp_http, tmp_path, "KEPT")
    own_jaeger.stop()
    own_jaeger.start()
    assert [each.trace_id for each in sgl_otel.search(None, own_jaeger.query_url)] == [trace_id]


def test_a_span_that_jaeger_was_sent_twice_is_read_once(jaeger, tmp_path, cli):
    send(jaeger.otlp_http, tmp_path, "TWICE")
    assert cli("push", "--all", "--source", tmp_path, "--endpoint", jaeger.otlp_http).status == 0
    assert sgl_otel.search("TWICE", jaeger.query_url) == sgl_otel.search("TWICE", tmp_path)


def test_more_regions_in_one_instant_than_a_page_holds_are_all_found(jaeger, tmp_path):
    sgl_otel.configure(directory=tmp_path, endpoint=jaeger.otlp_http)
    start = time.time_ns()
    for _ in range(150):
        start_region("AT ONCE", start_ns=start).end()
    sgl_otel.flush(30)
    found = sgl_otel.search("AT ONCE", jaeger.query_url, limit=None)
    assert len(found) == 150
    assert found == sgl_otel.search("AT ONCE", tmp_path, limit=None)


@pytest.mark.slow
def test_a_busy_service_with_no_regions_is_given_up_on_aloud(own_jaeger, tmp_path):
    send(own_jaeger.otlp_http, tmp_path, "OURS")
    provider = TracerProvider()
    exporter = OTLPSpanExporter(f"{own_jaeger.otlp_http}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=4096))
    for _ in range(2100):
        provider.get_tracer("web").start_span("GET /").end()
    provider.shutdown()

    found = sgl_otel.search(None, own_jaeger.query_url)
    assert [each.name for each in found] == ["OURS"]
    assert "Stopped reading the service 'unknown_service" in found.notes[0]
    assert sgl_otel.search("OURS", own_jaeger.query_url).complete


def test_a_jaeger_that_refuses_the_distant_past_still_gives_the_last_month(
    corpus_in_jaeger, monkeypatch
):
    def refusing(api, path, parameters={}):  # noqa: B006
        if parameters.get("query.start_time_min", "").startswith("1970"):
            raise SourceError("too many indexes")
        return answering(api, path, parameters)

    assert len(sgl_otel.search("OLD", corpus_in_jaeger)) == 2
    answering = QueryApi.json
    monkeypatch.setattr(QueryApi, "json", refusing)
    found = sgl_otel.search("OLD", corpus_in_jaeger)
    assert [each.attributes["days"] for each in found] == [10]
    assert "was searched: too many indexes" in found.notes[0]


@pytest.mark.parametrize("form", ["{}/", "http://{}/search?service=x", "http://{}/trace/0af7"])
def test_jaegers_address_works_as_people_copy_it(corpus_in_jaeger, form):
    source = form.format(corpus_in_jaeger.removeprefix("http://"))
    assert len(sgl_otel.search("TEXT_QA", source)) == 1


def test_an_unreachable_source_gets_one_line_without_the_password(cli):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        done = cli("search", "--region", "R", "--source", f"http://me:secret@{address}")
    assert (done.status, done.out) == (2, "")
    (line,) = done.err.splitlines()
    assert f"cannot reach http://{address} (Connection refused)" in line
    assert "docker compose up -d" in line


@pytest.mark.parametrize("port", ["otlp_http", "otlp_grpc"])
def test_an_otlp_port_given_as_the_source_is_told_from_the_query_port(jaeger, port):
    with pytest.raises(sgl_otel.Error, match="Jaeger's query port is 16686"):
        sgl_otel.search("R", getattr(jaeger, port))


def test_tls_to_a_plain_port_says_so(jaeger):
    with pytest.raises(sgl_otel.Error, match="use http:// if it has no TLS"):
        sgl_otel.search("R", jaeger.query_url.replace("http:", "https:"))


@pytest.mark.parametrize("source", ["s3://bucket/x", "http://", "http://127.0.0.1:port"])
def test_a_malformed_url_is_refused_before_any_connection(source):
    with pytest.raises(sgl_otel.Error, match="must be a folder or a URL"):
        sgl_otel.search("R", source)


def test_tempo_is_searched_back_to_its_retention_and_says_so(corpus_in_tempo):
    found = sgl_otel.search("OLD", corpus_in_tempo)
    assert [each.attributes["days"] for each in found] == [10]
    assert "To look further back" in found.notes[0]


def test_tempo_with_a_short_max_duration_is_asked_in_shorter_ranges(tmp_path):
    with Tempo(max_duration=24 * 3600) as tempo:
        trace_id = send(tempo.url, tmp_path, "R")
        assert [each.trace_id for each in sgl_otel.search("R", tempo.url)] == [trace_id]


def test_spans_within_tempos_cutoff_are_not_missed_in_silence(tmp_path):
    with Tempo() as tempo:
        send(tempo.url, tmp_path, "R")
        assert sgl_otel.search("R", tempo.url, since="1h").complete
        tempo.cutoff = 290  # So that a stall of the machine leaves the span within it.
        for since in ("10s", "1h"):
            found = sgl_otel.search("R", tempo.url, since=since)
            assert (len(found), "query_end_cutoff" in found.notes[0]) == (0, True)


@pytest.mark.parametrize("until", [None, "10m"])
def test_spans_that_reached_tempo_late_are_found(until, tmp_path):
    with Tempo() as tempo:
        tempo.slack = 120
        sgl_otel.configure(directory=tmp_path, endpoint=tempo.url)
        for seconds in range(3600, 3700):  # More than a page, so that the range is split.
            start = time.time_ns() - seconds * 10**9
            spans.start_span("R", {"sgl.kind": "region"}, start_ns=start).end(start + 1)
        sgl_otel.flush(30)
        assert len(sgl_otel.search("R", tempo.url, None, since="2h", until=until)) == 100


@pytest.mark.slow
def test_a_region_from_a_clock_that_is_ahead_is_found_in_jaeger(own_jaeger, tmp_path):
    sgl_otel.configure(directory=tmp_path, endpoint=own_jaeger.otlp_http)
    for days in (0, 400):
        start = time.time_ns() + days * 86_400 * 10**9
        spans.start_span("R", {"sgl.kind": "region", "days": days}, start_ns=start).end(start + 9)
    sgl_otel.flush(30)
    found = sgl_otel.search("R", own_jaeger.query_url)
    assert ([each.attributes["days"] for each in found], found.complete) == ([400, 0], True)


def test_jaeger_serves_the_pages_configuration(jaeger):
    page = urllib.request.urlopen(jaeger.query_url).read().decode()
    assert "Invalid outputs" in page


def test_tempos_ids_without_leading_zeros_still_find_the_trace(tmp_path, monkeypatch, cli):
    bits = spans.ids.getrandbits
    monkeypatch.setattr(spans.ids, "getrandbits", lambda count: bits(count - 12))
    with Tempo() as tempo:
        trace_id = send(tempo.url, tmp_path, "R")
        assert sgl_otel.search("R", tempo.url) == sgl_otel.search("R", tmp_path)
        assert trace_id in cli("show", trace_id.lstrip("0"), "--source", tempo.url).out


def test_a_trace_that_tempo_cut_is_not_passed_off_as_whole(tmp_path):
    with Tempo(max_attribute_bytes=2048) as tempo:
        send(tempo.url, tmp_path, "R", prompt="x" * 5000)
        tempo.partial = True
        notes = sgl_otel.search("R", tempo.url, since="1h").notes
    assert "only part of trace" in notes[0]
    assert "set distributor.max_attribute_bytes to 0" in notes[1]


def test_headers_reach_a_source_that_wants_them(tmp_path, monkeypatch):
    with Tempo(tenant="team a") as tempo:
        send(tempo.url, tmp_path, "R")
        with pytest.raises(sgl_otel.Error, match=r"HTTP 401.*SGL_OTEL_SOURCE_HEADERS"):
            sgl_otel.search("R", tempo.url)
        monkeypatch.setenv("SGL_OTEL_SOURCE_HEADERS", "X-Scope-OrgID=team%20a")
        assert len(sgl_otel.search("R", tempo.url)) == 1


def test_a_backend_that_fails_is_an_error_and_not_an_empty_list(monkeypatch):
    with Tempo() as tempo:
        monkeypatch.setattr(tempo, "_search", lambda *arguments: (500, "querier\nis down"))
        with pytest.raises(sgl_otel.Error, match="HTTP 500 'querier is down'"):
            sgl_otel.search("R", tempo.url)
