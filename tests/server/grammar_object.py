"""Drives our grammar object as speculative decoding does. It runs in the server's environment."""

import sys

import torch
from transformers import AutoTokenizer

from sgl_otel.grammar import compile_schema
from sgl_otel.integrations.sglang_server.grammar_backend.backend import SchemaGrammar

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
ENDS, WIDTH = [0, tokenizer.eos_token_id], len(tokenizer) + 64
schema = {"type": "array", "items": {"type": "string"}, "maxItems": 2}
grammar = SchemaGrammar(compile_schema(schema, tokenizer, "llguidance"), ENDS, "miss")


def allowed():
    mask, logits = grammar.allocate_vocab_mask(WIDTH, 1, "cpu"), torch.zeros(1, WIDTH)
    grammar.fill_vocab_mask(mask, 0)
    grammar.apply_vocab_mask(logits, mask)
    return set(logits[0].isfinite().nonzero().flatten().tolist())


tokens, masks = tokenizer.encode('["one two", "é"]'), []
for token in tokens:
    masks.append(allowed())
    assert masks[-1].isdisjoint(ENDS)
    assert max(masks[-1]) < len(tokenizer)
    grammar.accept_token(token)
for end in ENDS:
    assert allowed() == set(ENDS)
    grammar.accept_token(end)
    assert grammar.is_terminated()
    grammar.rollback(1)
    assert not grammar.is_terminated()
for count in range(1, len(tokens) + 1):
    grammar.accept_token(ENDS[0])
    grammar.rollback(count + 1)
    assert not grammar.try_accept_tokens([*tokens[-count:], tokens[0]])
    assert allowed() == masks[-count]
    assert grammar.try_accept_tokens(tokens[-count:])
grammar = grammar.copy()
assert allowed() == masks[0]
