"""Settings that outlast `instrument()`, and settings that are ignored."""

import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider

import sgl_otel
from sgl_otel import generation, region
from sgl_otel._setup.ignored import OUR_VARIABLES

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@pytest.fixture
def instrumentor():
    return entry_points(group="opentelemetry_instrumentor")["sgl_otel"].load()()


def record():
    with region("R"), generation(prompt="Qwyx"):
        pass


@pytest.mark.parametrize("privacy", [{"capture_content": False}, {"redact": lambda _: ""}, {}])
def test_privacy_survives_instrument_undo_and_redo(privacy, instrumentor, tmp_path, monkeypatch):
    with monkeypatch.context() as environment:
        environment.setenv(CAPTURE, "true" if privacy else "NO_CONTENT")
        sgl_otel.configure(directory=tmp_path, **privacy)
    for options in ({"tracer_provider": TracerProvider(shutdown_on_exit=False)}, {}) * 2:
        instrumentor.instrument(**options)
        assert instrumentor.is_instrumented_by_opentelemetry
        record()
        instrumentor.uninstrument()
        record()
    assert len(sgl_otel.search("R", tmp_path)) == 4
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"Qwyx" in f.read_bytes()]


def test_instrument_leaves_off_what_the_program_turned_off(instrumentor, tmp_path):
    sgl_otel.configure(directory=tmp_path, enabled=False)
    instrumentor.instrument(tracer_provider=TracerProvider(shutdown_on_exit=False))
    record()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"OTEL_TRACES_SAMPLER": "parentbased_jaeger_remote"}, "so every trace is kept"),
        ({"OTEL_TRACES_SAMPLER_ARG": "10", "OTEL_TRACES_SAMPLER": "traceidratio"}, "from 0 to 1"),
        ({"OTEL_TRACES_SAMPLER_ARG": "0.1"}, "set OTEL_TRACES_SAMPLER="),
        ({"OTEL_SDK_DISABLED": "maybe"}, "tracing stays on"),
        ({"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "100"}, "recorded whole"),
        ({"OTEL_SPAN_EVENT_COUNT_LIMIT": "1"}, "recorded whole"),
        ({"OTEL_BSP_SCHEDULE_DELAY": "1"}, "from the journal"),
        ({"SGL_OTEL_TRACEALL": "1"}, "did you mean SGL_OTEL_TRACE_ALL?"),
        ({"SGL_OTEL_CAPTURE_CONTENT": "0"}, f"did you mean {CAPTURE}?"),
    ],
)
def test_an_ignored_variable_gets_one_warning(variables, advice, tmp_path, monkeypatch, caplog):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    sgl_otel.configure(directory=tmp_path)
    record()
    (warning,) = caplog.messages
    assert next(iter(variables)) in warning
    assert advice in warning
    assert sgl_otel.search("R")[0].generations[0].prompt == "Qwyx"


def test_arguments_that_a_provider_overrules_get_a_warning(tmp_path, caplog):
    sgl_otel.configure(
        directory=tmp_path,
        service_name="mine",
        endpoint="http://127.0.0.1:1",
        tracer_provider=TracerProvider(shutdown_on_exit=False),
    )
    assert "'mine' is not used" in caplog.text
    assert "endpoint is not used" in caplog.text


def test_every_variable_that_the_source_reads_is_known():
    source = "".join(path.read_text() for path in Path(sgl_otel.__file__).parent.rglob("*.py"))
    guesses = set(re.findall(r'"(SGL_OTEL_\w+)": (?:"OTEL|"configure|CAPTURE)', source))
    assert set(re.findall(r'"(SGL_OTEL_\w+)"', source)) - guesses == set(OUR_VARIABLES)
