"""Tokenizers, and ways to drive a matcher without a model."""

import json
import random
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import takewhile
from pathlib import Path

import jsonschema
import numpy as np

import sgl_otel

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOW_FOR_OUTLINES = {
    "type": "object",
    "properties": {"text": {"type": "string", "maxLength": 5000}},
    "required": ["text"],
}


@cache
def pretrained(name=MODEL):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def _byte_backend():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def byte_tokenizer():
    """One token for each byte, so that a random walk can reach every corner of a grammar."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=_byte_backend(), eos_token="<end>")


def plain_tokenizer():
    """The same for subprocesses, which would spend seconds importing transformers."""

    class Tokenizer:
        backend_tokenizer, eos_token_id, all_special_ids = _byte_backend(), 256, (256,)

    return Tokenizer()


def llama_tokenizer():
    """transformers' own Llama tokenizer, SentencePiece with byte fallback, on a few pieces."""
    from transformers import LlamaTokenizer

    merges = [("▁", "{"), ("▁{", '"'), ('"', ":"), ("▁", '"'), ("n", "a"), ("m", "e"), ("na", "me")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*'▁{}":,name领', *map("".join, merges)]
    return LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=merges)


def accepts(grammar, tokenizer, text):
    matcher = grammar.matcher()
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return all(map(matcher.advance, tokens)) and matcher.is_accepting()


def accepts_value(grammar, tokenizer, value):
    """In Python's spelling, but that DEL is escaped like the other control characters."""
    text = json.dumps(value, ensure_ascii=False)
    return accepts(grammar, tokenizer, text) or accepts(
        grammar, tokenizer, text.replace("\x7f", "\\u007f")
    )


def faults(schema, text):
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = draft(schema, format_checker=jsonschema.FormatChecker())
    return list(validator.iter_errors(json.loads(text)))


def unexcused(schema, text, grammar):
    """The faults that are left once each listed keyword is taken out of its own subschema."""
    relaxed = json.loads(json.dumps(schema))
    places = [(_at(relaxed, each.pointer), each) for each in grammar.unenforced]
    for place, listed in places:
        rule = place.pop(listed.keyword, None)
        if listed.keyword in ("properties", "patternProperties"):  # still no additional keys
            place[listed.keyword] = dict.fromkeys(rule, True)
        elif listed.keyword == "additionalProperties":  # and still evaluated
            place[listed.keyword] = True
        elif "treated as anyOf" in listed.reason:
            place["allOf"] = [*place.get("allOf", ()), {"anyOf": rule}]
    return faults(relaxed, text) if faults(schema, text) else []


def _at(document, pointer):
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        document = document[int(key) if isinstance(document, list) else key]
    return document


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.bitmask().view(np.uint8), bitorder="little"))


def walk(grammar, tokenizer, seed, jump=False, most=3000):
    """The text of a seeded random walk to the end token, or None if `most` tokens run out."""
    chance, matcher, eos = random.Random(seed), grammar.matcher(), tokenizer.eos_token_id
    closers = [eos, *tokenizer.convert_tokens_to_ids(list('}]",'))]
    quote, taken = closers[3], []
    while len(taken) < most:
        taken += matcher.jump_forward() if jump else []
        options = allowed(matcher)
        in_string = options.size > 40
        closing = [
            token for token in closers if token in options and (token == quote or not in_string)
        ]
        escape = _escape(matcher, tokenizer, chance) if in_string and chance.random() < 0.2 else []
        taken += escape
        if escape:
            continue
        if closing and chance.random() < 0.1 + len(taken) % 100 / 100:
            token = closing[0] if chance.random() < 0.8 else chance.choice(closing)
        else:
            plain = options[options < 128]  # punctuation, digits and letters come first
            pool = plain if plain.size and chance.random() < 0.7 else options
            token = int(pool[chance.randrange(pool.size)])
        assert matcher.advance(token), f"the mask allowed {token} after {matcher.text!r}"
        if token == eos:
            return tokenizer.decode(taken, clean_up_tokenization_spaces=False)
        taken.append(token)
    return None


def _escape(matcher, tokenizer, chance):
    """Takes as much as the grammar allows of a key that random schemas use, spelt with escapes."""
    key = chance.choice(["a", "b", "c", "名", "a/b", "x\n", "\x7f"])
    spelt = "".join(chance.choice([f"\\u{ord(c):04x}", f"\\u{ord(c):04X}"]) for c in key)
    text = spelt + '"' * matcher.text.endswith('"')
    return list(takewhile(matcher.advance, tokenizer.convert_tokens_to_ids(list(text))))


def records(name):
    lines = (FIXTURES / name).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def spans(directory, name="grammar.compile"):
    """The spans of that name in every region, oldest first."""
    found = [span for region in sgl_otel.search(None, directory) for span in region.spans]
    return sorted((s for s in found if s.name.startswith(name)), key=lambda span: span.start_ns)


def recorded_schema(span):
    (event,) = (event for event in span.events if event.name == "sgl.grammar.content.schema")
    return event.attributes["sgl.grammar.schema"]


@contextmanager
def watched_server():
    """A loopback URL that would serve a schema, and the list of paths asked of it."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/schema.json", requests
        finally:
            server.shutdown()
