"""The thread that checks outputs, with no server: what it costs its caller, and when it is late."""

import threading

import pytest

import sgl_otel
from sgl_otel.integrations.serving import verdicts
from sgl_otel.integrations.serving.outputs import Constraint, Prompt
from sgl_otel.spans.regions import start_region


@pytest.fixture
def gate(tracing):
    """Each check waits for this event."""
    event = threading.Event()
    yield event
    event.set()


def submit(name, gate):
    def answer(choice):
        assert gate.wait(30)
        return choice.text

    prompt = Prompt(constraint=Constraint('{"type": "integer"}', lambda span: None, answer))
    prompt.choices[0].update("7", [], is_delta=False)
    prompt.choices[0].finish_reason = "stop"
    verdicts.check_and_end([start_region(name)], [prompt])


def test_a_slow_check_holds_up_neither_the_caller_nor_the_spans_end(tracing, gate):
    submit("SLOW", gate)
    assert sgl_otel.flush(0.2).pending == 1
    gate.set()
    assert sgl_otel.flush().pending == 0
    (region,) = sgl_otel.search("SLOW", source=tracing)
    assert region.attributes["sgl.output.valid"] is True
    assert region.duration < 0.2


def test_a_request_that_waited_too_long_says_that_it_was_not_checked(tracing, gate, monkeypatch):
    monkeypatch.setattr(verdicts, "MAX_WAIT_NS", 0)
    submit("LATE", gate)
    sgl_otel.flush()
    (region,) = sgl_otel.search("LATE", source=tracing)
    assert region.attributes["sgl.output.unchecked"] == "busy"
