"""llguidance: a parser that works out each mask when it is asked for."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from sgl_otel.grammar.engines import CompileOptions
from sgl_otel.schema.errors import GrammarError, excerpt

# The defaults refuse, in mid-output, objects with a few hundred optional properties. Verbose
# errors would quote the output.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=500_000,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)

# llguidance wraps an error message in a position and a listing of our generated grammar.
_WRAPPING = re.compile(r"^at \S+ failed to compile JSON schema: |\n +\d+ \| .*", re.DOTALL)


def write_grammar(schema: dict[str, Any], options: CompileOptions, *, unicode_escapes: bool) -> str:
    space = "" if options.compact else " ?"
    spelling: dict[str, Any] = {
        "whitespace_flexible": False,
        "item_separator": "," + space,
        "key_separator": ":" + space,
    }
    if not unicode_escapes:
        spelling["json_allowed_escapes"] = 'nrbtf\\"'
    # With forcing, a mask holds one tokenisation of forced text though `advance` takes any. Only
    # a Lark grammar can turn that off.
    return (
        '%llguidance {"no_forcing": true}\n'
        + ('start: " "? value\n' if options.leading_space else "start: value\n")
        + f"value: %json {json.dumps(schema | {'x-guidance': spelling})}"
    )


def refusal(grammar: str) -> str | None:
    """Builds a parser, as the host will, but for single bytes."""
    matcher = _byte_matcher(grammar)
    return _WRAPPING.sub("", matcher.get_error()) if matcher.is_error() else None


@cache
def can_forbid_escaped_keys() -> bool:
    """Older releases apply `json_allowed_escapes` to values only."""
    schema = {"properties": {"a": False}, "x-guidance": {"json_allowed_escapes": "n"}}
    matcher, text = _byte_matcher(LLMatcher.grammar_from_json_schema(schema)), rb'{"\u'
    return not matcher.is_error() and matcher.validate_tokens(list(text)) < len(text)


def _byte_matcher(grammar: str) -> Any:
    return LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)


@cache
def _byte_tokenizer() -> Any:
    return LLTokenizer("byte")


@lru_cache(maxsize=4096)
def accepts_pattern(pattern: str) -> bool:
    said = refusal(LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern}))
    return said is None or said.startswith("Unsatisfiable")


class _Tokens:
    """What llguidance's TokenizerWrapper asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], eos: int) -> None:
        self.eos_token_id = eos
        # llguidance marks special tokens with the byte 0xFF, which UTF-8 never holds.
        self.special_token_ids = [i for i, token in enumerate(tokens) if token[:1] in b"\xff"]
        self.tokens = list(tokens)
        for number in self.special_token_ids:
            self.tokens[number] = b"<[%d]>" % number

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing tokenises, and it is off


def make_tokenizer(tokens: Sequence[bytes], eos: int) -> Any:
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, eos)))


class Parser:
    def __init__(self, grammar: str, tokenizer: Any) -> None:
        self._start = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        self.mask_words = (tokenizer.vocab_size + 31) // 32
        if self._start.is_error():
            raise _gave_up(self._start)

    def start(self) -> ParserState:
        return ParserState(self._start.deep_copy())


class ParserState:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def advance(self, token: int) -> bool:
        # `consume_token` would leave the matcher unusable after a token that does not fit.
        if self._matcher.try_consume_tokens([token]):
            return True
        if self._matcher.is_error():
            raise _gave_up(self._matcher)
        return False

    def rollback(self, count: int) -> None:
        if not self._matcher.rollback(count):
            raise _gave_up(self._matcher)

    def accepting(self) -> bool:
        return bool(self._matcher.is_accepting())

    def exhausted(self) -> bool:
        return bool(self._matcher.is_stopped())

    def forced(self) -> bytes:
        return bytes(self._matcher.compute_ff_bytes())

    def write_mask(self, address: int, words: int) -> None:
        self._matcher.unsafe_compute_mask_ptr(address, 4 * words)
        if self._matcher.is_error():
            raise _gave_up(self._matcher)


def _gave_up(matcher: Any) -> GrammarError:
    said = excerpt(matcher.get_error().partition("\n")[0], 200)
    return GrammarError(f"llguidance gave up ({said}). Simplify the schema.", kind="engine")
