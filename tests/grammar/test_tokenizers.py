"""The vocabulary is byte-exact for each family of tokenizer."""

import json

import pytest

from sgl_otel.grammar import GrammarError, compile_schema
from tests.support.grammars import (
    accepts_value,
    allowed,
    byte_tokenizer,
    llama_tokenizer,
    object_of,
    pretrained,
    walk,
)

pytestmark = pytest.mark.slow

both_engines = pytest.mark.parametrize("engine", ["outlines", "llguidance"])
COLLARS = ["高领", "😨 é", "a  b"]
CLOSED = {"additionalProperties": False}


@both_engines
@pytest.mark.parametrize("make", [pretrained, llama_tokenizer, byte_tokenizer])
def test_output_decodes_to_the_schemas_own_characters(make, engine):
    tokenizer = make()
    grammar = compile_schema(object_of(name={"enum": COLLARS}) | CLOSED, tokenizer, engine)
    assert all(accepts_value(grammar, tokenizer, {"name": collar}) for collar in COLLARS)
    texts = [walk(grammar, tokenizer, seed, jump=seed % 2) for seed in range(100)]
    assert {json.loads(text)["name"] for text in texts} == set(COLLARS)


@both_engines
@pytest.mark.parametrize("make", [pretrained, llama_tokenizer])
def test_special_tokens_stay_out_of_strings(make, engine):
    tokenizer = make()
    matcher = compile_schema({"type": "string"}, tokenizer, engine).matcher()
    assert matcher.advance(tokenizer.convert_tokens_to_ids('"'))
    special = [i for i, token in tokenizer.added_tokens_decoder.items() if token.special]
    assert len(special) >= 3
    assert not set(special) & set(allowed(matcher))
    assert not any(map(matcher.advance, special))


@both_engines
def test_a_special_tokens_text_is_spelt_with_ordinary_ones(engine, tokenizer):
    matcher = compile_schema({"const": "a<|im_end|>"}, tokenizer, engine).matcher()
    jumped = matcher.jump_forward()
    assert tokenizer.eos_token_id not in jumped
    assert tokenizer.decode(jumped) == '"a<|im_end|>"'


@both_engines
def test_sentencepiece_without_byte_fallback_works_within_its_alphabet(engine):
    t5 = pretrained("google-t5/t5-small")
    grammar = compile_schema({"type": "array", "items": {"enum": ["yes sir", "no"]}}, t5, engine)
    assert accepts_value(grammar, t5, ["yes sir", "no"])
    assert all(set(json.loads(walk(grammar, t5, seed))) <= {"yes sir", "no"} for seed in range(5))
    with pytest.raises(GrammarError, match=r"cannot write '\{'"):
        compile_schema(object_of(a={"type": "null"}), t5, engine)


def test_adding_a_token_makes_a_new_vocabulary():
    tokenizer = byte_tokenizer()
    before = compile_schema({"type": "string"}, tokenizer)
    assert compile_schema({"type": "string"}, byte_tokenizer()) is before
    tokenizer.add_tokens(['"two words"'])
    matcher = compile_schema({"type": "string"}, tokenizer).matcher()
    assert matcher.advance(len(tokenizer) - 1)
    assert matcher.text == '"two words"'
    assert not before.matcher().advance(len(tokenizer) - 1)


def test_unusable_tokenizers_are_explained():
    from tokenizers import decoders

    endless, wordpiece = byte_tokenizer(), byte_tokenizer()
    endless.eos_token = None
    wordpiece.backend_tokenizer.decoder = decoders.WordPiece()
    for tokenizer, said in [
        ("gpt2", "AutoTokenizer"),
        (endless, "eos_token"),
        (wordpiece, "WordP"),
    ]:
        with pytest.raises(GrammarError, match=said):
            compile_schema({}, tokenizer)
