"""What `grammar.compile` and its phases say."""

import json

import pytest

import sgl_otel
from sgl_otel.grammar import GrammarError, compile_schema
from tests.support.grammars import object_of, recorded_schema, spans

SIMPLE = object_of(city={"type": "string"}, sure={"type": "boolean"})
PRIVATE = object_of(hunter2={"type": "array", "uniqueItems": True, "maxItems": 9})


@pytest.mark.slow
def test_a_compile_with_outlines_shows_its_phases_and_sizes(tracing, tokenizer):
    with sgl_otel.region("QA"), sgl_otel.generation("answer") as generation:
        compile_schema(SIMPLE, tokenizer, "outlines")
        compile_schema(json.dumps(SIMPLE, indent=2), tokenizer, "outlines")
    first, *phases, again = spans(tracing, "grammar.")
    names = ["grammar.vocabulary", "grammar.analysis", "grammar.regex", "grammar.index"]
    assert [(span.name, span.parent_id) for span in phases] == [(n, first.span_id) for n in names]
    assert first.parent_id == generation.span.span_id
    assert json.loads(recorded_schema(first)) == SIMPLE
    for span, outcome in ((first, "miss"), (again, "memory")):
        said = {key.removeprefix("sgl.grammar."): value for key, value in span.attributes.items()}
        assert (said["engine"], said["cache"], said["sgl.region.name"]) == (
            "outlines",
            outcome,
            "QA",
        )
        assert said["schema.hash"] == first.attributes["sgl.grammar.schema.hash"]
        assert said["engine.reason"] == "requested"
        assert list(said["unenforced"]) == []
        assert said["index.size"] > 100_000 > said["regex.size"] > 0
        assert said["hotspots"][0].startswith("/properties")
        assert 0 < said["wait.duration_ms"] + said["compile.duration_ms"] <= span.duration * 1e3


def test_a_compile_with_llguidance_says_why_and_what_is_not_enforced(tracing, by_byte):
    with sgl_otel.region("QA"):
        compile_schema(PRIVATE, by_byte)
    compiled, *phases = spans(tracing, "grammar.")
    assert phases[-1].name == "grammar.parser"
    assert compiled.attributes["sgl.grammar.engine"] == "llguidance"
    assert compiled.attributes["sgl.grammar.engine.reason"] == "the faster engine"
    assert list(compiled.attributes["sgl.grammar.narrowed"]) == ["undeclared keys at the root"]
    assert list(compiled.attributes["sgl.grammar.unenforced"]) == [
        "/properties/hunter2/uniqueItems"
    ]


def test_text_that_is_no_schema_is_on_the_failed_span(tracing, by_byte):
    with sgl_otel.region("QA"), pytest.raises(GrammarError):
        compile_schema("{'type': 'null'}", by_byte)
    (span,) = spans(tracing)
    assert (span.status, recorded_schema(span)) == ("error", "{'type': 'null'}")


def test_nothing_is_recorded_outside_a_region(tracing, by_byte):
    compile_schema(SIMPLE, by_byte).matcher().jump_forward()
    with sgl_otel.region("EMPTY"):
        pass
    assert [region.name for region in sgl_otel.search(None, tracing)] == ["EMPTY"]


@pytest.mark.parametrize(
    "privacy", [{"capture_content": False}, {"redact": lambda text: text.replace("hunter2", "#")}]
)
def test_the_schemas_words_are_content(privacy, tmp_path, by_byte):
    sgl_otel.configure(directory=tmp_path / "data", **privacy)
    with sgl_otel.region("QA"), sgl_otel.generation("answer") as generation:
        compile_schema(PRIVATE, by_byte).matcher()
        with pytest.raises(GrammarError):
            compile_schema(PRIVATE, by_byte, strict=True)
        generation.completion('{"hunter2": ["hunter2", "hunter2"]}')
    sgl_otel.shutdown()
    written = b"".join(p.read_bytes() for p in (tmp_path / "data").rglob("*") if p.is_file())
    assert b"uniqueItems" in written
    assert b"hunter2" not in written


def test_redact_sees_a_secret_before_it_is_cut_or_escaped(tmp_path, by_byte):
    secret = "key/" + "hunter2" * 9
    sgl_otel.configure(directory=tmp_path / "data", redact=lambda text: text.replace(secret, "#"))
    schema = object_of(**{secret: {"type": "array", "uniqueItems": True}})
    for padding in range(420, 500, 20):
        with sgl_otel.region("QA"), sgl_otel.generation("answer") as generation:
            compile_schema(schema, by_byte).matcher()
            generation.completion(json.dumps({secret: f"{secret} {'x' * padding}"}))
    for broken in (f"{{{secret}", json.dumps(secret), {"type": f"{secret} {'x' * 100}"}):
        with pytest.raises(GrammarError), sgl_otel.region("QA"):
            compile_schema(broken, by_byte)
    sgl_otel.shutdown()
    written = b"".join(p.read_bytes() for p in (tmp_path / "data").rglob("*") if p.is_file())
    assert b"/properties/#/uniqueItems" in written
    assert b"hunter2" not in written
