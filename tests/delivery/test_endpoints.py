import pytest

import sgl_otel
from sgl_otel._core.endpoint import Endpoint, find_endpoint
from tests.support.receiver import Receiver

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.mark.parametrize(
    "typed",
    [
        "127.0.0.1:{}",
        "http://127.0.0.1:{}/",
        "http://127.0.0.1:{}/v1/traces",
        "http://127.0.0.1:{}/v1/traces/",
        '"http://127.0.0.1:{}"',
        " 'HTTP://127.0.0.1:{}' \r",
    ],
)
def test_an_endpoint_works_as_people_type_it(typed, tmp_path, monkeypatch):
    with Receiver() as receiver:
        monkeypatch.setenv(ENDPOINT, typed.format(receiver.port))
        sgl_otel.configure(directory=tmp_path)
        sgl_otel.region("R").end()
        assert sgl_otel.flush(30).sent == 1
    assert receiver.paths == ["/v1/traces"]


@pytest.mark.parametrize(
    ("typed", "url", "protocol"),
    [
        ("localhost:4317", "http://localhost:4317", "grpc"),
        ("https://tempo.example:4317/v1/traces", "https://tempo.example:4317", "grpc"),
        ("grpc://collector", "http://collector:4317", "grpc"),
        ("collector", "http://collector:4318/v1/traces", "http/protobuf"),
        ("[::1]:4318", "http://[::1]:4318/v1/traces", "http/protobuf"),
        ("otlp.example:443/otlp", "https://otlp.example:443/otlp/v1/traces", "http/protobuf"),
    ],
)
def test_the_protocol_and_scheme_follow_from_the_port(typed, url, protocol):
    assert find_endpoint(typed) == Endpoint(url, protocol)


def test_the_argument_wins_then_the_variable_for_traces(monkeypatch):
    monkeypatch.setenv(ENDPOINT, "general:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "traces:2/own/path")
    assert find_endpoint("given:3").url == "http://given:3/v1/traces"
    assert find_endpoint().url == "http://traces:2/own/path"
    assert find_endpoint("") is None


def test_the_path_in_the_variable_for_traces_is_used_as_it_is(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://traces:2/ingest/")
    assert find_endpoint().url == "http://traces:2/ingest/"


@pytest.mark.parametrize(
    ("chosen", "sends", "warns"),
    [("none", False, 0), ("console", False, 1), ("zipkin", False, 1), ("console, OTLP", True, 1)],
)
def test_spans_are_sent_only_if_otlp_is_among_the_exporters(
    chosen, sends, warns, tmp_path, monkeypatch, caplog
):
    sgl_otel.configure(directory=tmp_path)
    with Receiver() as receiver:
        monkeypatch.setenv(ENDPOINT, receiver.url)
        monkeypatch.setenv("OTEL_TRACES_EXPORTER", chosen)
        sgl_otel.configure(directory=tmp_path)
        sgl_otel.region("R").end()
        assert sgl_otel.flush(30).sent == sends
    assert caplog.text.count("is not supported") == warns


def test_a_password_in_the_address_is_never_shown():
    assert str(find_endpoint("https://me:pw@host/x?key=pw")) == "https://host/x/v1/traces"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({ENDPOINT: "http://localhost:16686"}, "Jaeger's UI"),
        ({ENDPOINT: "ftp://localhost"}, ENDPOINT),
        ({ENDPOINT: "localhost:port"}, ENDPOINT),
        ({ENDPOINT: "local host"}, ENDPOINT),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "thrift"}, "OTEL_EXPORTER_OTLP_PROTOCOL"),
        ({"OTEL_EXPORTER_OTLP_CERTIFICATE": "missing.pem"}, "OTEL_EXPORTER_OTLP_CERTIFICATE"),
        ({"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "NO_CONTNET"}, "NO_CONTENT"),
        ({"SGL_OTEL_JOURNAL_MB": "lots"}, "SGL_OTEL_JOURNAL_MB"),
        ({"SGL_OTEL_DIR": __file__}, "SGL_OTEL_DIR"),
    ],
)
def test_a_bad_setting_is_one_line_that_names_it(variables, message, monkeypatch):
    for name, value in {ENDPOINT: Receiver().url, **variables}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(sgl_otel.Error, match=message) as raised:
        sgl_otel.configure()
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "argument",
    [{"capture_content": "false"}, {"redact": "secret"}, {"directory": 3}, {"tracer_provider": 1}],
)
def test_a_bad_argument_is_named_and_leaves_tracing_as_it_was(argument, tracing):
    with pytest.raises(sgl_otel.Error, match=next(iter(argument))):
        sgl_otel.configure(**argument)
    sgl_otel.region("still on").end()
    assert len(sgl_otel.search("still on", source=tracing)) == 1
