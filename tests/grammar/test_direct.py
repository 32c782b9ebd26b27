"""Programs that call outlines, xgrammar or llguidance themselves get the same span."""

import json

import llguidance
import outlines
import pytest
import xgrammar
from llguidance import LLMatcher  # bound before `configure()`, as most programs do
from outlines_core import Guide, Index, Vocabulary
from outlines_core.json_schema import build_regex_from_schema
from transformers import LlamaConfig, LlamaForCausalLM
from xgrammar.testing import _is_grammar_accept_string

import sgl_otel
from sgl_otel.grammar import compile_schema
from sgl_otel.grammar.telemetry.direct import direct_compile
from tests.support.grammars import object_of, recorded_schema, records, spans

pytestmark = pytest.mark.slow

STARS = object_of(stars={"type": "integer", "maximum": 5})
TAGS = object_of(tags={"type": "array", "items": {"type": "integer"}, "uniqueItems": True})


def only_compile(directory):
    (span,) = spans(directory)
    return span, {k.removeprefix("sgl.grammar."): v for k, v in span.attributes.items()}


@pytest.fixture(scope="module")
def outlines_model(tokenizer):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    return outlines.from_transformers(
        model, type(tokenizer).from_pretrained(tokenizer.name_or_path)
    )


def outlines_index(model, schema):
    return outlines.Generator(model, outlines.types.JsonSchema(schema)).logits_processor.index


def test_outlines_shows_its_phases_and_the_bound_that_it_ignores(outlines_model, tmp_path):
    plain = outlines_index(outlines_model, STARS)
    sgl_otel.configure(directory=tmp_path / "data")
    outlines_index(outlines_model, STARS)
    with sgl_otel.region("QA"):
        assert outlines_index(outlines_model, STARS) == plain
    span, said = only_compile(tmp_path / "data")
    phases = [
        each for each in spans(tmp_path / "data", "grammar.") if each.parent_id == span.span_id
    ]
    assert [each.name for each in phases] == [
        "grammar.vocabulary",
        "grammar.regex",
        "grammar.index",
    ]
    assert (said["engine"], said["cache"]) == ("outlines", "miss")
    assert list(said["unenforced"]) == ["/properties/stars/maximum"]
    assert said["regex.size"] > 0
    assert said["index.size"] > 0
    assert json.loads(recorded_schema(span)) == STARS


def test_outlines_own_error_reaches_the_caller(outlines_model, tracing):
    with sgl_otel.region("QA"), pytest.raises(ValueError, match="vocabulary"):
        outlines_index(outlines_model, {"enum": ["高领"]})
    assert [span.status for span in spans(tracing, "grammar.index") + spans(tracing)] == [
        "error"
    ] * 2


def test_xgrammar_shows_its_cache_and_the_keyword_that_it_ignores(tracing):
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([*'{}[]":,tags1']))
    plain = xgrammar.Grammar.from_json_schema(TAGS)
    with sgl_otel.region("QA"):
        compiled = [compiler.compile_json_schema(TAGS), compiler.compile_json_schema(schema=TAGS)]
    for grammar in (plain, *(each.grammar for each in compiled)):
        assert _is_grammar_accept_string(grammar, '{"tags": [1, 1]}')
    first, second = (span.attributes for span in spans(tracing))
    assert (first["sgl.grammar.cache"], second["sgl.grammar.cache"]) == ("miss", "memory")
    assert first["sgl.grammar.engine"] == "xgrammar"
    assert list(first["sgl.grammar.unenforced"]) == ["/properties/tags/uniqueItems"]


def test_llguidance_makes_real_matchers_and_is_restored(tmp_path):
    real, tokenizer = LLMatcher, llguidance.LLTokenizer("byte")
    sgl_otel.configure(directory=tmp_path / "data")
    with sgl_otel.region("QA"):
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema(STARS))
        llguidance.LLMatcher(tokenizer, LLMatcher.grammar_from_regex("no schema"))
    assert type(matcher) is real
    assert isinstance(matcher, llguidance.LLMatcher)
    assert matcher.validate_tokens(list(b'{"stars":9')) == len('{"stars":')
    sgl_otel.shutdown()
    assert LLMatcher is real is llguidance.LLMatcher
    span, said = only_compile(tmp_path / "data")
    assert (span.status, said["engine"]) == ("ok", "llguidance")
    assert json.loads(recorded_schema(span)) == STARS


def test_llguidances_quiet_refusal_is_an_error_on_the_span(tracing):
    grammar = llguidance.grammar_from("json_schema", json.dumps(TAGS))
    with sgl_otel.region("QA"):
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    assert matcher.is_error()
    span, _ = only_compile(tracing)
    assert span.status == "error"
    assert "uniqueItems" in span.error


def test_our_own_compile_is_not_recorded_twice(tracing, by_byte):
    with sgl_otel.region("QA"):
        compile_schema(STARS, by_byte).matcher()
    assert only_compile(tracing)[1]["engine.reason"] != "called directly"


def lets_through_in_outlines(schema, text):
    regex = rf"\x00(?:{build_regex_from_schema(json.dumps(schema))})\x00"
    index = Index(regex, Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
    return Guide(index).accepts_tokens([0, *text.encode(), 0])


def lets_through_in_xgrammar(schema, text):
    return _is_grammar_accept_string(xgrammar.Grammar.from_json_schema(json.dumps(schema)), text)


@pytest.mark.parametrize(
    ("engine", "lets_through", "other_faults"),
    [
        ("outlines", lets_through_in_outlines, {"five_refs_no_recursion"}),
        ("xgrammar", lets_through_in_xgrammar, set()),
    ],
)
def test_the_known_gaps_cover_what_the_engine_lets_through(
    engine, lets_through, other_faults, tracing
):
    leaking, listed = set(), set()
    for case in records("grammar-cases.jsonl"):
        if case["name"].startswith(("blowup", "bounded")) or not case["valid"]:
            continue
        texts = [json.dumps(value, ensure_ascii=False) for value in case["invalid"]]
        try:
            if any(lets_through(case["schema"], text) for text in texts):
                leaking.add(case["name"])
        except (RuntimeError, TypeError, ValueError):
            continue  # refused aloud
        with sgl_otel.region(case["name"]), direct_compile(engine, case["schema"]):
            pass
    for region in sgl_otel.search(None, tracing, limit=None):
        if region.spans[0].attributes["sgl.grammar.unenforced.count"]:
            listed.add(region.name)
    assert len(leaking) > 5
    assert leaking - listed == other_faults
