"""The thread that finishes requests, with no server: what it costs its caller, and when late."""

import asyncio
import math
import threading
import time

import pytest

import sgl_otel
from sgl_otel.diagnose.record import Record, Server
from sgl_otel.diagnose.stages.stop import HUNG_UP
from sgl_otel.integrations.serving import process, routes, verdicts
from sgl_otel.integrations.serving.callers import Engine
from sgl_otel.integrations.serving.outputs import Constraint, EnginePrompt
from sgl_otel.integrations.serving.records import LoadedModel, Setup
from sgl_otel.integrations.serving.request_trace import RequestTrace
from sgl_otel.integrations.vllm.grammars import grammar_start
from tests.server.reading import only, records_of

ENGINE = Engine("test", "test.request", "test.Engine")
MODEL = LoadedModel("model", None, lambda: Setup(Server("test"), {}, {}, {}, {}))


class GatedPrompt(EnginePrompt):
    """Its check says that it has begun, and then waits to be let through."""

    def __init__(self):
        super().__init__()
        self.begun, self.gate = threading.Event(), threading.Event()
        self.samples[0].update("7", [], is_delta=False)
        self.samples[0].finish_reason = "stop"

    def settings(self):
        return Record(parameters={"temperature": 0})

    def constraint(self):
        return Constraint('{"type": "integer"}', lambda span: None, self.answer)

    def answer(self, sample):
        self.begun.set()
        assert self.gate.wait(120)
        return sample.text


@pytest.fixture(autouse=True)
def never_late(monkeypatch):
    monkeypatch.setattr(verdicts, "MAX_WAIT_NS", math.inf)


@pytest.fixture
def prompt(tracing):
    gated = GatedPrompt()
    yield gated
    gated.gate.set()


def serve(name, prompt):
    with sgl_otel.region(name):
        trace = RequestTrace.join(ENGINE, MODEL, None)
        trace.prompts.append(prompt)
        trace.release()


def request_span(name, source):
    assert sgl_otel.flush(120).pending == 0
    return only(sgl_otel.search(name, source=source)[0], ENGINE.request_span)


def test_a_slow_check_holds_up_neither_the_caller_nor_the_spans_end(tracing, prompt):
    serve("SLOW", prompt)
    released_ns = time.time_ns()
    assert prompt.begun.wait(120)
    assert sgl_otel.flush(0).pending >= verdicts.on_flush(0) == 1
    prompt.gate.set()
    span = request_span("SLOW", tracing)
    assert span.attributes["sgl.output.valid"] is True
    assert span.end_ns <= released_ns


def test_a_request_that_waited_too_long_keeps_its_record_and_says_that_it_was_not_checked(
    tracing, prompt, monkeypatch
):
    monkeypatch.setattr(verdicts, "MAX_WAIT_NS", -1)
    serve("LATE", prompt)
    attributes = request_span("LATE", tracing).attributes
    assert attributes["sgl.output.unchecked"] == "busy"
    assert "sgl.server.record" in attributes
    assert not prompt.begun.is_set()


class EndsOnSeven:
    """A reasoning parser like vLLM's for OLMo 3, which cannot tell an end from one token's id."""

    def find_reasoning_end(self, ids):
        return None

    def is_reasoning_end_streaming(self, ids, new_ids):
        return list(ids[-2:]) == [6, 7]

    def extract_content_ids(self, ids):
        return []


@pytest.mark.parametrize(
    ("prompt_ids", "output", "start"),
    [([1], [7, 6, 7, 8, 6, 7], 3), ([6], [7, 8], 1), ([1], [2, 3], 2)],
)
def test_vllms_answer_begins_where_its_scheduler_began_the_grammar(prompt_ids, output, start):
    assert grammar_start(EndsOnSeven(), prompt_ids, output) == start


def test_under_redact_no_ids_are_kept_and_no_logprobs_are_asked_for(tmp_path, monkeypatch):
    sgl_otel.configure(directory=tmp_path, redact=str.upper)
    monkeypatch.setattr(process, "options", process.PluginOptions(prompts=True))
    prompt = GatedPrompt()
    prompt.gate.set()
    prompt.ids = [7654321]
    with sgl_otel.region("REDACTED"):
        trace = RequestTrace.join(ENGINE, MODEL, None)
        trace.prompts.append(prompt)
        assert not trace.record_prompt(prompt)
        trace.release()
    request_span("REDACTED", tmp_path)
    (region,) = sgl_otel.search("REDACTED", source=tmp_path)
    assert records_of(region)[0].tokens is None
    assert "7654321" not in repr([(span.attributes, span.events) for span in region.spans])


def test_a_request_that_was_given_up_before_any_output_is_recorded_as_abandoned(tracing, prompt):
    prompt.samples.clear()
    serve("GIVEN_UP", prompt)
    assert request_span("GIVEN_UP", tracing).status == "ok"
    (record,) = records_of(sgl_otel.search("GIVEN_UP", source=tracing)[0])
    assert (record.finding.stage, record.finding.kind) == ("stop", HUNG_UP)


def test_a_route_that_raises_before_the_engine_leaves_a_failed_span(tracing):
    async def handle(*_):
        raise TypeError("the template cannot add these words")

    scope = {"method": "POST", "path": "/v1/chat/completions"}
    scope["headers"] = [(b"x-sgl-region", b"CRASHED")]
    with pytest.raises(TypeError):
        asyncio.run(routes.serve(ENGINE, handle, None, scope, None, None))
    span = request_span("CRASHED", tracing)
    assert (span.status, span.attributes["error.type"]) == ("error", "500")
    assert "these words" not in span.error
