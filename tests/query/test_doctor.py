"""`sgl-otel doctor`."""

import json
import socket

import pytest

import sgl_otel
from sgl_otel import _setup
from sgl_otel._core.endpoint import find_endpoint
from sgl_otel._core.patcher import Integration, Wrap
from sgl_otel.query.backends.canary import likely_sources
from tests.support import programs
from tests.support.tempo import Tempo

TOO_NEW = Integration("yaml", [Wrap("yaml", "load", print)], "PyYAML", "<1")


@pytest.fixture
def doctor(cli, tmp_path, monkeypatch):
    """Returns the exit status and the checks. Integrations are left out, since imports are slow."""
    monkeypatch.setenv("SGL_OTEL_DIR", str(tmp_path / "data"))
    for trigger in list(_setup.INTEGRATIONS):
        monkeypatch.delitem(_setup.INTEGRATIONS, trigger)

    def run(*arguments, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        done = cli("doctor", "--json", *arguments)
        checks = json.loads(done.out)["checks"]
        return done.status, {each["name"]: (each["ok"], each["detail"]) for each in checks}

    return run


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.slow
def test_with_the_real_libraries_every_integration_is_applied_and_nothing_is_left(tmp_path):
    done = programs.cli("doctor", cwd=tmp_path)
    integrations = done.stdout.partition("Integrations\n")[2].partition("\nC")[0]
    assert integrations.count("✓") == integrations.count("applied") == len(_setup.INTEGRATIONS)
    assert "came back whole from the journal" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_a_library_without_the_module_that_we_hook_is_no_fault(doctor, monkeypatch):
    monkeypatch.setitem(_setup.INTEGRATIONS, "yaml.backends.core", "never.resolved:NAME")
    status, checks = doctor()
    assert status == 0
    assert checks["yaml"] == (None, "not traced: this version has no yaml.backends.core")


def test_an_integration_that_is_not_applied_comes_with_the_reason(doctor, monkeypatch):
    monkeypatch.setattr(_setup, "TOO_NEW", TOO_NEW, raising=False)
    monkeypatch.setitem(_setup.INTEGRATIONS, "yaml", "sgl_otel._setup:TOO_NEW")
    monkeypatch.setitem(_setup.INTEGRATIONS, "absent_library.module", "unused:unused")
    status, checks = doctor()
    assert status == 1
    assert "is outside the supported <1" in checks["yaml"][1]
    assert checks["absent_library"] == (None, "not installed")


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_canary_comes_back_from_jaeger_whatever_is_sampled_or_hidden(doctor, jaeger, protocol):
    status, checks = doctor(
        *("--source", jaeger.query_url),
        OTEL_EXPORTER_OTLP_ENDPOINT=jaeger.otlp_grpc if protocol == "grpc" else jaeger.otlp_http,
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_TRACES_SAMPLER="always_off",
        OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="NO_CONTENT",
    )
    assert (status, checks["content"][1]) == (0, "left out")
    assert "858,000 bytes came back whole from Jaeger" in checks["read back"][1]


def test_a_backend_that_acknowledges_and_then_cuts_is_caught(doctor):
    with Tempo(max_attribute_bytes=2048) as tempo:
        status, checks = doctor("--source", tempo.url, OTEL_EXPORTER_OTLP_ENDPOINT=tempo.url)
    assert (status, checks["delivery"][0], checks["read back"][0]) == (1, True, False)
    assert "of a prompt's 858,000 bytes" in checks["read back"][1]
    assert "max_attribute_bytes" in checks["read back"][1]


@pytest.mark.slow
def test_a_backend_that_acknowledges_and_then_drops_is_caught(doctor):
    with Tempo() as tempo:
        tempo.drops_spans = True
        arguments = ("--source", tempo.url, "--timeout", "2")
        status, checks = doctor(*arguments, OTEL_EXPORTER_OTLP_ENDPOINT=tempo.url)
    assert (status, checks["delivery"][0]) == (1, True)
    assert "does not have the span after 2 s" in checks["read back"][1]


def test_a_canary_that_was_not_read_back_is_not_called_whole(doctor, jaeger):
    _, checks = doctor(OTEL_EXPORTER_OTLP_ENDPOINT=jaeger.otlp_http)
    assert checks["read back"] == (None, "not checked: give the backend's query URL with --source")


def test_the_query_port_is_guessed_only_beside_a_standard_otlp_port():
    assert likely_sources(find_endpoint("me:secret@[::1]:14318")) == ["http://[::1]:3200"]
    assert likely_sources(find_endpoint("localhost:4317"))[0] == "http://localhost:16686"
    assert likely_sources(find_endpoint("localhost:9999")) == []


@pytest.mark.slow
def test_the_backlog_and_the_reason_for_it_are_reported(doctor, tmp_path, closed_port):
    leaves_spans = """
        import os, sgl_otel
        sgl_otel.configure()
        sgl_otel.region("ENDED").end()
        sgl_otel.region("OPEN")
        os._exit(0)
    """
    programs.script(leaves_spans, env={"OTEL_EXPORTER_OTLP_ENDPOINT": closed_port})
    status, checks = doctor("--timeout", "1", OTEL_EXPORTER_OTLP_ENDPOINT=closed_port)
    assert (status, checks["delivery"][0]) == (1, False)
    assert closed_port in checks["delivery"][1]
    assert checks["pending"][1].startswith(f"1 for {closed_port}")
    assert checks["unfinished"][1].startswith("1 ")


def test_an_installed_client_that_is_not_recorded_is_named(doctor, tmp_path, monkeypatch):
    (folder := tmp_path / "replicate-1.2.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: replicate\nVersion: 1.2")
    monkeypatch.syspath_prepend(tmp_path)
    status, checks = doctor()
    assert (status, "cohere" in checks) == (0, False)
    assert "sgl_otel.generation()" in checks["replicate"][1]


def test_losses_of_earlier_runs_are_reported(doctor):
    sgl_otel.configure(redact=lambda text: None)
    sgl_otel.region("R", {"a": "text", "b": "text"}).end()
    sgl_otel.shutdown()
    status, checks = doctor()
    assert status == 1
    assert checks["text withheld"][1].startswith("2, last at")


def test_secrets_in_the_environment_are_not_shown(doctor, jaeger):
    _, checks = doctor(
        OTEL_EXPORTER_OTLP_HEADERS="authorization=hunter2",
        OTEL_EXPORTER_OTLP_ENDPOINT=jaeger.otlp_http.replace("//", "//me:hunter2@"),
        SGL_OTEL_REPLAY_API_KEY="hunter2",
        OTEL_VENDOR_TOKEN="hunter2",
        OTEL_RESOURCE_ATTRIBUTES="team=a,db.password=hunter2",
        SGLANG_GRAPH_DEBUG_LAYERS="0,1",
    )
    assert "hunter2" not in str(checks)
    assert checks["SGLANG_GRAPH_DEBUG_LAYERS"][1] == "0,1"


def test_tracing_that_is_switched_off_is_a_finding(doctor):
    status, checks = doctor(OTEL_SDK_DISABLED="true")
    assert (status, checks["tracing"][0]) == (1, False)


def test_a_bad_setting_gets_one_line(cli, monkeypatch):
    monkeypatch.setenv("SGL_OTEL_JOURNAL_MB", "lots")
    done = cli("doctor")
    assert done.status == 2
    assert done.err.startswith("sgl-otel: SGL_OTEL_JOURNAL_MB='lots'")
    assert done.err.count("\n") == 1
