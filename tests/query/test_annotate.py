"""`sgl-otel annotate`."""

import json

import pytest

import sgl_otel
from tests.support.conversations import call
from tests.support.tempo import Tempo


def record():
    with sgl_otel.region("OUTER") as outer, sgl_otel.region("INNER"):
        calls = [call("one"), call("two")]
    return outer.trace_id, calls


def found(*conditions, source=None):
    return [each.name for each in sgl_otel.search(source=source, attributes=conditions)]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_score_finds_its_regions_until_it_is_replaced(tracing, cli, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("sgl_otel.query.journal.outlines._LARGE_TRACE_SPANS", 1)
    trace_id, _ = record()
    record()
    assert cli("annotate", trace_id[:10], "score=0.1", "said=wrong city", 'v="1.10"').status == 0
    assert found("score<0.5", "said=wrong city", "v=1.10") == ["INNER", "OUTER"]
    assert sgl_otel.search("OUTER", text="Wrong City")[0].attributes["score"] == 0.1
    rows = json.loads(cli("stats", "--by", "score", "--json").out)["regions"]
    assert {row["name"]: (row["count"], row["calls"]) for row in rows} == {
        0.1: (1, 2),
        None: (1, 2),
    }

    cli("annotate", trace_id, "score=1")
    assert (found("score<0.5"), found("score=1", "v=1.10")) == ([], ["INNER", "OUTER"])


def test_one_call_can_be_annotated_alone(tracing, cli):
    trace_id, (_, second) = record()
    cli("annotate", second, "good=False")
    (row,) = map(json.loads, cli("calls", "--attribute", "good=false", "--json").out.splitlines())
    assert (row["span_id"], row["attributes"]["good"]) == (second, False)
    assert "good        False" in cli("show", trace_id).out


def test_it_reaches_the_backend_that_got_the_trace(own_jaeger, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("sgl_otel.cli.query.annotate._SENDING_SECONDS", 120)
    sgl_otel.configure(directory=tmp_path, endpoint=own_jaeger.otlp_http)
    trace_id, _ = record()
    sgl_otel.flush(120)
    sgl_otel.shutdown()
    assert "and sent that to" in cli("annotate", trace_id, "score=0", "--source", tmp_path).out
    assert found("score<0.5", source=own_jaeger.query_url) == ["INNER", "OUTER"]
    assert (
        "give --endpoint" in cli("annotate", trace_id, "a=1", "--source", own_jaeger.query_url).err
    )


@pytest.mark.parametrize(
    ("pairs", "message"),
    [("score", "not KEY=VALUE"), ("a=1 a=2", "given twice"), ("sgl.kind=x", "one of ours")],
)
def test_bad_input_is_named_and_nothing_is_written(tracing, cli, pairs, message):
    record()
    done = cli("annotate", "last", *pairs.split())
    assert (done.status, message in done.err) == (2, True)
    assert len(sgl_otel.search("OUTER")[0].spans) == 3


def test_a_url_still_gives_the_whole_trace_once_it_is_annotated(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("sgl_otel.cli.query.annotate._SENDING_SECONDS", 120)
    monkeypatch.setenv("SGL_OTEL_DIR", str(tmp_path / "here"))
    with Tempo() as backend:
        sgl_otel.configure(directory=tmp_path / "there", endpoint=backend.url)
        url = f"{backend.url}/trace/{record()[0]}"
        sgl_otel.flush(120)
        sgl_otel.shutdown()
        assert cli("annotate", url, "score=0", "--endpoint", backend.url).status == 0
        assert "INNER" in cli("show", url).out
