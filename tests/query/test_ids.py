"""The forms of `ID` that commands take."""

import pytest

import sgl_otel
from sgl_otel.query.ids import resolve
from tests.support.conversations import call


def test_every_form_of_id_finds_its_trace_or_span(source):
    (region,) = sgl_otel.search("TEXT_QA", source)
    trace_id, span_id = region.trace_id, region.generations[0].span_id
    page = f"https://jaeger.invalid/ui/trace/{trace_id}"
    for text in (trace_id, f" {trace_id[:9].upper()}\n", page, f"{page}?uiFind=answer"):
        found = resolve(text, source)
        assert (found.trace.trace_id, found.span, len(found.spans())) == (trace_id, None, 3)
    for text in (span_id, span_id[:9], f"{page}?uiFind={span_id}"):
        found = resolve(text, source)
        assert [span.name for span in found.spans()] == ["gen answer", "graph.step"]
        assert found.dumps == region.dumps


def test_last_is_the_trace_of_the_newest_region(source):
    assert resolve("last", source).trace.trace_id == sgl_otel.search("CRASH", source)[0].trace_id


def test_a_jaeger_url_needs_no_source(corpus, corpus_in_jaeger, tmp_path, monkeypatch):
    (region,) = sgl_otel.search("TEXT_QA", corpus)
    monkeypatch.setenv("SGL_OTEL_DIR", str(tmp_path))
    assert resolve(f"{corpus_in_jaeger}/trace/{region.trace_id}").dumps == region.dumps


def test_last_in_an_empty_folder_is_an_error(tmp_path):
    with pytest.raises(sgl_otel.Error, match="no regions in"):
        resolve("last", tmp_path)


def test_last_is_a_newer_call_whose_region_is_still_running(tracing, cli):
    with sgl_otel.region("CHAT") as first:
        call("hi")
        assert f"sgl-otel show {first.trace_id}" in cli("search").err
    with sgl_otel.region("CHAT") as running:
        assert resolve("last").trace.trace_id == first.trace_id
        call("one")
        last = call("two")
        assert resolve("last").trace.trace_id == running.trace_id
        assert resolve("last").call(-1).span.span_id == last
        assert '"complete": false' in cli("stats", "--json").out
