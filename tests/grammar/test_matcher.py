"""Masks, advancing and jump-forward, the same from both engines."""

import numpy as np
import pytest
import torch

import sgl_otel
from sgl_otel.grammar import GrammarError, compile_schema
from tests.support.grammars import allowed, byte_tokenizer, llama_tokenizer, object_of, pretrained

ORDER = object_of(customer_name={"type": "string"}, quantity={"type": "integer"})
ORDER |= {"additionalProperties": False}


@pytest.fixture(params=["outlines", "llguidance"])
def engine(request):
    return request.param


def feed(matcher, tokenizer, text):
    assert all(map(matcher.advance, tokenizer.encode(text, add_special_tokens=False)))


def test_a_refused_token_changes_nothing(engine, by_byte):
    matcher = compile_schema({"enum": [1, 12]}, by_byte, engine).matcher()
    before, eos = list(allowed(matcher)), by_byte.eos_token_id
    assert not any(map(matcher.advance, [*by_byte.encode("2\0"), eos, -1, len(by_byte), 10**12]))
    assert list(allowed(matcher)) == before == by_byte.encode("1")
    feed(matcher, by_byte, "1")
    assert matcher.is_accepting()
    assert not matcher.is_finished()
    assert matcher.jump_forward() == []
    assert list(allowed(matcher)) == [*by_byte.encode("2"), eos]
    assert matcher.advance(eos)
    assert matcher.is_finished()
    assert list(allowed(matcher)) == [eos]
    assert not matcher.advance(by_byte.encode("2")[0])


def test_the_mask_holds_exactly_the_tokens_that_advance_takes(engine, by_byte):
    grammar, text = compile_schema(ORDER, by_byte, engine), '{"customer_name": "é","quantity":1}'
    tokens = by_byte.encode(text)

    def at(position):
        matcher = grammar.matcher()
        assert all(map(matcher.advance, tokens[:position]))
        return matcher

    for position in (0, 3, 17, 20, len(tokens) - 1, len(tokens)):
        taken = [token for token in range(len(by_byte)) if at(position).advance(token)]
        assert list(allowed(at(position))) == taken
    assert at(len(tokens)).is_finished()


@pytest.mark.slow
def test_a_mask_holds_every_tokenization_of_forced_text(tokenizer):
    schema = object_of(
        größe={"type": "string", "pattern": r"^\d [a-z]+ é.$"},
        customer={"enum": ["高领", "international"]},
    )
    grammar = compile_schema(schema, tokenizer, "llguidance")
    text, matcher = '{"größe":"1 in é!","customer":"international"}', grammar.matcher()
    spelt = [tokenizer.convert_tokens_to_ids(c) for c in "".join(tokenizer.tokenize(text))]
    for token in spelt:
        native = matcher._state._matcher
        fitting = [t for t in range(len(tokenizer)) if native.validate_tokens([t])]
        assert list(allowed(matcher)) == fitting, matcher.text
        assert matcher.advance(token)


NESTS_FOR_EVER = {"type": "array", "minItems": 1}
NESTS_FOR_EVER["items"] = {"anyOf": [{"$ref": "#"}, {"allOf": [{"const": 1}, {"const": 2}]}]}


@pytest.mark.parametrize(
    ("schema", "compact"),
    [
        (NESTS_FOR_EVER, False),
        ({"type": "string", "pattern": "^a*$", "minLength": 10**9}, False),
        ({"type": "array", "items": {"const": 1}, "minItems": 10**9}, True),
    ],
)
def test_a_mask_does_not_wait_for_a_forced_run_of_gigabytes(schema, compact, by_byte):
    matcher = compile_schema(schema, by_byte, compact=compact).matcher()
    assert len(allowed(matcher)) == 1


@pytest.mark.slow
def test_jump_forward_gives_the_tokenizers_own_tokens_and_stops_short(engine, tokenizer):
    matcher = compile_schema(ORDER, tokenizer, engine).matcher()
    jumped = matcher.jump_forward()
    # `":` is forced too, but the model may prefer the single token `":"`.
    assert jumped == tokenizer.encode('{"customer_name')
    assert matcher.text == '{"customer_name'
    feed(matcher, tokenizer, '":"Ann", "')
    assert (
        tokenizer.decode(matcher.jump_forward()) == 'quantity":'
    )  # no value here starts with a quote


@pytest.mark.parametrize("make", [pretrained, llama_tokenizer])
@pytest.mark.slow
def test_jump_forward_never_splits_a_character(engine, make):
    tokenizer = make()
    # The last characters differ only in their third byte.
    grammar = compile_schema({"enum": ["x高领颀", "x高领颁"]}, tokenizer, engine)
    matcher = grammar.matcher()
    assert matcher.advance(tokenizer.convert_tokens_to_ids('"'))
    assert matcher.jump_forward()
    assert matcher.text == '"x高领'
    assert matcher.advance(allowed(matcher)[0])
    assert matcher.text.endswith("\ufffd")
    assert matcher.jump_forward() == []


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("padding", [0, 63, -7])
def test_logits_of_any_width_are_masked_in_place(engine, zeros, padding, by_byte):
    matcher = compile_schema({"type": "boolean"}, by_byte, engine).matcher()
    logits = zeros((1, len(by_byte) + padding))
    assert matcher.mask_logits(logits) is logits
    assert list(np.flatnonzero(np.isfinite(np.asarray(logits)))) == by_byte.encode("ft")
    with pytest.raises(GrammarError, match="one position"):
        matcher.mask_logits(zeros((2, len(by_byte))))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("[1, 2]}", {"sgl.output.valid": True}),
        ("[1, 1]}", {"sgl.output.valid": False, "sgl.output.invalid.keyword": "uniqueItems"}),
        ("[1,", {"sgl.output.valid": False, "sgl.output.invalid.cause": "token_limit"}),
    ],
)
@pytest.mark.parametrize("states_completion", [True, False])
def test_the_generation_span_gets_masks_skips_and_validity(
    written, expected, states_completion, tracing, by_byte
):
    schema = object_of(ids={"type": "array", "uniqueItems": True})
    matcher = compile_schema(schema, by_byte).matcher()
    with sgl_otel.region("QA"), sgl_otel.generation("answer") as generation:
        skipped = matcher.jump_forward()
        for token in by_byte.encode(written):
            matcher.mask_logits(np.zeros(len(by_byte)))
            assert matcher.advance(token)
        if states_completion:
            generation.completion(matcher.text)
    attributes = sgl_otel.search("QA", tracing)[0].generations[0].attributes
    assert attributes.items() >= expected.items()
    assert attributes["sgl.grammar.tokens_skipped"] == len(skipped) == len('{"ids":')
    assert attributes["sgl.grammar.mask.count"] == len(written)
    assert attributes["sgl.grammar.mask.duration_ms"] > 0


def test_no_token_runs_past_the_end_of_thinking_into_the_json(engine):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([">x", ">\n"])
    past, blank = tokenizer.convert_tokens_to_ids([">x", ">\n"])
    matcher = compile_schema({"const": 1}, tokenizer, engine).matcher(think_end="</t>")
    assert matcher.jump_forward() == []
    assert set(range(len(tokenizer))) - set(allowed(matcher)) == {tokenizer.eos_token_id}
    assert matcher.advance(past)
    feed(matcher, tokenizer, "</t")
    assert past not in allowed(matcher)
    assert not any(map(matcher.advance, [past, tokenizer.eos_token_id]))
    assert matcher.advance(blank)
    assert list(allowed(matcher)) == tokenizer.encode("1")
    feed(matcher, tokenizer, "1")
    assert (matcher.text, matcher.is_finished()) == ("1", True)
